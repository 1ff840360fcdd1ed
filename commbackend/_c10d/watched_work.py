"""Under `--wrap`: a handle of torch's that ends its call's watch before anybody sees the result.

A callback on the call's future would not do. Gloo's receives and reduce-scatters have no future,
and a thread that waits for a future can go on, and change the outputs, before its callbacks run.
"""

import contextlib
import threading
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.futures import Future

from .._base.torch_internals import uncompiled
from .._ops.call import Call
from .work import held_by_torch


class WatchedWork(dist.Work):
    def __init__(self, work: dist.Work, call: Call) -> None:
        super().__init__()
        self._work, self._lock = work, threading.Lock()
        self._call: Call | None = call
        if call.outputs[0].is_cpu:  # so that its time does not last until somebody waits
            with contextlib.suppress(RuntimeError):
                work.get_future().add_done_callback(self._end_with)

    @uncompiled
    def wait(self, timeout: timedelta | None = None) -> bool:
        try:
            done = self._work.wait(timeout) if timeout else self._work.wait()
        except Exception as error:
            if not timeout:  # or the call may still end well
                self._end(error)
            raise
        self._end(None)
        return done

    @uncompiled
    def get_future(self) -> "Future[Any]":
        def value_once_ended(future: "Future[Any]") -> Any:
            self._end_with(future)
            return future.value()

        return self._work.get_future().then(value_once_ended)

    def is_completed(self) -> bool:
        return self._work.is_completed() and self._end(None)

    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize

    def result(self) -> list[Any]:
        return self._work.result()

    def is_success(self) -> bool:
        return self._work.is_success()

    def exception(self) -> Any:
        return self._work.exception()

    def boxed(self) -> Any:
        return held_by_torch(self).boxed()

    def _source_rank(self) -> int:
        return self._work._source_rank()

    source_rank = _source_rank

    def _end_with(self, future: "Future[Any]") -> None:
        try:
            future.value()
        except Exception as error:
            self._end(error)
        self._end(None)

    def _end(self, error: Exception | None) -> bool:
        with self._lock:
            call, self._call = self._call, None
            if call and call.watch:
                if call.family == "p2p" and call.root is None and error is None:
                    call.sender = self._source_rank()
                call.watch.end(error)
        return True
