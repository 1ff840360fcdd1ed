"""Starts a group's sends and receives, and holds each one, and so its tensor, until it ends.

They stand outside the order of collectives, so that none blocks another.
"""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .._base.dense import is_dense
from .._base.errors import CommError
from .._base.store import poll
from .._ops.checks import ChecksByName
from .._ops.primitives import Primitives, primitive
from .._ops.transfers import PointToPoint, pair_with_self
from .._ops.transport import Transfer
from .engines.base import Engine
from .engines.stream import StreamEngine
from .health import Health
from .work import Callback, Handle, HostWork, finished, try_lock

_POLL_SECONDS = 0.002


class _LocalCopy(Transfer):
    """A transfer from a rank to itself, which is done as it starts."""

    def wait(self) -> None:
        return None

    def poll(self) -> bool:
        return True


class _TransferWork(HostWork):
    """Ended by the first thread that waits for it, or by one of its own where none can."""

    def __init__(
        self, call: PointToPoint, transfer: Transfer, finish: Callable[["_TransferWork"], None]
    ) -> None:
        super().__init__(call.name, call.result)
        self.call, self.transfer, self.sender = call, transfer, call.root
        self.peer = call.global_root
        self._finish = finish
        self._claim = threading.Lock()

    @property
    def is_awaited(self) -> bool:
        return self._claim.locked() and not self.ended

    def is_completed(self) -> bool:
        if not self.ended and not self._claim.locked():
            ready = self.transfer.poll()
            if ready:
                self._end_here()
            elif ready is None and (thread := self._end_in_background()):
                thread.join(0.005)  # long enough to learn that the data has arrived already
        return self.ended

    def source_rank(self) -> int | None:
        if self.call.is_send or self.sender is None:
            return None
        return self.call.transport.ranks[self.sender]

    def wait_for(self, seconds: float | None) -> bool:
        if seconds is None:
            self._end_here()
        elif not self._claim.locked() and self.transfer.poll() is not None:
            # The transport's own wait would fail the group once the group's timeout has passed.
            return poll(self.is_completed, seconds) and super().wait_for(None)
        else:
            self._end_in_background()
        return super().wait_for(seconds)

    def when_done(self, callback: Callback) -> None:
        super().when_done(callback)
        if self.call.transport.async_mode == "thread":
            self._end_in_background()
        else:
            self._end_here()

    def _end_here(self) -> None:
        taken: list[bool] = []
        try:
            try_lock(self._claim, taken)
            if taken[0]:
                self.run(lambda: self._finish(self))
        finally:
            if taken == [True] and not self.ended:  # Ctrl-C came before it began
                self._claim.release()

    def _end_in_background(self) -> threading.Thread | None:
        claimed = self._claim.acquire(blocking=False)
        return self.run_in_background(lambda: self._finish(self)) if claimed else None


class _StreamTransferWork(_TransferWork):
    """On an accelerator, the transport's `wait` orders only the stream that is current.

    So the first wait leaves an event behind it, for `is_completed` and for other streams' waits.
    """

    engine: StreamEngine
    _passed: Any = None

    def run(self, job: Callable[[], object]) -> None:
        def finish_and_mark() -> None:
            call, engine = self.call, self.engine
            is_queued = isinstance(self.transfer, _LocalCopy) or not is_dense(call.tensors[0])
            has_arrived = not (is_queued or engine.health.failure) and self.transfer.poll()
            job()
            if not has_arrived:
                self._passed = engine.mark()
                if not call.flat.is_cpu:  # or the stream that allocated it could reuse it too soon
                    call.flat.record_stream(engine.current_stream)

        super().run(finish_and_mark)

    def is_completed(self) -> bool:
        if not super().is_completed():
            return False
        return not self._passed or (not self.engine.is_capturing() and self._passed.query())

    def wait_for(self, seconds: float | None) -> bool:
        if seconds is not None and not poll(self.is_completed, seconds):
            return False
        super().wait_for(None)
        if self._passed:
            self.engine.raise_if_failed()
            self._passed.wait(self.engine.current_stream)
        return True

    def when_done(self, callback: Callback) -> None:
        # The current stream must go on, since the peer may be waiting for what comes next on it.
        with self.engine.continuing_on(self.engine.stream_for(self.peer)):
            try:
                self.wait_for(None)
            except Exception as error:
                return callback(error)
            callback(None)


