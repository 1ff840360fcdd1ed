"""Our handles in the form that torch.distributed returns."""

import sys
from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from .._coalescing import Deferred
from .._work import HostWork, Work, finished

if TYPE_CHECKING:
    from .group import BridgeGroup


class BridgeWork(dist.Work):
    def __init__(self, work: Work, group: "BridgeGroup") -> None:
        super().__init__()
        self.work, self._group = work, group

    def wait(self, timeout: timedelta | None = None) -> bool:
        return self.work.wait(timeout)

    def synchronize(self) -> None:
        self.work.wait()

    def is_completed(self) -> bool:
        return self.work.is_completed()

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        try:
            if self.work.is_completed():
                self.work.wait()
        except Exception as error:
            return error
        return None

    def result(self) -> list[Tensor]:
        self.work.wait()
        return self.work._result

    def get_future(self) -> "Future[Any]":
        work = self.work
        # DDP waits for this future as the backward pass ends, in C++, where an error loses its
        # class. Waiting just ahead of it raises ours, and lends the call this thread.
        if torch._C._current_autograd_node() is not None:
            torch.autograd.Variable._execution_engine.queue_callback(self.synchronize)
            caller = sys._getframe().f_back  # DDP's own hook is in C++, and chains nothing
            if caller and caller.f_code.co_name != "_engine_run_backward":
                self._group.has_python_hook = True
        elif torch._C._current_graph_task_id() != -1:  # the pass is ending already
            work.wait()
        if isinstance(work, HostWork) and work.is_completed():
            # C++ reads such a future at once, while the call's own thread may still be settling it.
            work = finished(work._name, work._result, self.exception())
        # C++ takes an exception that Python has set for a value, and crashes on it. It does
        # understand one that a callback raises.
        return work.get_future().then(Future.value)

    def _source_rank(self) -> int:
        sender, ranks = self.work.source_rank(), self._group.backend.ranks
        if sender is None:  # it is switched off, and torch insists on a rank other than this one
            return next(index for index, rank in enumerate(ranks) if rank != dist.get_rank())
        return ranks.index(sender)

    source_rank = _source_rank


class _Done(BridgeWork):
    def __init__(self) -> None:
        dist.Work.__init__(self)
        self.work = finished("a blocking call", [])

    def get_future(self) -> "Future[Any]":
        return self.work.get_future()

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True


#: What every blocking call returns. None would crash a caller in C++.
DONE = _Done()


def all_of(name: str, works: Sequence[Work]) -> Work:
    """One handle for several calls."""
    whole = Deferred(name, [tensor for work in works for tensor in work._result])
    whole.stages += works
    whole.release(finished(name, []))
    return whole
