"""Runs a group's collectives in call order, the async ones behind the caller's back."""

import abc
import collections
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from .._base.dense import may_overlap
from .._ops.call import Call
from .work import Handle, HostWork, finished, try_lock

Job = Callable[..., object]

_REENTERED = "a signal handler called a collective within another"


class Scheduler(abc.ABC):
    #: How many jobs have been submitted, and have yet to end on the host.
    load = 0
    #: Set while the thread whose turn it is waits in a transport that numbers its calls.
    in_call = False

    @abc.abstractmethod
    def run(self, job: Job, *arguments: Any) -> None:
        """Runs `job` now, after all that was submitted before."""

    @abc.abstractmethod
    def submit(self, job: Job, name: str, result: list[Tensor], uses: Sequence[Tensor]) -> Handle:
        """Starts `job`, which writes at most the tensors in `result`, and reads those in `uses`."""

    def settle(self, transfer: Call) -> None:  # noqa: B027
        """Lets the submitted jobs finish that conflict with a send or receive."""

    def close(self) -> None:  # noqa: B027
        """Lets all submitted jobs finish."""


class InlineScheduler(Scheduler):
    """For lazy tensors, on which every call returns before it has run anyway."""

    def run(self, job: Job, *arguments: Any) -> None:
        job(*arguments)

    def submit(self, job: Job, name: str, result: list[Tensor], uses: Sequence[Tensor]) -> Handle:
        job()
        return finished(name, result)


class _QueuedWork(HostWork):
    chains_ahead = False

    def __init__(
        self, name: str, result: list[Tensor], job: Job, uses: Sequence[Tensor], help_until: Job
    ) -> None:
        super().__init__(name, result)
        self.job, self.uses, self._help_until = job, uses, help_until

    def chain_ahead(self) -> None:
        self.chains_ahead = True

    def wait_for(self, seconds: float | None) -> bool:
        if seconds is None and not self.ended:
            self._help_until(self)
        return super().wait_for(seconds)


class _Thread(threading.local):
    #: The work whose job or callbacks this thread is running.
    running: _QueuedWork | None = None


class ThreadScheduler(Scheduler):
    """A queue with a worker thread. Any thread that would wait for the queue works it off itself.

    Only the holder of `_turn` runs jobs. A job counts as load until its callbacks have ended.
    """

    def __init__(self, enter_worker: Job, on_load_change: Job, on_interrupt: Job) -> None:
        self._enter_worker, self._on_load_change = enter_worker, on_load_change
        self._on_interrupt = on_interrupt
        self._queued: collections.deque[_QueuedWork] = collections.deque()
        self._unfinished: dict[_QueuedWork, None] = {}
        self._turn = threading.RLock()
        self._thread = _Thread()
        self._wake: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._worker: threading.Thread | None = None

    @property
    def load(self) -> int:  # type: ignore[override]
        return len(self._unfinished)

    def run(self, job: Job, *arguments: Any) -> None:
        with self._turn:
            if self.in_call:
                raise RuntimeError(_REENTERED)
            while self._queued and not self._chains_ahead():
                self._run_next()
            job(*arguments)

    def submit(self, job: Job, name: str, result: list[Tensor], uses: Sequence[Tensor]) -> Handle:
        work = _QueuedWork(name, result, job, uses, self._help_until)
        if self._chains_ahead():
            work.run(job)
            return work
        running = self._thread.running
        if self._worker is None and not running:
            worker = threading.Thread(target=self._serve, name="commbackend", daemon=True)
            worker.start()
            self._worker = worker
        self._unfinished[work] = None
        try:
            self._on_load_change()
            self._queued += (work,)
        except BaseException:
            del self._unfinished[work]
            raise
        try:
            # A callback holds the turn, and may block on this future.
            if running and not self.in_call:
                self._help_until(work)
            else:
                self._wake.put(True)
        except BaseException:  # the worker runs one job each time, so it would stay one behind
            self._wake.put(True)
            raise
        return work

    def settle(self, transfer: Call) -> None:
        if self._unfinished and not self._thread.running:
            for work in list(self._unfinished):
                if may_overlap(work.uses if transfer.outputs else work.result, transfer.tensors):
                    work.wait()

    def close(self) -> None:
        with self._turn:
            if not self.in_call:  # or a signal handler is destroying the group
                self.run(lambda: None)
        self._wake.put(False)
        if self._worker and self._worker is not threading.current_thread():
            self._worker.join()

    def _chains_ahead(self) -> bool:
        running = self._thread.running
        return running is not None and running.chains_ahead

    def _help_until(self, work: _QueuedWork) -> None:
        taken: list[bool] = []
        try:
            try_lock(self._turn, taken)
            if taken[0] and self.in_call:
                raise RuntimeError(_REENTERED)
            while taken[0] and self._queued and not work.ended:
                self._run_next()
        finally:
            if taken == [True]:
                self._turn.release()

    def _serve(self) -> None:
        self._enter_worker()
        while self._wake.get():
            with self._turn:
                if self._queued:
                    self._run_next()

    def _run_next(self) -> None:
        outer = self._thread.running
        self._thread.running = work = self._queued[0]
        try:
            self._queued.popleft()
            work.run(work.job)
        except BaseException as error:
            if work.ended and isinstance(error, Exception):  # a callback's
                raise
            if work in self._queued:
                self._queued.remove(work)
            # Nobody knows whether the peers have had the call.
            self._on_interrupt(f"left {work.name} on {error!r}")
            if not work.ended:
                work.end(error)
            raise
        finally:
            self._thread.running = outer
            del self._unfinished[work]
            work.job, work.uses = tuple, ()  # the caller may keep the handle, and free the tensors
            self._on_load_change()
