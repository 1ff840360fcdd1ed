"""Tensors from `symmetric_empty` give the same results as any other, and outlive their group."""

import gc
from pathlib import Path

import pytest
import torch

import commbackend as cb

ROWS = 3 * 7001


def every_op(world, allocate):
    """Each op's result, with its input in a view of `allocate()`, at an offset per rank."""

    def source():
        view = allocate()[world.rank : world.rank + ROWS]
        return view.copy_(torch.arange(ROWS) * (world.rank + 1))

    total, rooted, copied, strided = source(), source(), source(), source()[::2]
    gathered, part, swapped = torch.empty(3 * ROWS), torch.empty(ROWS // 3), torch.empty(ROWS)
    listed = [torch.empty(ROWS) for _ in range(3)] if world.rank == 1 else []
    world.all_reduce(total, async_op=True).wait()
    world.all_reduce(strided, cb.ReduceOp.MAX)
    world.reduce(rooted, 2)
    world.broadcast(copied, 1)
    world.gather(source(), listed, 1)
    world.all_gather_single(gathered, source())
    world.reduce_scatter_single(part, source(), cb.ReduceOp.AVG)
    world.all_to_all_single(swapped, source())
    return torch.cat([total, strided, rooted, copied, gathered, part, swapped, *listed])


def test_every_op_agrees_with_ordinary_tensors(ranks, backend):
    def rank(world):
        def on_some_ranks():
            symmetric = world.symmetric_empty(ROWS + 3)
            return symmetric if world.rank else torch.empty(ROWS + 3)

        def from_different_allocations():
            return [world.symmetric_empty(ROWS + 3) for _ in range(2)][world.rank % 2]

        expected = every_op(world, lambda: torch.empty(ROWS + 3))
        ways = (lambda: world.symmetric_empty(ROWS + 3), on_some_ranks, from_different_allocations)
        return [torch.equal(every_op(world, allocate), expected) for allocate in ways]

    assert ranks(rank, 3, backend) == [[True] * 3] * 3


def test_it_outlives_its_group_and_then_is_freed(ranks):
    def rank(world):
        def files():
            gc.collect()
            return Path("/proc/self/maps").read_text().count("memfd:commbackend")

        before, group = files(), world.new_group()
        view = group.symmetric_empty((100, 300), torch.bfloat16).fill_(world.rank + 1)[50:]
        group.all_reduce(view)
        group.destroy_process_group()
        world.all_reduce(view)
        result, held = view.unique().tolist(), files() - before
        del view
        return result, held, files() - before

    assert ranks(rank, 2, "shm") == [([6], 1, 0)] * 2


def test_shapes_and_refusals(ranks, backend):
    def rank(world):
        with pytest.raises(cb.MismatchError, match=r"rank 1: symmetric_empty\(\(3,\), float32\)"):
            world.symmetric_empty(2 + world.rank)
        tensors = [world.symmetric_empty(shape, torch.int8) for shape in ((), (0, 3), [2, 1])]
        return [(tuple(tensor.shape), tensor.dtype) for tensor in tensors]

    assert ranks(rank, 2, backend)[0] == [(shape, torch.int8) for shape in ((), (0, 3), (2, 1))]


def test_more_than_the_host_has_raises_everywhere_and_spares_the_group(ranks):
    def rank(world):
        with pytest.raises(cb.CommError, match="could not reserve 17,592,186,044,416 bytes"):
            world.symmetric_empty(1 << 42)
        return world.symmetric_empty(2).shape

    assert ranks(rank, 2, "shm") == [(2,), (2,)]
