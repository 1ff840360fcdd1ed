"""Handles on calls that run in the background."""

import abc
import copy
import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._base import torch_internals as internals
from .._base.errors import CommError, CommTimeoutError
from .._base.sites import call_back
from .._base.torch_internals import uncompiled
from .._base.values import Timeout, parse_duration

Callback = Callable[[BaseException | None], None]

_RECHECK_SECONDS = 0.5


class Work(abc.ABC):
    """An async call. It makes progress whether or not anyone waits for it."""

    @abc.abstractmethod
    def wait(self, timeout: Timeout | None = None) -> bool:
        """Returns True once the result is ready, or raises the call's error.

        If `timeout` passes first it raises CommTimeoutError, and the call goes on. On an
        accelerator, a wait without a timeout holds back the current stream and not the host.
        """

    @abc.abstractmethod
    def is_completed(self) -> bool:
        """Whether the call has ended, well or badly. It does not block."""

    @abc.abstractmethod
    def get_future(self) -> "torch.futures.Future[list[Tensor]]":
        """A future of the list of result tensors."""

    def source_rank(self) -> int | None:
        """The global rank that a finished receive came from; None for any other call."""
        return None


class Handle(Work):
    """A `Work` as the framework sees it."""

    #: The global rank that a send or receive names.
    peer: int | None = None
    #: Makes the error for a `wait` that timed out. The group sets it, as it knows who is late.
    describe_timeout: Callable[[str, int | None], CommTimeoutError] | None = None

    def __init__(self, name: str, result: list[Tensor]) -> None:
        self.name, self.result = name, result

    @uncompiled
    def wait(self, timeout: Timeout | None = None) -> bool:
        # torch.distributed spells "no timeout" as a zero timedelta.
        seconds = parse_duration(timeout) if timeout else None
        if not self.wait_for(seconds):
            raise self.timed_out(f"{self.name} is not done after {seconds:g} s")
        return True

    @uncompiled
    def get_future(self) -> "torch.futures.Future[list[Tensor]]":
        result = self.result
        devices: list[int | str | torch.device] = [
            tensor.device for tensor in result[:1] if tensor.is_cuda or tensor.is_xpu
        ]
        future: torch.futures.Future[list[Tensor]] = torch.futures.Future(devices=devices)

        def settle(error: BaseException | None) -> None:
            if error is None:
                future.set_result(result)
            else:
                fail_future(future, error)

        self.when_done(settle)
        return future

    def timed_out(self, text: str) -> CommTimeoutError:
        describe = self.describe_timeout
        return describe(text, self.peer) if describe else CommTimeoutError(text)

    def chain_ahead(self) -> None:
        """Lets the calls that its callbacks make run before those that are queued behind it."""

    @abc.abstractmethod
    def wait_for(self, seconds: float | None) -> bool:
        """False if the time ran out."""

    @abc.abstractmethod
    def when_done(self, callback: Callback) -> None:
        """Calls back with the error or None, on whichever thread ends the call."""


class HostWork(Handle):
    """Work that some thread of this process ends by calling `run`."""

    def __init__(self, name: str, result: list[Tensor]) -> None:
        super().__init__(name, result)
        self.ended = False
        self._error: BaseException | None = None
        self._callbacks: list[Callback] = []
        self._latch = threading.Lock()  # an Event costs more than a small all_reduce
        self._latch.acquire()

    def is_completed(self) -> bool:
        return self.ended

    def run(self, job: Callable[[], object]) -> None:
        try:
            job()
        except BaseException as error:
            self._error = _without_frames(error)
            if not isinstance(error, Exception):
                raise
        finally:
            self.ended = True
            self._latch.release()
            self._call_back()

    def end(self, error: BaseException) -> None:
        """In place of `run`, for a job that will never start."""
        self._error = _without_frames(error)
        self.run(lambda: None)

    def run_in_background(self, job: Callable[[], object]) -> threading.Thread:
        thread = threading.Thread(target=self.run, args=(job,), name="commbackend-p2p", daemon=True)
        thread.start()
        return thread

    def wait_for(self, seconds: float | None) -> bool:
        if not self.ended:
            deadline = math.inf if seconds is None else time.monotonic() + seconds
            # In slices: Ctrl-C can stop another waiter while it holds the latch.
            while not self.ended:
                if (left := deadline - time.monotonic()) <= 0:
                    return False
                if self._latch.acquire(timeout=min(left, _RECHECK_SECONDS)):
                    self._latch.release()
        if self._error is not None:
            raise _without_frames(self._error)
        return True

    def when_done(self, callback: Callback) -> None:
        self._callbacks.append(callback)
        if self.ended:
            self._call_back()

    def _call_back(self) -> None:
        # Whoever pops a callback runs it, so the ending thread and a late adder need no lock.
        while True:
            try:
                callback = self._callbacks.pop(0)
            except IndexError:
                return
            call_back(callback, self._error)


