"""Runs a transport's collectives in call order, the async ones on a worker thread."""

import collections
import queue
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ..._base.dense import may_overlap
from ..._ops.call import Call
from ..._ops.primitives import Primitives
from ..health import Health
from ..work import Handle, HostWork, try_lock
from .base import Engine, Job

_REENTERED = "a signal handler called a collective within another"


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


class ThreadEngine(Engine):
    """A queue with a worker thread. A thread that would wait for a job runs the queue itself.

    Only the holder of `_turn` runs jobs. A job counts as load until its callbacks have ended.
    """

    def __init__(
        self,
        transport: Primitives,
        health: Health,
        open_blocks: dict[Any, Any],
        on_load_change: Callable[[], None],
    ) -> None:
        super().__init__(transport, health, open_blocks)
        self._on_load_change = on_load_change
        self._queued: collections.deque[_QueuedWork] = collections.deque()
        self._unfinished: dict[_QueuedWork, None] = {}
        self._turn = threading.RLock()
        self._thread = _Thread()
        self._wake: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._worker: threading.Thread | None = None
        self._seconds_in_calls = 0.0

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
            # Called from a callback, which holds `_turn` and may block on this future.
            if running and not self.in_call:
                self._help_until(work)
            else:
                self._wake.put(True)
        except BaseException:  # the worker runs one job per wake-up, so it must not miss one
            self._wake.put(True)
            raise
        return work

    def execute(self, call: Call) -> None:
        start = time.perf_counter()
        super().execute(call)
        self._seconds_in_calls += time.perf_counter() - start

    def seconds_waited(self) -> float:
        """It includes moving the data, which takes all the ranks about as long."""
        return self._seconds_in_calls

    def settle(self, transfer: Call) -> None:
        if self._unfinished and not self._thread.running:
            for work in list(self._unfinished):
                if may_overlap(work.uses if transfer.outputs else work.result, transfer.tensors):
                    work.wait()

    def is_idle(self) -> bool:
        taken: list[bool] = []
        try:
            try_lock(self._turn, taken)
            # A signal handler or a callback has the turn already, so nothing else could run.
            return taken[0] and bool(not self._queued or self.in_call or self._thread.running)
        finally:
            if taken == [True]:
                self._turn.release()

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
        self.transport.do_enter_worker()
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
            if work.ended and isinstance(error, Exception):  # a callback raised it
                raise
            if work in self._queued:
                self._queued.remove(work)
            # Nobody knows whether the peers have had the call.
            self.health.abort_local(f"left {work.name} on {error!r}")
            if not work.ended:
                work.end(error)
            raise
        finally:
            self._thread.running = outer
            del self._unfinished[work]
            work.job, work.uses = tuple, ()  # the caller may keep the handle, and free the tensors
            self._on_load_change()
