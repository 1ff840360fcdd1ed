"""Runs an accelerator's collectives in call order, the async ones on a side stream."""

import collections
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._base.dense import may_overlap
from .._base.store import poll
from .._ops.call import Call
from .._ops.primitives import Primitives
from .health import Health
from .schedulers import Job, Scheduler
from .work import Callback, Handle


class StreamScheduler(Scheduler):
    """For accelerators: async jobs go on a side stream, and the host waits for none of them."""

    def __init__(self, engine: Primitives, health: Health) -> None:
        self.device, self.runtime = engine.device, torch.get_device_module(engine.device)
        self.stream = self.runtime.Stream(self.device)
        self._lock = threading.RLock()
        # Until a job has ended, the allocator must not hand its tensors' memory to another stream.
        self._in_flight: collections.deque[_StreamWork] = collections.deque()

    def run(self, job: Job, *arguments: Any) -> None:
        with self._lock:
            while self._in_flight:
                self._in_flight.popleft().hold_stream()
            job(*arguments)

    def submit(self, job: Job, name: str, result: list[Tensor], uses: Sequence[Tensor]) -> Handle:
        with self._lock:
            while self._in_flight and not self._in_flight[0].uses:
                self._in_flight.popleft()
            if len(self._in_flight) > 64 and self._in_flight[0].is_completed():
                self._in_flight.popleft()
            self.stream.wait_stream(self.runtime.current_stream(self.device))
            with self.runtime.stream(self.stream):
                job()
            work = _StreamWork(name, result, self, uses)
            self._in_flight.append(work)
            return work

    def settle(self, transfer: Call) -> None:
        for work in list(self._in_flight):
            if may_overlap(work.uses, transfer.tensors):
                work.wait()

    def close(self) -> None:
        self.run(lambda: None)


class _StreamWork(Handle):
    def __init__(
        self, name: str, result: list[Tensor], scheduler: StreamScheduler, uses: Sequence[Tensor]
    ) -> None:
        super().__init__(name, result)
        self._scheduler, self.uses = scheduler, uses
        self._holds_host = not uses  # a barrier: it has no result for a stream to wait for
        self._event: Any = scheduler.runtime.Event()
        self._event.record(scheduler.stream)

    def is_completed(self) -> bool:
        return bool(self._event.query())

    def wait_for(self, seconds: float | None) -> bool:
        if seconds is not None and not poll(self.is_completed, seconds):
            return False
        if self._holds_host:
            self._event.synchronize()
        self.hold_stream()
        return True

    def hold_stream(self) -> None:
        self._event.wait(self._scheduler.runtime.current_stream(self._scheduler.device))
        self.uses = ()

    def when_done(self, callback: Callback) -> None:
        # A future that is completed on the side stream makes its consumers' streams wait for it.
        with self._scheduler.runtime.stream(self._scheduler.stream):
            callback(None)
