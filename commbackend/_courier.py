"""Starts a group's sends and receives, and holds each one, and so its tensor, until it ends."""

import contextlib
import functools
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ._checks import Checks
from ._errors import CommError
from ._primitives import Transfer
from ._transfers import LocalCopy, PointToPoint, TransferWork, pair_with_self
from ._work import Work, finished

if TYPE_CHECKING:
    from ._dispatch import Dispatcher

# How long a closing group waits for sends that nobody waited for.
_SEND_GRACE_SECONDS = 10.0


class Courier:
    def __init__(self, dispatcher: "Dispatcher") -> None:
        self._dispatcher = dispatcher
        self.pending: set[TransferWork] = set()
        #: The transfers of async coalescing blocks, with the job that will start them.
        self.postponed: dict[Work, Sequence[PointToPoint]] = {}
        self._prune_at = 64

    def submit(self, calls: Sequence[PointToPoint], blocking: bool) -> Sequence[Work]:
        """Starts the transfers, or queues them. A blocking one that is queued has no handle."""
        pair_with_self(Checks(self._dispatcher.group, calls[0].name), calls)
        queues = [self._dispatcher.admit(call, not blocking) for call in calls]
        if queue := queues[0]:
            return [work for call in calls if (work := queue.add(call, not blocking))]
        self.keep_order(calls)
        for call in calls:
            self._dispatcher.scheduler(call.engine).settle(call.tensors)
        works = self.start(calls)
        if blocking:
            works[0].wait()
        return works

    def keep_order(self, calls: Sequence[PointToPoint]) -> None:
        for job, earlier in list(self.postponed.items()):
            if any(call.may_overtake(other) for call in calls for other in earlier):
                job.wait()

    def start(self, calls: Sequence[PointToPoint]) -> list[Work]:
        watched = {call: watch for call in calls if (watch := call.watch)}
        try:
            for call, watch in watched.items():
                self._dispatcher.guard(call, functools.partial(watch.begin, call))
            works = self._start_or_skip(calls)
        except BaseException as error:
            for watch in watched.values():
                watch.end(error)
            raise
        for call, watch in watched.items():
            if call.off:
                watch.end(None)
        return [*map(self._dispatcher.explaining, works)]

    def _start_or_skip(self, calls: Sequence[PointToPoint]) -> list[Work]:
        works: dict[PointToPoint, Work] = {}
        for call in calls:
            if call.off:
                self._dispatcher.note_skip(call)
                call.run()
                works[call] = finished(call.name, call.result)
        live = [call for call in calls if not call.off]
        if live:
            transfers = self._dispatcher.guard(live[0], lambda: self._post(live))
            for call in live:
                works[call] = work = TransferWork(call, transfers[call], self._finish)
                self.pending.add(work)
        if len(self.pending) > self._prune_at:
            self._prune()
        return [works[call] for call in calls]

    def _post(self, calls: Sequence[PointToPoint]) -> dict[PointToPoint, Transfer]:
        transfers: dict[PointToPoint, Transfer] = {}
        for receive, send in pair_with_self(Checks(self._dispatcher.group, calls[0].name), calls):
            receive.message().tensor.data.copy_(send.message().tensor)
            transfers[receive] = transfers[send] = LocalCopy()
        for engine in dict.fromkeys(call.engine for call in calls if call not in transfers):
            batch = [call for call in calls if call.engine is engine and call not in transfers]
            started = engine.do_batch([call.message() for call in batch])
            transfers.update(zip(batch, started, strict=True))
        return transfers

    def _finish(self, work: TransferWork) -> None:
        def finish() -> None:
            sender = work.transfer.wait()
            work.sender = sender if work.sender is None else work.sender
            work.call.finish()

        # One that ended before the group failed is still good.
        ended = work.transfer.poll() is True and not self._dispatcher.closed
        with work.call.watch or contextlib.nullcontext():
            self._dispatcher.guard(work.call, finish, even_if_failed=ended)
        self.pending.discard(work)

    def _prune(self) -> None:
        """Lets go of the transfers that ended without anybody waiting, and so of their tensors."""
        for work in list(self.pending):
            if work.transfer.poll():
                work.is_completed()
        self._prune_at = max(64, 2 * len(self.pending))

    def wait_for_sends(self) -> None:
        deadline = time.monotonic() + min(self._dispatcher.group.timeout, _SEND_GRACE_SECONDS)
        for work in list(self.pending):
            if work.call.is_send and not self._dispatcher.failure:
                with contextlib.suppress(CommError):  # the receiver raises, and names this rank
                    work.wait(max(deadline - time.monotonic(), 1e-3))
