"""Whatever cuts into a call leaves its group working, or failed on every rank."""

import contextlib
import functools
import itertools
import linecache
import random
import signal
import sys
import threading
import time
from types import SimpleNamespace

import pytest
import torch

import commbackend as cb
from commbackend._base.store import poll
from commbackend._group.exchange import Exchange
from commbackend._group.state import state_of
from commbackend._runtime.engines.thread import ThreadEngine


@pytest.mark.parametrize("spec", ["shm", "ucx", "gloo", "hybrid"])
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


class Raiser:
    """Raises at the n-th line that the framework or a backend runs on this thread."""

    def __init__(self, count, error):
        self.left, self._error, self.place = count, error, None

    def __enter__(self):
        sys.settrace(self._trace)
        return self

    def __exit__(self, kind, error, trace):
        sys.settrace(None)
        return self.place is not None

    def _trace(self, frame, event, argument):
        if not frame.f_globals.get("__name__", "").startswith("commbackend"):
            return None
        if event == "call" or (event == "line" and can_raise(frame.f_code, frame.f_lasti)):
            self.left -= 1
            if self.left == 0:
                self.place = f"{frame.f_code.co_filename}:{frame.f_lineno} ({event})"
                raise self._error
        return self._trace


@functools.cache
def can_raise(code, offset):
    """Python takes no signal, and needs no memory, on its way into a `with`'s exit or a release."""
    line = next(line for start, end, line in code.co_lines() if start <= offset < end)
    text = linecache.getline(code.co_filename, line).strip()
    if text.startswith("with "):
        return offset == min(start for start, _, each in code.co_lines() if each == line)
    return "(" in text and not text.endswith(".release()")


def thread_engine(enter_worker):
    """For jobs that do not communicate."""
    transport, health = (
        SimpleNamespace(do_enter_worker=enter_worker),
        SimpleNamespace(abort_local=id),
    )
    return ThreadEngine(transport, health, {}, tuple)


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_an_exception_while_a_waiter_works_off_the_queue(error):
    """The worker is held back, since in a real group it often takes the job first."""
    for count in itertools.count(1):
        go, runs = threading.Event(), []
        engine = thread_engine(go.wait)
        work = engine.submit(functools.partial(runs.append, "first"), "first", [], [])
        with Raiser(count, error) as raiser:
            work.wait()
        go.set()
        later = engine.submit(functools.partial(runs.append, "later"), "later", [], [])
        assert later.wait_for(5), raiser.place
        assert work.is_completed(), raiser.place
        assert runs in (["first", "later"], ["later"]), raiser.place
        if runs == ["later"]:
            with pytest.raises(error):
                work.wait()
        engine.close()
        assert engine.load == 0, raiser.place
        if raiser.place is None:
            break


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_an_exception_while_a_job_is_queued(error):
    """Nobody waits, so the worker alone must empty the queue."""
    for count in itertools.count(1):
        engine = thread_engine(tuple)
        with Raiser(count, error) as raiser:
            engine.submit(tuple, "first", [], [])
        assert poll(lambda engine=engine: not engine.load, 5), raiser.place
        assert engine.submit(tuple, "later", [], []).wait_for(5), raiser.place
        engine.close()
        if raiser.place is None:
            break


def all_reduce(group, x):
    group.all_reduce(x)


def strided_and_async(group, x):
    group.all_reduce(x.view(2, 2).t(), async_op=True).wait()


def in_blocks(group, x):
    with group.coalescing_manager():
        group.all_reduce(x[:2])
        with group.coalescing_manager():
            group.all_reduce(x[2:])


def in_a_native_block(group, x):
    with group.coalescing_manager():
        group.all_reduce(x)


def with_objects(group, x):
    group.all_gather_object(both := [None, None], [x.tolist(), bytes(1000)])
    x.copy_(sum(torch.tensor(values) for values, _ in both))


def in_symmetric_memory(group, x):
    x.add_(group.symmetric_empty(4).fill_(1))


def with_transfers(group, x, tags=itertools.count(1)):  # noqa: B008
    """Rank 1 does not wait: if rank 0 has started nothing, the group rightly goes on working."""
    exchange(group, x, next(tags), waits=group.rank == 0)


def exchange(group, x, tag=0, waits=True):
    peer, other = 1 - group.rank, torch.zeros(2, 2).t()
    sides = [(cb.isend, x.clone()), (cb.irecv, other)]
    works = group.batch_isend_irecv([cb.P2POp(*side, peer, group, tag) for side in sides])
    x.add_(other.flatten() if waits and all(work.wait() for work in works) else 1)


def raise_at_each_line(world, spec, action, error, stride, is_first):
    """Rank 0 catches the error, and both go on to the next call. Returns what went wrong.

    A group's first call runs other lines than its later ones, so one count cannot cover both.
    """
    sys.unraisablehook = lambda _: None
    problems, group = [], None
    for count in itertools.count(1, stride):
        if group is None:
            group = world.new_group(backend=spec, timeout=4)
            for _ in range(0 if is_first else 2):
                action(group, torch.ones(4))
        x, raiser, ending = torch.ones(4), Raiser(count * (1 - world.rank), error), "works"
        try:
            with contextlib.suppress(cb.CommError), raiser:  # some errors spare the group
                action(group, x)
                assert x.tolist() == [2] * 4 or raiser.place, x
            assert not state_of(group).session.blocks, "a block is open"
            work = group.all_gather_single(y := torch.zeros(2), torch.ones(1), async_op=True)
            assert poll(work.is_completed, 3), "a lock is held, or a peer is waiting"
            assert work.wait()
            exchange(group, z := torch.ones(4))
            assert (y.tolist(), z.tolist()) == ([1, 1], [2] * 4)
        except (cb.PeerError, cb.MismatchError):
            ending = "failed"
        except Exception as problem:
            ending = repr(problem)
            state_of(group).session.blocks.clear()
            group.abort()
        world.all_gather_object(both := [None, None], (ending, raiser.place))
        (first, place), (second, _) = both
        if {first, second} not in ({"works"}, {"failed"}):
            problems.append((place, first, second))
        if first != "works" or second != "works" or is_first or place is None:
            group.abort()  # or it would wait for the sends that nobody has received
            group = group.destroy_process_group()
        if place is None:
            return count, problems


ACTIONS = [all_reduce, strided_and_async, in_blocks, in_a_native_block, with_objects]
ACTIONS += [in_symmetric_memory, with_transfers]


first_and_later = pytest.mark.parametrize("is_first", [True, False], ids=["first", "later"])


@first_and_later
def test_an_exception_at_some_lines(ranks, is_first):
    def rank(world):
        return [
            raise_at_each_line(world, "shm", each, KeyboardInterrupt, 29, is_first)
            for each in ACTIONS
        ]

    assert [problems for _, problems in ranks(rank, 2, "shm")[0]] == [[]] * len(ACTIONS)


@pytest.mark.slow
@pytest.mark.timeout(3000)
@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
@pytest.mark.parametrize("action", ACTIONS)
@pytest.mark.parametrize("spec", ["shm", "gloo"])
@first_and_later
def test_an_exception_at_every_line_in_turn(ranks, spec, action, error, is_first):
    arguments = spec, action, error, 1, is_first
    lines, problems = ranks(raise_at_each_line, 2, "shm", *arguments, timeout=3000)[0]
    assert lines > 1
    assert not problems, "\n".join(map(str, problems))
