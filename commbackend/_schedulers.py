"""Runs a group's collectives in call order, the async ones behind the caller's back."""

import abc
import collections
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ._dense import may_overlap
from ._primitives import Primitives
from ._store import poll
from ._work import Callback, HostWork, Work, finished

Job = Callable[[], None]


class Scheduler(abc.ABC):
    @abc.abstractmethod
    def run(self, job: Job) -> None:
        """Runs `job` now, after all that was submitted before."""

    @abc.abstractmethod
    def submit(self, job: Job, name: str, result: list[Tensor], uses: Sequence[Tensor]) -> Work:
        """Starts `job`, which reads or writes the tensors in `uses`."""

    def settle(self, tensors: Sequence[Tensor]) -> None:  # noqa: B027
        """Lets submitted jobs that use this memory finish, ahead of a send or receive."""

    def close(self) -> None:  # noqa: B027
        """Lets all submitted jobs finish."""


def make_scheduler(engine: Primitives, on_load_change: Callable[[], None]) -> Scheduler:
    if engine.async_mode == "thread":
        return ThreadScheduler(engine.do_enter_worker, on_load_change)
    return StreamScheduler(engine.device) if engine.async_mode == "stream" else InlineScheduler()


class InlineScheduler(Scheduler):
    """For lazy tensors, on which every call returns before it has run anyway."""

    def run(self, job: Job) -> None:
        job()

    def submit(self, job: Job, name: str, result: list[Tensor], uses: Sequence[Tensor]) -> Work:
        job()
        return finished(name, result)


class ThreadScheduler(Scheduler):
    """A queue with a worker thread. Any thread that would wait for the queue works it off itself.

    Only the holder of `_turn` runs jobs. A job stays queued until it has ended.
    """

    def __init__(self, enter_worker: Job, on_load_change: Job) -> None:
        self.queued: collections.deque[_QueuedWork] = collections.deque()
        self._enter_worker, self._on_load_change = enter_worker, on_load_change
        self._turn = threading.RLock()
        self._local = threading.local()
        self._wake: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._worker: threading.Thread | None = None

    def run(self, job: Job) -> None:
        with self._turn:
            while self.queued:
                self._run_next()
            job()

    def submit(self, job: Job, name: str, result: list[Tensor], uses: Sequence[Tensor]) -> Work:
        work = _QueuedWork(name, result, self, job, uses)
        self.queued.append(work)
        self._on_load_change()
        if getattr(self._local, "in_job", False):
            # A future's callback may block on this call's future, and it holds the turn.
            self.help_until(work)
            return work
        if self._worker is None:
            self._worker = threading.Thread(target=self._serve, name="commbackend", daemon=True)
            self._worker.start()
        self._wake.put(True)
        return work

    def help_until(self, work: Work) -> None:
        if self._turn.acquire(blocking=False):
            try:
                while self.queued and not work.is_completed():
                    self._run_next()
            finally:
                self._turn.release()

    def settle(self, tensors: Sequence[Tensor]) -> None:
        if getattr(self._local, "in_job", False):
            return
        for work in list(self.queued):
            if may_overlap(work.uses, tensors):
                work.wait()

    def close(self) -> None:
        self.run(lambda: None)
        self._wake.put(False)
        if self._worker and self._worker is not threading.current_thread():
            self._worker.join()

    def _serve(self) -> None:
        self._enter_worker()
        while self._wake.get():
            with self._turn:
                if self.queued:
                    self._run_next()

    def _run_next(self) -> None:
        work = self.queued[0]

        def job() -> None:
            try:
                work.job()
            finally:
                self.queued.popleft()
                self._on_load_change()

        outer, self._local.in_job = getattr(self._local, "in_job", False), True
        try:
            work._run(job)
        finally:
            self._local.in_job = outer


class _QueuedWork(HostWork):
    def __init__(
        self,
        name: str,
        result: list[Tensor],
        scheduler: ThreadScheduler,
        job: Job,
        uses: Sequence[Tensor],
    ) -> None:
        super().__init__(name, result)
        self._scheduler, self.job, self.uses = scheduler, job, uses

    def _wait(self, seconds: float | None) -> bool:
        if seconds is None and not self._ended:
            self._scheduler.help_until(self)
        return super()._wait(seconds)


class StreamScheduler(Scheduler):
    """For accelerators: async jobs go on a side stream, and the host waits for none of them."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.runtime = device, torch.get_device_module(device)
        self.stream = self.runtime.Stream(device)
        self._lock = threading.RLock()
        # Until a job has ended, the allocator must not hand its tensors' memory to another stream.
        self._in_flight: collections.deque[_StreamWork] = collections.deque()

    def run(self, job: Job) -> None:
        with self._lock:
            while self._in_flight:
                self._in_flight.popleft().hold_stream()
            job()

    def submit(self, job: Job, name: str, result: list[Tensor], uses: Sequence[Tensor]) -> Work:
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

    def settle(self, tensors: Sequence[Tensor]) -> None:
        for work in list(self._in_flight):
            if may_overlap(work.uses, tensors):
                work.wait()

    def close(self) -> None:
        self.run(lambda: None)


class _StreamWork(Work):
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

    def _wait(self, seconds: float | None) -> bool:
        if seconds is not None and not poll(self.is_completed, seconds):
            return False
        if self._holds_host:
            self._event.synchronize()
        self.hold_stream()
        return True

    def hold_stream(self) -> None:
        self._event.wait(self._scheduler.runtime.current_stream(self._scheduler.device))
        self.uses = ()

    def _when_done(self, callback: Callback) -> None:
        # A future that is completed on the side stream makes its consumers' streams wait for it.
        with self._scheduler.runtime.stream(self._scheduler.stream):
            callback(None)