class Deferred(Handle):
    """The handle of a queued call or a block. After `release` it is done when its `stages` are."""

    def __init__(self, name: str, result: list[Tensor]) -> None:
        self.name, self.result = name, result
        # A stage can add later ones while it runs: the flush starts the block's transfers.
        self.stages: list[Handle] = []
        self._early_callbacks: list[Callback] | None = []  # None once it is released

    def is_completed(self) -> bool:
        return self._early_callbacks is None and all(stage.is_completed() for stage in self.stages)

    def source_rank(self) -> int | None:
        return self.stages[-1].source_rank() if self.stages else None

    def timed_out(self, text: str) -> CommTimeoutError:
        late = [stage for stage in self.stages if not stage.is_completed()] or self.stages
        return late[0].timed_out(text)

    def release(self, first: Handle) -> None:
        self.stages.insert(0, first)
        callbacks, self._early_callbacks = self._early_callbacks, None
        for callback in callbacks or ():
            self.when_done(callback)

    def wait_for(self, seconds: float | None) -> bool:
        if self._early_callbacks is not None:
            raise CommError(
                f"{self.name} runs when its coalescing block ends; wait after the block"
            )
        deadline = None if seconds is None else time.monotonic() + seconds
        return all(
            stage.wait_for(None if deadline is None else max(deadline - time.monotonic(), 0.0))
            for stage in self.stages
        )

    def when_done(self, callback: Callback, stage: int = 0) -> None:
        def go_on(error: BaseException | None) -> None:
            if error is not None or stage + 1 == len(self.stages):
                callback(error)
            else:
                self.when_done(callback, stage + 1)

        if self._early_callbacks is None:
            self.stages[stage].when_done(go_on)
        else:
            self._early_callbacks.append(callback)


def _without_frames(error: BaseException) -> BaseException:
    """A copy of a CommError, since a traceback keeps its callers' handles and tensors alive.

    Any other error is a fault in some code, and keeps the traceback that shows where.
    """
    return copy.copy(error) if isinstance(error, CommError) else error


def fail_future(future: "torch.futures.Future[Any]", error: BaseException) -> None:
    """As `set_exception`, but each wait raises a copy.

    A raised error holds the frames that hold its future. If the future's C++ held that same error,
    the collector could not see the cycle, and all of it would stay for ever.
    """
    internals.fail_future(
        future, error if isinstance(error, Exception) else RuntimeError(error), _raise
    )


def _raise(error: BaseException) -> None:
    raise _without_frames(error)


def try_lock(lock: Any, taken: list[bool]) -> None:
    """Appends whether the lock was free. It is one step, so Ctrl-C cannot lose the answer."""
    taken += map(lock.acquire, (False,))


def finished(name: str, result: list[Tensor], error: Exception | None = None) -> Handle:
    def job() -> None:
        if error:
            raise copy.copy(error)

    work = HostWork(name, result)
    work.run(job)
    return work


def all_of(name: str, works: Sequence[Handle]) -> Handle:
    """One handle for several calls."""
    whole = Deferred(name, [tensor for work in works for tensor in work.result])
    whole.stages += works
    whole.release(finished(name, []))
    return whole
