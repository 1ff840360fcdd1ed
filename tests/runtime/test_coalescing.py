"""Coalescing blocks give what the same calls give one by one."""

import contextlib
import random
import time

import pytest
import torch
from waiting import once_blocked

import commbackend as cb
from commbackend import ReduceOp
from commbackend_torch import TorchGlooBackend


def own(world):
    return torch.tensor([world.rank + 1])


def test_mixed_ops_in_one_block(ranks, backend):
    def rank(world):
        total, largest, gathered = own(world), own(world), torch.tensor([0, 0])
        with cb.coalescing_manager():
            cb.all_reduce(total)
            work = cb.all_reduce(largest, ReduceOp.MAX, async_op=True)
            cb.all_gather_single(gathered, own(world))
            assert total == own(world)
            with pytest.raises(cb.CommError, match="wait after the block"):
                work.wait()
        assert work.is_completed()
        return total.tolist(), work.get_future().wait()[0].tolist(), gathered.tolist()

    assert ranks(rank, 2, backend) == [([3], [2], [1, 2])] * 2


@pytest.mark.parametrize("async_ops", [False, True])
def test_a_future_taken_within_its_block_holds_the_results(ranks, backend, async_ops):
    def rank(world):
        futures = []
        for scale in (1, 10):
            with world.coalescing_manager(async_ops) as block:
                futures.append(block.get_future())
                world.all_reduce(scale * own(world))
        return [[tensor.item() for tensor in future.wait()] for future in futures]

    assert ranks(rank, 2, backend) == [[[3], [30]]] * 2


def test_an_async_block_with_a_late_rank(ranks, backend):
    def rank(world):
        x, y = own(world), 10 * own(world)
        time.sleep(0.5 * world.rank)
        with world.coalescing_manager(async_ops=True) as block:
            world.all_reduce(x)
            world.all_reduce(y)
        block.wait()
        return x.item(), y.item()

    assert ranks(rank, 2, backend) == [(3, 30)] * 2


def test_an_exception_drops_the_queue(ranks, backend):
    def rank(world):
        dropped, later = own(world), own(world)
        with contextlib.suppress(KeyError), cb.coalescing_manager() as block:
            work = cb.all_reduce(dropped, async_op=True)
            raise KeyError
        cb.all_reduce(later)
        for handle in (work, block):
            with pytest.raises(cb.CommError, match="never ran"):
                handle.wait()
        return dropped.item(), later.item()

    assert ranks(rank, 2, backend) == [(1, 3), (2, 3)]


def test_empty_and_nested_blocks(ranks, backend):
    def rank(world):
        if world.rank == 0:
            with cb.coalescing_manager():
                pass
            cb.all_reduce_coalesced([])
            cb.all_gather_coalesced([], [])
            cb.reduce_scatter_coalesced([], [], async_op=True).wait()
        x = own(world)
        with cb.coalescing_manager():
            with cb.coalescing_manager() as inner:
                cb.all_reduce(x)
            before = x.item()
        return before, inner.is_completed(), x.item()

    assert ranks(rank, 2, backend) == [(1, True, 3), (2, True, 3)]


def test_calls_that_cannot_be_queued_keep_the_order(ranks, backend):
    def rank(world):
        x, objects, other = own(world), [None, None], cb.new_group()
        with cb.coalescing_manager():
            cb.all_reduce(x)
            with pytest.raises(ValueError, match="shares memory with a queued"):
                other.all_reduce(x)
            cb.all_gather_object(objects, world.rank)
            return x.item(), objects

    assert ranks(rank, 2, backend) == [(3, [0, 1])] * 2


def test_a_later_send_does_not_overtake_an_async_block(ranks, backend):
    def rank(world):
        if world.rank == 1:
            world.store.wait(["the block has ended"])
            world.barrier()
            received = torch.zeros(2, 1)
            for row in received:
                world.recv(row, 0)
            return received.tolist()
        with world.coalescing_manager(async_ops=True) as block:
            world.barrier()
            world.isend(torch.tensor([1.0]), 1)
        once_blocked(world, world.store.set, "the block has ended", "")
        world.send(torch.tensor([2.0]), 1)
        return block.wait()

    assert ranks(rank, 2, backend) == [True, [[1], [2]]]


class Counting(TorchGlooBackend):
    exchanges = 0

    def do_all_reduce(self, tensor, op):
        self.exchanges += 1
        super().do_all_reduce(tensor, op)


def test_neighbours_become_one_exchange(processes):
    def rank():
        cb.register_backend("counting", Counting)
        world, rows = cb.init("counting"), torch.ones(200, 256)
        with cb.coalescing_manager():
            for row in rows:
                cb.all_reduce(row)
        return world.exchanges, rows.unique().tolist()

    # The second exchange is the ranks' agreement that no tensors overlap.
    assert [o.value or o.traceback for o in processes(rank, 2)] == [(2, [2])] * 2


def random_calls(world, seed, memory):
    """Makes the same calls on every rank, on views whose overlaps differ by rank."""
    shared, local = random.Random(seed), random.Random(seed * 100 + world.rank)
    size, works = world.size, []

    def view(count):
        step = local.choice([1, 1, 2])
        start = local.randrange(len(pool) - count * step)
        return pool[start : start + count * step : step]

    for _ in range(6):
        kind, root = shared.randrange(7), shared.randrange(size)
        op = shared.choice([ReduceOp.SUM, ReduceOp.MAX])
        for _ in range(shared.randrange(1, 5)):
            pool, n, async_op = shared.choice(memory), shared.randrange(5), local.random() < 0.3
            if kind < 2:
                works.append(world.all_reduce(view(n), op, async_op))
            elif kind == 2:
                works.append(world.broadcast(view(n), root, async_op))
            elif kind == 3:
                works.append(world.all_gather_single(view(n * size), view(n), async_op))
            elif kind == 4:
                works.append(world.reduce_scatter_single(view(n), view(n * size), op, async_op))
            elif kind == 5:
                works.append(world.reduce(view(n), root, op, async_op))
            else:
                works.append(world.all_to_all_single(view(n * size), view(n * size)))
            if shared.random() < 0.25:
                src, dst = shared.sample(range(size), 2)
                if world.rank == src:
                    world.send(view(n), dst)
                elif world.rank == dst:
                    world.recv(view(n), src)
    return [work for work in works if work]


@pytest.mark.parametrize("size", [2, 3])
def test_random_blocks_equal_their_calls_one_by_one(ranks, backend, size):
    def rank(world):
        for seed in range(12):
            dtypes = (torch.float64, torch.int64, torch.int16)
            alone = [(torch.arange(48) + 50 * world.rank).to(dtype) for dtype in dtypes]
            fused = [pool.clone() for pool in alone]
            for work in random_calls(world, seed, alone):
                work.wait()
            with world.coalescing_manager(async_ops=seed % 2 == 1) as block:
                works = random_calls(world, seed, fused)
            block.wait()
            assert all(work.is_completed() for work in works)
            assert [p.tolist() for p in fused] == [p.tolist() for p in alone], f"seed {seed}"

    ranks(rank, size, backend)
