"""A GPU's rules of order, on the CPU.

The arithmetic still runs at once. What is modelled is which launches a stream has waited for: a
wait orders only its own stream, an event is done only after all that came before it, and streams
come in turn from a pool for each priority, as torch's do.
"""

import contextlib
import itertools
import threading

import torch
from torch.futures import Future as PlainFuture

POOL_SIZE = 32


class Stall:
    """A kernel that runs until the host has waited for it, or has asked about it many times."""

    polls_left = 200

    def is_over(self):
        self.polls_left -= 1
        return self.polls_left <= 0

    def finish(self):
        self.polls_left = 0


class Queue:
    """What streams, events and futures share: the launches that they come after."""

    after = frozenset()

    def follow(self, other):
        self.after = self.after | other.after

    wait_stream = follow

    def query(self):
        self.after = frozenset(launch for launch in self.after if not launch.is_over())
        return not self.after

    def synchronize(self):
        for launch in self.after:
            launch.finish()


class Event(Queue):
    def record(self, stream):
        self.after = stream.after

    def wait(self, stream):
        stream.follow(self)


class _Current(threading.local):
    stream = Queue()


_current = _Current()
_pools = {priority: [Queue() for _ in range(POOL_SIZE)] for priority in (0, -1)}
_turns = {priority: itertools.cycle(pool) for priority, pool in _pools.items()}
#: By the address of a tensor's storage, an event behind the last launch that writes it.
_writes = {}


def Stream(device=None, priority=0):
    return next(_turns[priority])


def current_stream(device=None):
    return _current.stream


@contextlib.contextmanager
def stream(chosen):
    outer, _current.stream = _current.stream, chosen
    try:
        yield
    finally:
        _current.stream = outer


def synchronize(device=None):
    for each in (_Current.stream, *_pools[0], *_pools[-1]):
        each.synchronize()


def _sleep(cycles):
    if cycles > 1:
        current_stream().after |= {Stall()}


def note_writes(tensors, event):
    _writes.update({tensor.untyped_storage().data_ptr(): event for tensor in tensors})


def read(tensor):
    """A copy, as a kernel on the current stream would make it. It is NaN if it comes too early."""
    awaited = _writes.get(tensor.untyped_storage().data_ptr(), Event()).after
    is_ready = all(launch.is_over() for launch in awaited - current_stream().after)
    return tensor.clone() if is_ready else torch.full_like(tensor, torch.nan)


class Future(PlainFuture):
    """As a future of CUDA tensors: it is done at once, and holds back its readers' streams."""

    def set_result(self, result):
        self.event = Event()
        self.event.record(current_stream())
        super().set_result(result)

    def wait(self):
        value = super().wait()
        self.event.wait(current_stream())
        return value

    def then(self, callback):
        if not self.done():
            return super().then(callback)
        with stream(Stream()):
            self.event.wait(current_stream())
            try:
                value = callback(self)
            except Exception:
                return super().then(callback)
            (following := Future()).set_result(value)
        return following
