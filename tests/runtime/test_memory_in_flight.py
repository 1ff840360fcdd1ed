"""What a program may do to a tensor or a handle while its call is pending."""

import contextlib
import os
import sys

import pytest
import torch

import commbackend as cb

SPECS = ["shm", "ucx", "gloo", "hybrid"]
COUNT = 1 << 19  # too many to send eagerly, and so many that freeing them unmaps them


def free(*tensors):
    for tensor in tensors:
        tensor.untyped_storage().resize_(0)
    return [torch.full([2 * COUNT], 7.0) for _ in tensors]  # these may take the memory


def resize_to_nothing(world):
    peer = 1 - world.rank
    for step, in_a_block in ((1, False), (2, False), (1, True)):
        tensors = [torch.ones(2 * COUNT)[::step][:COUNT] for _ in range(3)]
        world.store.wait([f"freed {step} {in_a_block}"]) if world.rank else None
        with world.coalescing_manager(True) if in_a_block else contextlib.nullcontext() as block:
            works = [world.isend(tensors[0], peer), world.irecv(tensors[1].zero_(), peer)]
            works += [world.all_reduce(tensors[2], async_op=True)]
        if not world.rank:
            tensors = free(*tensors)
            world.store.set(f"freed {step} {in_a_block}", "")
        assert all(work.wait() for work in (*works, block) if work)
        values = [{tensor.min().item(), tensor.max().item()} for tensor in tensors]
        assert values == ([{1}, {1}, {2}] if world.rank else [{7}] * 3)

    work = world.all_reduce(x := torch.ones(2, 2).t(), async_op=True)
    assert work.get_future().wait()[0] is x
    with pytest.raises(cb.PeerError, match="rank 1 freed"), world.coalescing_manager():  # noqa: PT012
        world.all_reduce(x)
        free(x) if world.rank else None


def send_what_a_collective_reads(world):
    x, gathered = torch.ones(COUNT), torch.zeros(2 * COUNT)
    if world.rank:
        world.recv(x, 0)
    work = world.all_gather_single(gathered, x, async_op=True)
    if not world.rank:
        world.isend(x, 1).wait()
    assert work.wait()
    assert gathered.all()


def wait_in_a_forked_child(world):
    x = torch.zeros(1)
    if world.rank == 0:
        work = world.irecv(x, 1)
        if not (child := os.fork()):
            try:
                work.wait()
            finally:
                os._exit(7 if "forked child" in str(sys.exc_info()[1]) else 1)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    world.barrier()
    world.send(x.add_(1), 0) if world.rank else work.wait()
    assert x == 1


@pytest.mark.parametrize("spec", SPECS)
def test_memory_in_flight_is_safe(ranks, spec):
    def rank(world):
        send_what_a_collective_reads(world)
        wait_in_a_forked_child(world)
        resize_to_nothing(world)

    ranks(rank, 2, spec, timeout=30)
