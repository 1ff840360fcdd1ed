"""Runs an accelerator's collectives in call order, while the host waits for none of them."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._base.dense import may_overlap
from ..._base.errors import CommError
from ..._base.store import poll
from ..._ops.call import Call
from ..._ops.primitives import Primitives, primitive
from ..health import Health
from ..work import Callback, Handle
from .base import Engine, Job
from .handover import as_one_primitive


class StreamEngine(Engine):
    """An async call is handed to the backend whole if it can be, and else goes on a side stream.

    While a graph is being captured, no event may be queried, nor one from outside be waited for.
    """

    def __init__(self, transport: Primitives, health: Health, open_blocks: dict[Any, Any]) -> None:
        super().__init__(transport, health, open_blocks)
        self.device, self.runtime = transport.device, torch.get_device_module(transport.device)
        self.is_capturing: Callable[[], bool] = getattr(
            self.runtime, "is_current_stream_capturing", lambda: False
        )
        self._closed_intact = False
        self._lock = threading.RLock()
        # The calls that no stream has waited for, with the tensors whose memory must not be reused.
        # They are in call order, in which none that was handed over follows one on the side stream.
        self._unjoined: dict[_DeviceWork, Sequence[Tensor]] = {}
        self._may_be_in_capture = False
        self._peer_streams: dict[int | None, Any] = {}

    @functools.cached_property
    def stream(self) -> Any:
        """The side stream. It is made on first use, since that can start the device's runtime."""
        settings = getattr(self.transport, "options", {}).get("pg_options")
        return self._new_stream(getattr(settings, "is_high_priority_stream", False))

    def stream_for(self, peer: int | None) -> Any:
        """Where the futures of the transfers with a peer wait.

        A pending receive holds up all that follows on it. So it is not from the pool of ordinary
        streams, which `Future.then` goes through in turn.
        """
        if peer not in self._peer_streams:
            self._peer_streams[peer] = self._new_stream(is_urgent=True)
        return self._peer_streams[peer]

    @property
    def current_stream(self) -> Any:
        return self.runtime.current_stream(self.device)

    @contextlib.contextmanager
    def continuing_on(self, stream: Any) -> Iterator[None]:
        """Makes `stream` the current one, behind all that the current one holds."""
        stream.wait_stream(self.current_stream)
        with self.runtime.stream(stream):
            yield

    def mark(self) -> Any:
        """An event at the present end of the current stream."""
        event = self.runtime.Event()
        event.record(self.current_stream)
        return event

    def run(self, job: Job, *arguments: Any) -> None:
        with self._lock:
            if self._unjoined or self._may_be_in_capture:
                self._join()
            job(*arguments)

    def start(self, call: Call) -> Handle:
        with self._lock:
            return self._hand_over(call) or super().start(call)

    def submit(self, job: Job, name: str, result: list[Tensor], uses: Sequence[Tensor]) -> Handle:
        with self._lock, self.continuing_on(self.stream):
            is_capturing = self.is_capturing()
            if not is_capturing and isinstance(latest := self._latest(), _HandedOver):
                latest.hold_current_stream()
            job()
            work = _SideStreamWork(name, result, self, holds_host=not uses)
            if is_capturing:
                self._may_be_in_capture = True
                for tensor in uses:
                    tensor.record_stream(self.stream)
            else:
                self._forget_completed()
                self._unjoined[work] = uses
            return work

    def settle(self, transfer: Call) -> None:
        if self.is_capturing():
            self.run(lambda: None)
            return
        for work, uses in list(self._unjoined.items()):
            if may_overlap(uses, transfer.tensors):
                work.wait()

    def drain(self) -> None:
        super().drain()
        self.runtime.synchronize(self.device)

    def close(self) -> None:
        self.run(lambda: None)
        self._closed_intact = not self.health.failure

    def raise_if_failed(self) -> None:
        """An abort ends the kernels, whose events then look like those of jobs that went well."""
        if not self._closed_intact:
            self.health.raise_if_failed()

    def release(self, work: "_DeviceWork") -> None:
        with self._lock:
            self._unjoined.pop(work, None)

    def _new_stream(self, is_urgent: bool) -> Any:
        has_priorities = self.runtime is not torch.cpu
        settings = {"priority": -1} if is_urgent and has_priorities else {}
        return self.runtime.Stream(self.device, **settings)

    def _hand_over(self, call: Call) -> Handle | None:
        # Only the side stream can tell a later call whether it is part of the graph being captured.
        if self.is_capturing() or not (whole := as_one_primitive(call)):
            return None
        self._forget_completed()
        if isinstance(self._latest(), _SideStreamWork):  # the call must come after that one
            return None
        health, start, started = self.health, primitive(self.transport, "do_start"), None
        health.collectives += 1
        health.running = call
        try:
            started = health.guard(call, lambda: start(*whole))
        finally:
            health.running = None
            health.collectives -= started is None
        if started is None:
            return None
        work = _HandedOver(call, self, started)
        self._unjoined[work] = call.tensors
        return work

    def _latest(self) -> "_DeviceWork | None":
        return next(reversed(self._unjoined), None)

    def _forget_completed(self) -> None:
        while self._unjoined and (oldest := next(iter(self._unjoined))).is_completed():
            del self._unjoined[oldest]

    def _join(self) -> None:
        current = self.current_stream
        if self.is_capturing():
            with self.runtime.stream(self.stream):
                if self.is_capturing():
                    current.wait_stream(self.stream)
            return
        for work in self._unjoined:
            work.hold_current_stream()
        self._unjoined.clear()
        self._may_be_in_capture = False