class Transfers:
    def __init__(
        self, engines: Mapping[Primitives, Engine], checks: ChecksByName, health: Health
    ) -> None:
        self._engines, self._checks, self._health = engines, checks, health
        #: The transfers of async coalescing blocks, with the job that will start them.
        self.postponed: dict[Handle, Sequence[PointToPoint]] = {}
        self._pending: set[_TransferWork] = set()
        self._prune_at = 64
        #: Receives into a stand-in, which some thread must copy to the caller's tensor.
        self._staged: list[_TransferWork] = []
        self._copier: threading.Thread | None = None
        self._staged_lock = threading.Lock()

    def start_in_order(self, calls: Sequence[PointToPoint]) -> list[Handle]:
        """`start`, behind the earlier calls that these must not overtake."""
        for job, earlier in list(self.postponed.items()):
            if any(call.may_overtake(other) for call in calls for other in earlier):
                job.wait()
        for call in calls:
            self._engines[call.transport].settle(call)
        return self.start(calls)

    def start(self, calls: Sequence[PointToPoint]) -> list[Handle]:
        watched = {call: watch for call in calls if (watch := call.watch)}
        try:
            for call, watch in watched.items():
                self._health.guard(call, functools.partial(watch.begin, call))
            works = self._start_or_skip(calls)
        except BaseException as error:
            for watch in watched.values():
                watch.end(error)
            raise
        for call, watch in watched.items():
            if call.off:
                watch.end(None)
        return works

    def awaited(self) -> list[PointToPoint]:
        """The transfers that some thread is waiting for."""
        return [work.call for work in list(self._pending) if work.is_awaited]

    def wait_for_sends(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        with contextlib.suppress(CommError):  # the receiver raises, and names this rank
            for engine in () if self._health.failure else self._engines.values():
                engine.wait_for_sends(seconds)
            for work in list(self._pending):
                if work.call.is_send and not self._health.failure:
                    work.wait(max(deadline - time.monotonic(), 1e-3))

    def forget(self) -> None:
        """Once the transport has been closed."""
        self._pending.clear()
        if (copier := self._copier) and copier is not threading.current_thread():
            copier.join()

    def _start_or_skip(self, calls: Sequence[PointToPoint]) -> list[Handle]:
        works: dict[PointToPoint, Handle] = {}
        for call in calls:
            if call.off:
                call.run()
                works[call] = finished(call.name, call.result)
        if live := [call for call in calls if not call.off]:
            transfers = self._health.guard(live[0], lambda: self._post(live))
            for call in live:
                works[call] = work = self._track(call, transfers[call])
                if call.outputs and _is_staged(call):
                    self._copy_when_done(work)
        if len(self._pending) > self._prune_at:
            self._prune()
        return [works[call] for call in calls]

    def _track(self, call: PointToPoint, transfer: Transfer) -> _TransferWork:
        engine = self._engines[call.transport]
        if not isinstance(engine, StreamEngine):
            self._pending.add(work := _TransferWork(call, transfer, self._finish))
            return work
        self._pending.add(on_stream := _StreamTransferWork(call, transfer, self._finish))
        on_stream.engine = engine
        if isinstance(transfer, _LocalCopy):  # the copy is on the stream that is current now
            on_stream.wait()
        return on_stream

    def _post(self, calls: Sequence[PointToPoint]) -> dict[PointToPoint, Transfer]:
        transfers: dict[PointToPoint, Transfer] = {}
        for receive, send in pair_with_self(self._checks[calls[0].name], calls):
            receive.message().tensor.data.copy_(send.message().tensor)
            transfers[receive] = transfers[send] = _LocalCopy()
        for transport in dict.fromkeys(call.transport for call in calls if call not in transfers):
            batch = [
                call for call in calls if call.transport is transport and call not in transfers
            ]
            started = primitive(transport, "do_batch")([call.message() for call in batch])
            transfers.update(zip(batch, started, strict=True))
        return transfers

    def _finish(self, work: _TransferWork) -> None:
        def finish() -> None:
            sender = work.transfer.wait()
            work.call.sender = work.sender = sender if work.sender is None else work.sender
            work.call.finish()

        # One that ended before the group failed is still good.
        ended = not self._health.closed and work.transfer.poll() is True
        with work.call.watch or contextlib.nullcontext():
            self._health.guard(work.call, finish, even_if_failed=ended)
        self._pending.discard(work)

    def _copy_when_done(self, work: _TransferWork) -> None:
        with self._staged_lock:
            self._staged.append(work)
            if self._copier is None:
                copier = threading.Thread(target=self._copy, name="commbackend-p2p", daemon=True)
                copier.start()
                self._copier = copier

    def _copy(self) -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            for work in self._staged[:]:
                if not self._health.closed:
                    work.is_completed()
            with self._staged_lock:
                self._staged = [w for w in self._staged if not (w.ended or self._health.closed)]
                if not self._staged:
                    self._copier = None
                    return

    def _prune(self) -> None:
        """Lets go of the transfers that ended without anybody waiting, and so of their tensors."""
        for work in list(self._pending):
            if work.transfer.poll():
                work.is_completed()
        self._prune_at = max(64, 2 * len(self._pending))


def _is_staged(receive: PointToPoint) -> bool:
    return not is_dense(receive.tensors[0]) and receive.transport.async_mode == "thread"
