"""Handles of async calls."""

import time
from datetime import timedelta

import pytest
import torch

import commbackend as cb


def test_a_wait_that_times_out_leaves_the_call_running(ranks, backend):
    def rank(world):
        x, gate = torch.ones(1), cb.new_group()
        if world.rank == 1:
            gate.barrier()
        work = world.all_reduce(x, async_op=True)
        if world.rank == 0:
            with pytest.raises(cb.CommTimeoutError, match="all_reduce is not done"):
                work.wait(timedelta(milliseconds=20))
            assert not work.is_completed()
            gate.barrier()
        return work.wait(timedelta(0)), work.wait(), work.is_completed(), x.item()

    assert ranks(rank, 2, backend) == [(True, True, True, 2)] * 2


def test_calls_progress_without_a_wait(ranks, backend):
    def rank(world):
        x, y = torch.ones(1), torch.zeros(1 << 20)
        world.all_reduce(x, async_op=True)
        world.isend(torch.ones(1 << 20), 1 - world.rank)
        world.irecv(y, 1 - world.rank)
        while x.item() != 2 or not y.all():
            time.sleep(0.005)
        world.barrier()
        return x.item(), y.sum().item()

    assert ranks(rank, 2, backend) == [(2, 1 << 20)] * 2


def test_blocking_and_async_calls_take_effect_in_order(ranks, backend):
    def rank(world):
        x, received = torch.tensor([world.rank + 1]), torch.tensor([0])
        time.sleep(0.05 * world.rank)
        world.all_reduce(x, async_op=True)
        world.all_reduce(x, cb.ReduceOp.PRODUCT, async_op=True)
        world.all_reduce(x)
        world.all_reduce(x, async_op=True)
        sent = world.isend(x, 1 - world.rank)
        world.recv(received)
        sent.wait()
        return received.item()

    assert ranks(rank, 2, backend) == [36, 36]


def test_a_callback_can_call_collectives(ranks, backend):
    def rank(world):
        def twice_more(future):
            (x,) = future.value()
            world.all_reduce(x)
            return world.all_reduce(x, async_op=True).get_future().wait()[0]

        time.sleep(0.05 * world.rank)
        future = world.all_reduce(torch.ones(1), async_op=True).get_future()
        return future.then(twice_more).wait().item()

    assert ranks(rank, 2, backend) == [8, 8]


def test_the_future_of_a_receive(ranks, backend):
    def rank(world):
        work = world.irecv(torch.zeros(2, 2).T[0])
        future = work.get_future()
        world.send(torch.tensor([1.0, 2.0]), 1 - world.rank)
        return future.wait()[0].tolist(), work.source_rank()

    assert ranks(rank, 2, backend) == [([1, 2], 1), ([1, 2], 0)]


def test_a_failure_reaches_the_handle_and_its_future(ranks, backend):
    def rank(world):
        gate = cb.new_group()
        if world.rank == 1:
            gate.barrier()
            return world.abort()
        works = [world.all_reduce(torch.ones(1), async_op=True) for _ in range(2)]
        works.append(world.irecv(torch.ones(1), 1))
        gate.barrier()
        for work in works:
            for wait in (work.get_future().wait, work.wait):
                with pytest.raises(cb.PeerError, match="rank 1 called abort"):
                    wait()
        return [work.is_completed() for work in works]

    assert ranks(rank, 2, backend)[0] == [True] * 3


def test_a_receive_can_stay_pending_beyond_the_timeout(ranks, backend):
    def rank(world):
        group, x = cb.new_group(timeout=0.7), torch.zeros(1)
        work = group.irecv(x, 1 - world.rank)
        assert not work.is_completed()
        with pytest.raises(cb.CommTimeoutError, match="not done"):
            work.wait(0.9)
        group.barrier()
        group.send(torch.ones(1), 1 - world.rank)
        work.wait()
        return x.item()

    assert ranks(rank, 2, backend) == [1, 1]
