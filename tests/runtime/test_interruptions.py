"""Whatever cuts into a call leaves its group working, or failed on every rank."""

import contextlib
import random
import signal
import threading
import time

import pytest
import torch

import commbackend as cb
from commbackend._group.exchange import Exchange


@pytest.mark.parametrize("spec", ["shm", "gloo", "hybrid"])
def test_a_signal_handlers_collective_fails_alone(ranks, spec):
    def rank(world):
        errors, x = [], torch.ones(1)

        def handler(*_):
            with pytest.raises(RuntimeError, match="signal handler") as caught:
                world.barrier()
            errors.append(caught.value)
            world.store.set("handled", "yes")

        if world.rank == 0:
            signal.signal(signal.SIGALRM, handler)
            signal.setitimer(signal.ITIMER_REAL, 0.3)
        else:
            world.store.wait(["handled"])
        world.all_reduce(x)
        return len(errors), x.item()

    assert ranks(rank, 2, spec) == [(1, 2), (0, 2)]


def test_memory_runs_out_within_an_object_collective(ranks):
    def rank(world):
        group = world.new_group(timeout="1h")
        if world.rank == 1:
            Exchange._empty = lambda self, length: bytearray(1 << 60)
        with pytest.raises(MemoryError if world.rank else cb.PeerError) as caught:
            group.all_gather_object([None] * 2, bytes(10_000))
        world.barrier()
        return str(caught.value)

    assert "rank 1 left all_gather_object on MemoryError" in ranks(rank, 2, "shm")[0]


def test_strided_receives_move_unattended(ranks, backend):
    def rank(world):
        grid, threads = torch.zeros(3, 50), threading.active_count()
        if world.rank == 0:
            for column in grid.unbind(1):
                world.irecv(column, 1)
            assert threading.active_count() - threads < 5
        world.barrier()
        for _ in range(50 * world.rank):
            world.send(torch.ones(3), 0)
        while world.rank == 0 and not grid.all():
            time.sleep(0.01)

    ranks(rank, 2, backend, timeout=30)


def await_ctrl_c():
    """It returns if a finalizer has swallowed the interrupt."""
    while signal.getitimer(signal.ITIMER_REAL)[0]:
        pass
    time.sleep(1)


def enter_a_block(group, arm):
    block = group.coalescing_manager()
    arm()
    with block:
        await_ctrl_c()


def wait_for_a_call(group, arm):
    work = group.all_reduce(torch.ones(2, 2).t(), async_op=True)
    try:
        arm()
        work.wait()
        await_ctrl_c()
    finally:
        with contextlib.suppress(KeyboardInterrupt):
            work.wait(20)


@pytest.mark.parametrize("action", [enter_a_block, wait_for_a_call])
def test_ctrl_c_at_any_moment(ranks, action):
    """A real signal, since Python takes one only at some points of a line."""

    def rank(world):
        chance, group = random.Random(0), world.new_group()
        signal.signal(signal.SIGALRM, signal.default_int_handler)

        def arm():
            delay = chance.uniform(1e-6, 8e-6 if action is enter_a_block else 1e-4)
            signal.setitimer(signal.ITIMER_REAL, delay)

        for _ in range(300):
            with contextlib.suppress(KeyboardInterrupt):
                action(group, arm)
            try:
                group.all_gather_single(x := torch.zeros(1), torch.ones(1))
                assert x == 1
                work = group.all_reduce(torch.ones(2, 2).t(), async_op=True)
                while not work.is_completed():  # the worker thread is not locked out
                    time.sleep(1e-4)
            except cb.PeerError:
                group.destroy_process_group()
                group = world.new_group()

    ranks(rank, 1, "shm", timeout=40)
