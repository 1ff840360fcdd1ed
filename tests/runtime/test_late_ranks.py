"""Timeouts and mismatches name the rank at fault, however the call was made."""

import pytest
import torch

import commbackend as cb

SPECS = ["shm", "ucx", "gloo", "hybrid"]


def timeout_of(work, seconds):
    with pytest.raises(cb.CommTimeoutError) as caught:
        work.wait(seconds)
    return caught.value


def wait_names_the_absent_rank(world):
    if world.rank == 2:
        world.store.wait(["gave up 0", "gave up 1"])
    work = world.all_reduce(x := torch.ones(1), async_op=True)
    if world.rank < 2:
        received = world.irecv(torch.zeros(1), 2)
        for error in (timeout_of(received, 0.01), timeout_of(work, 1.2)):
            assert f"rank {world.rank} is waiting for rank 2 on group 'world'" in str(error)
            assert error.ranks == (2,)
        world.store.set(f"gave up {world.rank}", "")
        received.wait()
    else:
        for peer in (0, 1):
            world.send(torch.ones(1), peer)
    work.wait()
    assert x == 3


def lowered_calls_are_compared(world):
    narrow = torch.ones(4).to(torch.float8_e4m3fn)
    other = narrow.view(torch.float8_e5m2) if world.rank else narrow
    calls = [
        lambda group: group.reduce(narrow, dst=min(world.rank, 1)),
        lambda group: group.all_reduce(narrow, cb.ReduceOp.MAX if world.rank else cb.ReduceOp.SUM),
        lambda group: group.broadcast(other, 0),
    ]
    for call in calls:
        with pytest.raises(cb.MismatchError, match="float8"):
            call(world.new_group())


def an_async_barrier_keeps_its_timeout(world):
    group = world.new_group()
    group.barrier(async_op=True, timeout=30).wait()
    if world.rank < 2:
        with pytest.raises(cb.CommError, match="rank 2") as caught:
            group.barrier(async_op=True, timeout=0.3).wait(20)
        assert "is not done after" not in str(caught.value)
    world.barrier()


@pytest.mark.parametrize("spec", SPECS)
def test_the_rank_at_fault_is_named(ranks, spec):
    def rank(world):
        wait_names_the_absent_rank(world)
        lowered_calls_are_compared(world)
        an_async_barrier_keeps_its_timeout(world)

    ranks(rank, 3, spec)
