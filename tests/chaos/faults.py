"""One fault: its plan, and each rank's life until it has met it.

The seed decides the backend, the API, the calls, the fault and its delay. Where exactly it strikes
is up to the kernel's timer.
"""

import contextlib
import ctypes
import os
import random
import signal
import struct
import threading
from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist
from random_calls import Member, call_until_failure

import commbackend as cb

SIGNALS = {"kill": signal.SIGKILL, "interrupt": signal.SIGINT, "stop": signal.SIGSTOP}
FAULTS = ["kill", "interrupt", "kill", "stop", "interrupt", "kill", "interrupt"]
BACKENDS = ["shm", "gloo", "shm", "hybrid", "ucx"]
SHM_OPTIONS = ["", "chunk=256,one_shot=128", "threads=2,lane=4KiB", "stream=0", "domains=2"]
SIZES = [2, 2, 3, 3, 4]
MOST_RANKS = max(SIZES)
SET_UP_STEPS = 3  # init, and two groups
# A death or an interruption must be noticed without any timeout: theirs counts as a hang.
LONG_SECONDS, SHORT_SECONDS = 300, 3


@dataclass(frozen=True)
class Plan:
    seed: int
    backend: str
    through_torch: bool
    size: int
    victim: int
    fault: str
    step: int  # of set-up, and then of the calls
    delay: float
    pauses_first: bool  # a stop that ends in time, and must go unnoticed
    options: str

    @classmethod
    def draw(cls, seed, backend=None):
        rng, backend = random.Random(seed), backend or BACKENDS[seed % len(BACKENDS)]
        size, fault, in_set_up = (
            rng.choice(SIZES),
            FAULTS[seed % len(FAULTS)],
            rng.random() < 0.2,
        )
        calls = rng.randint(2, 12 if backend == "shm" else 6)
        step = rng.randrange(SET_UP_STEPS) if in_set_up else SET_UP_STEPS + calls
        delay, pauses = rng.uniform(1e-5, 3e-2 if in_set_up else 3e-3), rng.random() < 0.3
        options = rng.choice(SHM_OPTIONS) if backend == "shm" else ""
        victim = rng.randrange(size)
        return cls(seed, backend, seed % 2 == 1, size, victim, fault, step, delay, pauses, options)

    @property
    def may_time_out(self):
        """Nobody can know of a rank that is lost before it has said a word."""
        return self.fault == "stop" or self.step == 0


class Striker:
    """Called on the victim's main thread before each step."""

    def __init__(self, plan):
        self._plan, self._steps, self._wakers, self._interrupted = plan, 0, [], False
        signal.signal(signal.SIGINT, self._interrupt)

    def __call__(self):
        plan, step = self._plan, self._steps
        self._steps += 1
        if self._interrupted:  # a finalizer has swallowed it
            raise KeyboardInterrupt
        if plan.pauses_first and step == plan.step - 2:
            # They come first, since a stopped process can arm nothing. One may be too early.
            self._wakers = [signal_after(signal.SIGCONT, plan.delay + t) for t in (0.02, 0.3, 2)]
            signal_after(signal.SIGSTOP, plan.delay)
        if step == plan.step:
            for waker in self._wakers if plan.fault == "stop" else ():
                librt().timer_delete(waker)  # this stop is for good
            signal_after(SIGNALS[plan.fault], plan.delay)

    def _interrupt(self, *_):
        self._interrupted = True
        raise KeyboardInterrupt


def librt():
    return ctypes.CDLL("librt.so.1")


def signal_after(number, seconds):
    """The kernel sends it, so that it can land on any instruction, whoever holds the GIL."""
    timer = ctypes.c_void_p()
    event = struct.pack("Pii48x", 0, number, 0)  # sigevent, with SIGEV_SIGNAL
    assert librt().timer_create(1, event, ctypes.byref(timer)) == 0  # CLOCK_MONOTONIC
    times = struct.pack("4l", 0, 0, *divmod(int(seconds * 1e9), 10**9))
    assert librt().timer_settime(timer, 0, times, None) == 0
    return timer


def set_up(plan, rank, store, strike):
    """The members for each of two threads."""
    os.environ["COMMBACKEND"] = f"{plan.backend}({plan.options})"
    timeout = timedelta(seconds=SHORT_SECONDS if plan.may_time_out else LONG_SECONDS)
    api, rng = dist if plan.through_torch else cb, random.Random(plan.seed)
    place = {"store": store, "rank": rank, "world_size": plan.size, "timeout": timeout}
    dist.distributed_c10d._world.group_count = 0  # torch counts an init that failed
    strike()
    dist.init_process_group("commbackend", **place) if api is dist else cb.init(**place)
    members = [Member.of(api, dist.group.WORLD if api is dist else cb.get_world_group())]
    for size in (rng.randint(2, plan.size), plan.size):
        ranks = sorted(rng.sample(range(plan.size), size))
        strike()
        group = api.new_group(ranks, timeout=timeout)
        members.append(Member.of(api, group) if rank in ranks else None)
    return members[:2], members[2:]


def live(plan, rank, store):
    """For each thread, how many results were right, and its error's type, ranks and text."""
    endings, thread = [], None

    def work(members, seed, before_call=lambda: None):
        try:
            endings.append(call_until_failure(members, seed, before_call))
        finally:
            for member in filter(None, members):  # a peer may be waiting for it in another group
                member.backend.abort()

    try:
        strike = Striker(plan) if rank == plan.victim else lambda: None
        mine, other = set_up(plan, rank, store, strike)
        thread = threading.Thread(target=work, args=(other, 2 * plan.seed))
        thread.start()
        work(mine, 2 * plan.seed + 1, strike)
        thread.join()
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    except cb.CommError as error:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        endings += [(0, error)] * 2
    except KeyboardInterrupt:
        pass
    with contextlib.suppress(cb.CommError):  # it may not have a world yet
        cb.abort()
    if thread and thread.is_alive():
        thread.join()
    if dist.is_initialized():
        dist.destroy_process_group()
    if cb.is_initialized():
        cb.destroy_process_group()
    return [(count, type(error).__name__, error.ranks, str(error)) for count, error in endings]
