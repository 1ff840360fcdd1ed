"""Runs an accelerator's collectives in call order, the async ones on a side stream."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._base.dense import may_overlap
from .._base.errors import CommError
from .._base.store import poll
from .._ops.call import Call
from .._ops.primitives import Primitives
from .health import Health
from .schedulers import Job, Scheduler
from .work import Callback, Handle


class StreamScheduler(Scheduler):
    """For accelerators: async jobs go on a side stream, and the host waits for none of them.

    While a graph is being captured, no event may be queried, nor one from outside be waited for.
    """

    def __init__(self, engine: Primitives, health: Health) -> None:
        self.device, self.runtime = engine.device, torch.get_device_module(engine.device)
        settings = getattr(engine, "options", {}).get("pg_options")
        urgent = self.device.type != "cpu" and getattr(settings, "is_high_priority_stream", False)
        self.stream = self.runtime.Stream(self.device, **({"priority": -1} if urgent else {}))
        self._is_capturing: Callable[[], bool] = getattr(
            self.runtime, "is_current_stream_capturing", lambda: False
        )
        self._health, self._closed_intact = health, False
        self._lock = threading.RLock()
        # The jobs that no stream has waited for, with the tensors whose memory must not be reused.
        self._unjoined: dict[_StreamWork, Sequence[Tensor]] = {}
        self._may_be_in_capture = False

    def run(self, job: Job, *arguments: Any) -> None:
        with self._lock:
            if self._unjoined or self._may_be_in_capture:
                self._join()
            job(*arguments)

    def submit(self, job: Job, name: str, result: list[Tensor], uses: Sequence[Tensor]) -> Handle:
        with self._lock:
            self.stream.wait_stream(self.runtime.current_stream(self.device))
            with self.runtime.stream(self.stream):
                job()
            work = _StreamWork(name, result, self, holds_host=not uses)
            if self._is_capturing():
                self._may_be_in_capture = True
                for tensor in uses:
                    tensor.record_stream(self.stream)
                return work
            while self._unjoined and (oldest := next(iter(self._unjoined))).is_completed():
                del self._unjoined[oldest]
            self._unjoined[work] = uses
            return work

    def settle(self, transfer: Call) -> None:
        if self._is_capturing():
            self.run(lambda: None)
            return
        for work, uses in list(self._unjoined.items()):
            if may_overlap(uses, transfer.tensors):
                work.wait()

    def close(self) -> None:
        self.run(lambda: None)
        self._closed_intact = not self._health.failure

    def raise_if_failed(self) -> None:
        """An abort ends the kernels, whose events then look like those of jobs that went well."""
        if not self._closed_intact:
            self._health.raise_if_failed()

    def release(self, work: "_StreamWork") -> None:
        with self._lock:
            self._unjoined.pop(work, None)

    def _join(self) -> None:
        current = self.runtime.current_stream(self.device)
        if self._is_capturing():
            with self.runtime.stream(self.stream):
                if self._is_capturing():
                    current.wait_stream(self.stream)
            return
        current.wait_stream(self.stream)
        self._unjoined.clear()
        self._may_be_in_capture = False


class _StreamWork(Handle):
    def __init__(
        self, name: str, result: list[Tensor], scheduler: StreamScheduler, holds_host: bool
    ) -> None:
        """A barrier holds the host, since it has no result for a stream to wait for."""
        super().__init__(name, result)
        self._scheduler, self._holds_host = scheduler, holds_host
        self._event: Any = scheduler.runtime.Event()
        self._event.record(scheduler.stream)

    def is_completed(self) -> bool:
        return bool(self._event.query())

    def wait_for(self, seconds: float | None) -> bool:
        scheduler = self._scheduler
        if seconds is not None and not poll(self.is_completed, seconds):
            return False
        if self._holds_host:
            self._event.synchronize()
        scheduler.raise_if_failed()
        self._event.wait(scheduler.runtime.current_stream(scheduler.device))
        scheduler.release(self)
        return True

    def when_done(self, callback: Callback) -> None:
        try:
            self._scheduler.raise_if_failed()
        except CommError as error:
            return callback(error)
        # A future that is completed on the side stream makes its consumers' streams wait for it.
        with self._scheduler.runtime.stream(self._scheduler.stream):
            callback(None)
