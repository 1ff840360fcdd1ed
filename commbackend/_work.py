"""Handles on calls that run in the background."""

import abc
import copy
import threading
from collections.abc import Callable

import torch
from torch import Tensor

from ._errors import CommTimeoutError
from ._values import Timeout, parse_duration

Callback = Callable[[BaseException | None], None]


class Work(abc.ABC):
    """An async call. It makes progress whether or not anyone waits for it."""

    #: Gives the lines that a recording group adds to its errors.
    _explain: Callable[[], str] = str

    def __init__(self, name: str, result: list[Tensor]) -> None:
        self._name, self._result = name, result

    def wait(self, timeout: Timeout | None = None) -> bool:
        """Returns True once the result is ready, or raises the call's error.

        If `timeout` passes first it raises CommTimeoutError, and the call goes on. On an
        accelerator, a wait without a timeout holds back the current stream and not the host.
        """
        # torch.distributed spells "no timeout" as a zero timedelta.
        seconds = parse_duration(timeout) if timeout else None
        if not self._wait(seconds):
            raise CommTimeoutError(f"{self._name} is not done after {seconds:g} s{self._explain()}")
        return True

    @abc.abstractmethod
    def is_completed(self) -> bool:
        """Whether the call has ended, well or badly. It does not block."""

    def get_future(self) -> "torch.futures.Future[list[Tensor]]":
        """A future of the list of result tensors."""
        devices: list[int | str | torch.device] = [
            tensor.device for tensor in self._result[:1] if tensor.is_cuda or tensor.is_xpu
        ]
        future: torch.futures.Future[list[Tensor]] = torch.futures.Future(devices=devices)

        def settle(error: BaseException | None) -> None:
            if error is None:
                future.set_result(self._result)
            else:
                future.set_exception(error if isinstance(error, Exception) else RuntimeError(error))  # type: ignore[arg-type]

        self._when_done(settle)
        return future

    def source_rank(self) -> int | None:
        """The global rank that a finished receive came from; None for any other call."""
        return None

    @abc.abstractmethod
    def _wait(self, seconds: float | None) -> bool:
        """False if the time ran out."""

    @abc.abstractmethod
    def _when_done(self, callback: Callback) -> None:
        """Calls back with the error or None, on whichever thread ends the call."""


class HostWork(Work):
    """Work that some thread of this process ends by calling `_run`."""

    def __init__(self, name: str, result: list[Tensor]) -> None:
        super().__init__(name, result)
        self._error: BaseException | None = None
        self._ended = False
        self._callbacks: list[Callback] = []
        self._latch = threading.Lock()  # an Event costs more than a small all_reduce
        self._latch.acquire()

    def is_completed(self) -> bool:
        return self._ended

    def _run(self, job: Callable[[], object]) -> None:
        try:
            job()
        except BaseException as error:
            self._error = error
            if not isinstance(error, Exception):
                raise
        finally:
            self._ended = True
            self._latch.release()
            self._call_back()

    def _wait(self, seconds: float | None) -> bool:
        if not self._ended:
            if not self._latch.acquire(timeout=-1 if seconds is None else seconds):
                return False
            self._latch.release()
        if self._error is not None:
            raise self._error
        return True

    def _when_done(self, callback: Callback) -> None:
        self._callbacks.append(callback)
        if self._ended:
            self._call_back()

    def _call_back(self) -> None:
        # Whoever pops a callback runs it, so the ending thread and a late adder need no lock.
        while True:
            try:
                callback = self._callbacks.pop(0)
            except IndexError:
                return
            callback(self._error)


def finished(name: str, result: list[Tensor], error: Exception | None = None) -> Work:
    def job() -> None:
        if error:
            raise copy.copy(error)

    work = HostWork(name, result)
    work._run(job)
    return work
