"""Two threads on one group, and writes to a tensor that an async call is using."""

import threading

import pytest
import torch
import torch.distributed as dist

import commbackend as cb


def save_in_the_background(world):
    """On rank 1 the checkpoint's thread comes first, and on rank 0 it has yet to make its call."""
    errors, may_go = [], threading.Event()

    def call(action):
        try:
            action()
        except cb.MismatchError as error:
            errors.append(str(error))

    def save():
        may_go.wait()
        call(world.barrier)

    saver = threading.Thread(target=save, name="checkpoint")
    saver.start()
    if world.rank == 0:
        call(lambda: world.all_reduce(torch.ones(2)))
    may_go.set()
    saver.join()
    return errors[0]


def test_a_mismatch_says_that_two_threads_used_the_group(ranks, backend):
    errors = ranks(save_in_the_background, 2, backend)
    hint = "two threads used group 'world' on rank 1: 'MainThread' made it, and 'checkpoint' made"
    assert hint in errors[1]


def write_too_early(world):
    def late_on_rank_1(name, start, tensor):
        """Rank 0 writes while its call waits for rank 1."""
        if world.rank == 1:
            world.store.wait([name])
            return start().wait()
        work = start()
        tensor.add_(1)
        world.store.set(name, "")
        text = rf"rank 0 wrote to a tensor that the async call {name}\(.* at {__file__}:\d+ was"
        with pytest.raises(cb.CommError, match=text):
            work.wait()

    x, flat = torch.ones(4), torch.ones(8)
    late_on_rank_1("all_reduce", lambda: world.all_reduce(flat[:4], async_op=True), flat[:1])
    late_on_rank_1("broadcast", lambda: dist.broadcast(x, 0, async_op=True), x.data)
    late_on_rank_1("isend", lambda: world.irecv(x, 0) if world.rank else world.isend(x, 1), x)

    # None of this is a fault: another part of a buffer, a call's result, and torch's own wrappers.
    x, y = torch.ones(4), torch.empty(8)
    works = [world.all_reduce(flat[:4], async_op=True), world.all_reduce(x, async_op=True)]
    works.append(world.all_gather_single(y, x, async_op=True))
    flat[4:] += 1
    assert all(work.wait() for work in works)
    functional = torch.ops._c10d_functional
    functional.wait_tensor(functional.all_reduce_(x, "sum", dist.group.WORLD.group_name))
    dist.all_reduce(x.as_subclass(type("Mine", (torch.Tensor,), {})), async_op=True).wait()
    return x.tolist() + y.tolist()


def test_debug_mode_names_an_async_call_whose_tensor_was_written(ranks, backend):
    results = ranks(write_too_early, 2, f"{backend}(debug=true, debug_sites=false)")
    assert results == [[8] * 4 + [2] * 8] * 2
