"""Every wait for a peer ends soon after that peer is lost, however long its timeout."""

import contextlib
import os
import resource
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from store_backend import Minimal

import commbackend as cb
from commbackend._group import liveness


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def blamed(call, *arguments):
    with pytest.raises(cb.PeerError) as caught:
        call(*arguments)
    assert all(f"rank {rank}" in str(caught.value) for rank in caught.value.ranks)
    return caught.value.ranks


def results(processes, function, size, survivors):
    outcomes = processes(function, size, wait_for=survivors, timeout=40)
    return [outcomes[r].value or outcomes[r].traceback or outcomes[r].stacks for r in survivors]


@pytest.mark.parametrize("spec", ["shm", pytest.param("gloo", marks=pytest.mark.slow), "minimal"])
def test_zero_first_when_rank_0_is_killed(processes, spec):
    def enter():
        with cb.zero_first(timeout="2h"):
            die()

    def rank():
        cb.register_backend("minimal", Minimal)
        cb.init(spec)
        return blamed(enter)

    assert results(processes, rank, 3, [1, 2]) == [(0,)] * 2


@pytest.mark.parametrize(
    ("spec", "fault"),
    [
        ("shm", "dies"),
        ("shm", "aborts"),
        ("gloo", "dies on another host"),
        ("hybrid", "dies on another host"),
    ],
)
@pytest.mark.slow
def test_new_group_without_a_member(processes, spec, fault):
    def rank():
        if "host" in fault:
            liveness.this_process = lambda: None
        world = cb.init(spec)
        if world.rank == 1:
            world.abort() if fault == "aborts" else die()
            time.sleep(60)
        if world.rank == 0:  # it is no member, but stays in case it hosts the store
            return cb.new_group([1, 2]).rank, blamed(cb.new_group, [0, 1])
        return blamed(cb.new_group, [1, 2])

    assert results(processes, rank, 3, [0, 2]) == [(-1, (1,)), (1,)]


@contextlib.contextmanager
def two_free_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, limits[1]))
    held = []
    with contextlib.suppress(OSError):
        while True:
            held.append(os.open(os.devnull, os.O_RDONLY))
    os.close(held.pop())
    os.close(held.pop())
    yield
    for descriptor in held:
        os.close(descriptor)


@contextlib.contextmanager
def no_thread_left():
    threading.stack_size(1 << 62)
    yield
    threading.stack_size(0)


@pytest.mark.parametrize(
    ("spec", "shortage", "cause"),
    [
        ("shm", two_free_descriptors, "Too many open files"),
        ("gloo", two_free_descriptors, "Too many open files"),
        ("shm", no_thread_left, "start new thread"),
        ("hybrid", no_thread_left, "start new thread"),
    ],
)
def test_new_group_when_rank_0_is_short_of_something(ranks, spec, shortage, cause):
    def rank(world):
        maybe_short = shortage() if world.rank == 0 else contextlib.nullcontext()
        with maybe_short, pytest.raises((OSError, RuntimeError), match=cause):
            cb.new_group(backend=spec)
        cb.new_group(backend=spec).barrier()

    ranks(rank, 3, "shm", timeout=30)


def test_init_when_a_rank_dies_while_it_waits_for_the_rest(processes, tmp_path):
    def rank():
        if os.environ["RANK"] == "1":
            store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))

            def die_once_it_has_answered():
                keys = ["commbackend/3/answer/0", "commbackend/3/answer/1"]
                while len({*store.multi_get(keys)}) > 1:
                    time.sleep(0.01)
                (tmp_path / "dead").touch()
                die()

            threading.Thread(target=die_once_it_has_answered).start()
        while os.environ["RANK"] == "2" and not (tmp_path / "dead").exists():
            time.sleep(0.01)
        return blamed(cb.init, "shm")

    assert results(processes, rank, 3, [0, 2]) == [(1,)] * 2


class DiesWhenRebuilt(Minimal):
    def do_connect(self):
        if self.size == 3 and os.environ["RANK"] == "2":
            die()
        super().do_connect()


@pytest.mark.slow
def test_shrink_goes_on_without_a_rank_that_dies_inside_it(processes):
    def rank():
        cb.register_backend("fragile", DiesWhenRebuilt)
        name = cb.init("fragile").rank
        if name == 0:
            die()
        cb.shrink().all_reduce(total := torch.tensor(name))
        return cb.get_world_size(), total.item()

    assert results(processes, rank, 4, [1, 3]) == [(2, 4)] * 2
