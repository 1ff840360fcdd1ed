"""How a call is timed.

It imports only the standard library: benchmarks/ loads this file where there is no torch.
"""

import contextlib
import gc
import os
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat
from time import perf_counter
from typing import Any

# From this size a buffer is rewritten before each call, as a real producer would, so that nobody is
# timed on lines that a peer still has in cache. Below it, reading the clock per call would show.
REWRITE_BYTES = 16 * 1024


@dataclass(frozen=True)
class Method:
    warmup: int = 5
    batches: int = 7
    #: Calls in a batch. With None, as many as take `batch_seconds`.
    iterations: int | None = None
    batch_seconds: float = 0.02


@dataclass(frozen=True)
class Timer:
    """Every rank makes the same calls on it, and gets the same answers."""

    method: Method
    barrier: Callable[[], object]
    #: The largest of the values that the ranks pass.
    slowest: Callable[[float], float]
    #: Waits for the device, where calls only queue their work.
    synchronize: Callable[[], object] | None = None

    def seconds_per_call(
        self,
        function: Callable[..., object],
        arguments: Sequence[Any],
        size: int,
        rewrite: Callable[[], object],
    ) -> float:
        """The median over batches of the slowest rank's mean, for a buffer of `size` bytes."""
        arguments = tuple(arguments)

        def batch(calls: int) -> float:
            rewrite()
            self.barrier()
            if size >= REWRITE_BYTES and not self.synchronize:
                return self.slowest(_time_each(function, arguments, calls, rewrite))
            return self.slowest(self._time_together(function, arguments, calls))

        with _collector_paused():
            batch(self.method.warmup)
            calls = self.method.iterations or self._calibrate(batch)
            return statistics.median(batch(calls) for _ in range(self.method.batches)) / calls

    def _calibrate(self, batch: Callable[[int], float]) -> int:
        calls, target = 2, self.method.batch_seconds
        while (seconds := batch(calls)) < target / 8:
            calls *= 4
        return max(2, round(calls * target / seconds))

    def _time_together(
        self, function: Callable[..., object], arguments: tuple[Any, ...], calls: int
    ) -> float:
        synchronize = self.synchronize
        if synchronize:
            synchronize()
        start = perf_counter()
        for _ in repeat(None, calls):
            function(*arguments)
        if synchronize:
            synchronize()
        return perf_counter() - start


def _time_each(
    function: Callable[..., object],
    arguments: tuple[Any, ...],
    calls: int,
    rewrite: Callable[[], object],
) -> float:
    seconds = 0.0
    for _ in repeat(None, calls):
        rewrite()
        start = perf_counter()
        function(*arguments)
        seconds += perf_counter() - start
    return seconds


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextlib.contextmanager
def pinned(backend: str, local_rank: int, local_size: int) -> Iterator[bool]:
    """Keeps this rank to its own share of the host's cores, and says whether it could.

    Gloo is left alone: its helper threads need to roam, and pinning would slow it unfairly.
    """
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    share = len(cores) // local_size
    if not share or "gloo" in backend:
        yield False
        return
    os.sched_setaffinity(0, cores[local_rank * share : (local_rank + 1) * share])
    try:
        yield True
    finally:
        os.sched_setaffinity(0, cores)