class _DeviceWork(Handle):
    """A wait orders only the stream that is current, so each one counts."""

    def __init__(self, name: str, result: list[Tensor], engine: StreamEngine) -> None:
        super().__init__(name, result)
        self._engine = engine

    def hold_current_stream(self) -> None:
        raise NotImplementedError

    def wait_for(self, seconds: float | None) -> bool:
        if seconds is not None and not poll(self.is_completed, seconds):
            return False
        self.hold_current_stream()
        self._engine.raise_if_failed()
        self._engine.release(self)
        return True

    def when_done(self, callback: Callback) -> None:
        # A future that is completed on a stream makes its consumers' streams wait for that one.
        with self._engine.continuing_on(self._engine.stream):
            try:
                self.hold_current_stream()
                self._engine.raise_if_failed()
            except CommError as error:
                return callback(error)
            callback(None)


class _SideStreamWork(_DeviceWork):
    def __init__(
        self, name: str, result: list[Tensor], engine: StreamEngine, holds_host: bool
    ) -> None:
        """A barrier holds the host, since it has no result for a stream to wait for."""
        super().__init__(name, result, engine)
        self._event, self._holds_host = engine.mark(), holds_host

    def is_completed(self) -> bool:
        return bool(self._event.query())

    def hold_current_stream(self) -> None:
        self._event.wait(self._engine.current_stream)

    def wait_for(self, seconds: float | None) -> bool:
        if self._holds_host and seconds is None:
            self._event.synchronize()
        return super().wait_for(seconds)


class _HandedOver(_DeviceWork):
    """Around the backend's own handle, which is left alone once its communicator has ended."""

    def __init__(self, call: Call, engine: StreamEngine, work: Any) -> None:
        super().__init__(call.name, call.result, engine)
        self._work = work
        # The backend's future holds the flat tensor that it was given, as DDP's buckets are.
        self._shares_future = call.op.name == "all_reduce" and self.result[0].dim() == 1

    def is_completed(self) -> bool:
        return bool(self._engine.health.failure or self._work.is_completed())

    def hold_current_stream(self) -> None:
        health = self._engine.health
        try:
            if not health.failure:
                self._work.wait()
        except RuntimeError as error:
            health.abort_local(f"saw {self.name} fail with {error!r}")

    def get_future(self) -> "torch.futures.Future[list[Tensor]]":
        if self._shares_future and not self._engine.health.failure:
            return self._work.get_future()  # type: ignore[no-any-return]
        return super().get_future()
