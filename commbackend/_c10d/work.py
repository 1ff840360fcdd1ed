"""Our handles in the form that torch.distributed returns."""

import contextlib
import functools
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from .._base import torch_internals as internals
from .._base.torch_internals import uncompiled
from .._ops.primitives import Primitives
from .._runtime.work import Handle, HostWork, finished
from .buckets import finish_with_pass
from .callers import is_counting_for_join


def for_cpp(future: "Future[Any]") -> "Future[Any]":
    """C++ crashes on an exception that Python has set, but understands one from a callback."""
    # On an accelerator, whose futures are done at once, a callback would take a stream of its own.
    with contextlib.suppress(Exception):
        if future.done() and future.value() is not None:
            return future
    return future.then(Future.value)


class BridgeWork(dist.Work):
    """It has no `__init__` of its own, which would add half to the time that making one takes."""

    _work: Handle
    _group: Primitives | None

    @classmethod
    def of(cls, work: Handle, group: Primitives | None) -> "BridgeWork":
        self = cls()
        self._work, self._group = work, group
        return self

    def boxed(self) -> Any:
        return held_by_torch(self).boxed()

    @uncompiled
    def wait(self, timeout: timedelta | None = None) -> bool:
        return self._work.wait(timeout)

    @property
    def outputs(self) -> list[Tensor]:
        return self._work.result

    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize

    @uncompiled
    def is_completed(self) -> bool:
        return self._work.is_completed()

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        try:
            if self.is_completed():
                self.wait()
        except Exception as error:
            return error
        return None

    def result(self) -> list[Tensor]:
        self.wait()
        return self._work.result

    @uncompiled
    def get_future(self) -> "Future[Any]":
        work = self._work
        if internals.current_autograd_node() is not None:
            finish_with_pass(self.synchronize)
            if self._needs_typed_future():
                return internals.typed_future(self.result)  # type: ignore[no-any-return]
            # A hook's callback runs at once if its bucket is done, and else on another thread. Its
            # calls must precede the next bucket's either way, or the ranks' orders would differ.
            work.chain_ahead()
        elif internals.current_graph_task() != -1:  # the pass is ending already
            work.wait()
        if isinstance(work, HostWork) and work.is_completed():
            # C++ reads such a future at once, while the call's own thread may still be settling it.
            work = finished(work.name, work.result, self.exception())
        return for_cpp(work.get_future())

    def _needs_typed_future(self) -> bool:
        """DDP's built-in FP16 hook does, and Python can only make one that is done."""
        return [(each.dtype, each.is_cpu) for each in self.outputs] == [(torch.float16, True)]

    def source_rank(self) -> int:
        assert self._group
        sender, ranks = self._work.source_rank(), self._group.ranks
        if sender is None:  # it is switched off, and torch insists on a rank other than this one
            return (self._group.rank + 1) % len(ranks)
        return ranks.index(sender)

    _source_rank = source_rank


class FinishedWork(BridgeWork):
    """What a blocking call returns. None would crash a caller in C++."""

    @functools.cached_property
    def _work(self) -> Handle:  # type: ignore[override]
        return finished("a blocking call", [])

    @uncompiled
    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def get_future(self) -> "Future[Any]":
        return self._work.get_future()


# A `Work` that Python passes to C++ loses its Python half with Python's last reference, and its
# `wait` then never returns. torch keeps both halves only of one that an override has returned to
# it. Going that way costs several times a small collective, so it is taken where torch's C++ is
# about to keep a handle: in `boxed`, and under DDP's `join`.


class _Returning(dist.ProcessGroup):
    work: dist.Work

    def barrier(self, *options: Any) -> dist.Work:
        return self.work


def held_by_torch(work: dist.Work) -> dist.Work:
    group = _Returning(0, 1)
    group.work = work
    return dist.ProcessGroup.barrier(group, dist.BarrierOptions())


def for_join(work: dist.Work) -> dist.Work:
    """An async all-reduce's handle, in a form that DDP can keep if `join` has made the call."""
    return held_by_torch(work) if is_counting_for_join() else work
