"""The futures of DDP's own all-reduces, which the backward pass settles itself as it ends.

Any other future takes a thread that waits for its call, since its callbacks may be what the program
is waiting for. That costs more than reducing a bucket of a few megabytes does, and DDP looks at its
futures only once the pass is over.
"""

import copy
import functools
import itertools
import math
import os
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch.futures import Future

from .._base import torch_internals as internals
from .._base.errors import CommError
from .._runtime.engines.native import Pending
from .._runtime.work import fail_future

_WATCH_SECONDS = 0.25


def is_ddps_own(caller: FrameType | None) -> bool:
    """Whether C++ is asking, straight from a gradient's accumulation. A hook in Python is not."""
    return (
        caller is not None
        and type(internals.current_autograd_node()) is internals.AccumulateGrad
        and caller.f_code is internals.run_backward_code
    )


def finish_with_pass(wait: Callable[[], object]) -> None:
    """Waits just ahead of DDP's C++, where an error would lose its class."""
    futures = _futures_of_process(os.getpid())
    last = next(futures.numbers)

    def finish() -> None:
        wait()
        # Not this call's alone: DDP can end in a checkpoint's pass, and need the outer one's too.
        futures.settle_ended(last)

    internals.autograd_engine.queue_callback(finish)


def future_of(pending: Pending, wait: Callable[[], object]) -> "Future[Any]":
    if pending.done():  # C++ that has waited for the call reads its future at once
        future = _settle(Future(), pending)
    else:
        future = _futures_of_process(os.getpid()).add(pending)
    finish_with_pass(wait)
    return future


def _settle(future: "Future[Any]", ended: Pending) -> "Future[Any]":
    try:
        ended.wait(None)
    except CommError as error:
        fail_future(future, copy.copy(error))
    else:
        future.set_result(ended.result())
    return future


class _Futures:
    """A thread settles those that are left: by a pass that failed, or to C++ that blocks on one."""

    def __init__(self) -> None:
        self.numbers = itertools.count()
        self._unsettled: dict[Pending, tuple[int, Future[Any]]] = {}
        self._watching = threading.Lock()

    def add(self, pending: Pending) -> "Future[Any]":
        _, future = self._unsettled.setdefault(pending, (next(self.numbers), Future()))
        if self._watching.acquire(blocking=False):
            threading.Thread(target=self._watch, name="commbackend-buckets", daemon=True).start()
        return future

    def settle_ended(self, last: float = math.inf) -> None:
        """Up to a number, or each of a pass's buckets would poll all those behind it."""
        for pending in [*self._unsettled]:
            if (entry := self._unsettled.get(pending)) and entry[0] > last:
                return
            if pending.done() and (entry := self._unsettled.pop(pending, None)):
                _settle(entry[1], pending)

    def _watch(self) -> None:
        while True:
            time.sleep(_WATCH_SECONDS)
            self.settle_ended()
            self._watching.release()
            if not (self._unsettled and self._watching.acquire(blocking=False)):
                return


@functools.cache
def _futures_of_process(pid: int) -> _Futures:
    """A forked child has neither its parent's calls nor its thread."""
    return _Futures()
