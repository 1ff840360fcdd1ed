"""The path of a checked call: switch, coalescing queue, scheduler, transport, and failure."""

import contextlib
import copy
import dataclasses
import functools
import threading
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

import torch

from ._calls import Call
from ._checks import Checks
from ._diagnosis import Inquiry
from ._errors import CommError, MismatchError, PeerError, UnsupportedError
from ._observers import Observer, follow
from ._primitives import NO_SHORTCUTS, Transfer
from ._schedulers import Scheduler, ThreadScheduler, make_scheduler
from ._session import Session
from ._switches import Switches, shortcuts_of
from ._transfers import LocalCopy, PointToPoint, TransferWork, pair_with_self
from ._work import Work, finished

if TYPE_CHECKING:
    from ._coalescing import Queue
    from ._group import Group

T = TypeVar("T")

# How long a closing group waits for sends that nobody waited for.
_SEND_GRACE_SECONDS = 10.0


class Dispatcher:
    """All the changing state of one group on one rank."""

    def __init__(self, group: "Group", session: Session) -> None:
        self.group, self.session = group, session
        self.switches = Switches(self.refresh, session.warned)
        self.inquiry = Inquiry(group.store, group.rank, group.ranks, group.group_name)
        self.failure: CommError | None = None
        self.closed = False
        self._off: frozenset[str] = frozenset()
        #: Those of this group alone. The session's come before them.
        self.own_observers: list[Observer] = []
        self._observers: Sequence[Observer] = ()
        self._explained: CommError | None = None
        self._collectives = 0
        self._schedulers: dict[Group, Scheduler] = {}
        self._transfers: set[TransferWork] = set()
        #: The transfers of async coalescing blocks, with the job that will start them.
        self.postponed: dict[Work, Sequence[PointToPoint]] = {}
        self._prune_at = 64
        self.plugin_shortcuts = self._idle_shortcuts = group.shortcuts()
        self._lock = threading.RLock()

    # Shortcuts bypass this class, so they are open only while it would add nothing.

    def refresh(self) -> None:
        with self._lock:
            self._off = self.switches.off | self.session.switches.off
            closed = {name: getattr(NO_SHORTCUTS, name) for name in shortcuts_of(self._off)}
            shortcuts = dataclasses.replace(self.plugin_shortcuts, **closed)
            if not self.closed:
                self._observers = (*self.session.observers, *self.own_observers)
                for observer in self._observers:
                    shortcuts = observer.shortcuts(self.group, shortcuts)
            self._idle_shortcuts = shortcuts
            self.gate_shortcuts()

    def gate_shortcuts(self) -> None:
        with self._lock:
            shut = self.failure or self.session.queues
            for scheduler in self._schedulers.values():
                shut = shut or (isinstance(scheduler, ThreadScheduler) and scheduler.queued)  # type: ignore[assignment]
            self.group._shortcuts = NO_SHORTCUTS if shut else self._idle_shortcuts
            if self.session.world is self.group:
                self.session.shortcuts = self.group._shortcuts

    # Collectives.

    def submit(self, call: Call, async_op: bool, may_queue: bool = True) -> Work | None:
        if (queue := self._admit(call, async_op)) and may_queue:
            return queue.add(call, async_op)
        if async_op:
            scheduler = self.scheduler(call.engine)
            job = scheduler.submit(lambda: self.execute(call), call.name, call.result, call.tensors)
            return self._explaining(job)
        self.scheduler(call.engine).run(lambda: self.execute(call))
        return None

    def submit_internal(self, call: Call) -> None:
        """An exchange of the framework's own, whose result is needed now."""
        call.internal = True
        self.flush_block()
        self.submit(call, async_op=False)

    def flush_block(self) -> None:
        """Runs what an open block has queued, ahead of a call that cannot be put off."""
        if queue := self.open_queue():
            queue.flush(async_op=False)

    def is_off(self, family: str) -> bool:
        return family in self._off

    def execute(self, call: Call) -> None:
        """Runs a collective whose turn has come."""
        self._collectives += 1
        if watch := call.watch:
            with watch:
                self.guard(call, lambda: watch.begin(call))
                self._run(call)
        else:
            self._run(call)

    def drain(self) -> None:
        """Waits until the async collectives have ended, on an accelerator too."""
        for engine, scheduler in list(self._schedulers.items()):
            scheduler.run(lambda: None)
            if engine.async_mode == "stream":
                torch.get_device_module(engine.device).synchronize(engine.device)

    def _run(self, call: Call) -> None:
        if call.off:
            self._note_skip(call)
            call.engine.do_skip()
        self.guard(call, call.run)

    def scheduler(self, engine: "Group") -> Scheduler:
        if engine not in self._schedulers:
            with self._lock:
                self._schedulers.setdefault(engine, make_scheduler(engine, self.gate_shortcuts))
        return self._schedulers[engine]

    def open_queue(self) -> "Queue | None":
        return self.session.queues.get((threading.get_ident(), self.group))

    def _admit(self, call: Call, async_op: bool) -> "Queue | None":
        """Settles whether the call is off, and returns the coalescing queue that it must join."""
        self.raise_if_failed()
        call.off = call.family in self._off and not call.internal
        if self._observers:
            follow(self.group, call, self._observers, async_op or bool(self.open_queue()))
        if not self.session.queues or call.internal:
            return None
        for (thread, group), queue in list(self.session.queues.items()):
            if thread == threading.get_ident() and group is not self.group:
                queue.refuse_overtaking(call)
        return self.open_queue()

    def _note_skip(self, call: Call) -> None:
        if not self.session.switches.trials:
            self.inquiry.note_skip(call.family)

    # Sends and receives.

    def submit_transfers(self, calls: Sequence[PointToPoint], blocking: bool) -> Sequence[Work]:
        """Starts the transfers, or queues them. A blocking one that is queued has no handle."""
        pair_with_self(Checks(self.group, calls[0].name), calls)
        queues = [self._admit(call, not blocking) for call in calls]
        if queue := queues[0]:
            return [work for call in calls if (work := queue.add(call, not blocking))]
        self.keep_transfer_order(calls)
        for call in calls:
            self.scheduler(call.engine).settle(call.tensors)
        works = self.start_transfers(calls)
        if blocking:
            works[0].wait()
        return works

    def keep_transfer_order(self, calls: Sequence[PointToPoint]) -> None:
        for job, earlier in list(self.postponed.items()):
            if any(call.may_overtake(other) for call in calls for other in earlier):
                job.wait()

    def start_transfers(self, calls: Sequence[PointToPoint]) -> list[Work]:
        watched = {call: watch for call in calls if (watch := call.watch)}
        try:
            for call, watch in watched.items():
                self.guard(call, functools.partial(watch.begin, call))
            works = self._start_transfers(calls)
        except BaseException as error:
            for watch in watched.values():
                watch.end(error)
            raise
        for call, watch in watched.items():
            if call.off:
                watch.end(None)
        return [*map(self._explaining, works)]

    def _start_transfers(self, calls: Sequence[PointToPoint]) -> list[Work]:
        works: dict[PointToPoint, Work] = {}
        for call in calls:
            if call.off:
                self._note_skip(call)
                call.run()
                works[call] = finished(call.name, call.result)
        live = [call for call in calls if not call.off]
        if live:
            transfers = self.guard(live[0], lambda: self._start(live))
            for call in live:
                works[call] = work = TransferWork(call, transfers[call], self._finish_transfer)
                self._transfers.add(work)
        if len(self._transfers) > self._prune_at:
            self._prune_transfers()
        return [works[call] for call in calls]

    def _start(self, calls: Sequence[PointToPoint]) -> dict[PointToPoint, Transfer]:
        transfers: dict[PointToPoint, Transfer] = {}
        for receive, send in pair_with_self(Checks(self.group, calls[0].name), calls):
            receive.message().tensor.data.copy_(send.message().tensor)
            transfers[receive] = transfers[send] = LocalCopy()
        for engine in dict.fromkeys(call.engine for call in calls if call not in transfers):
            batch = [call for call in calls if call.engine is engine and call not in transfers]
            started = engine.do_batch([call.message() for call in batch])
            transfers.update(zip(batch, started, strict=True))
        return transfers

    def _finish_transfer(self, work: TransferWork) -> None:
        def finish() -> None:
            sender = work.transfer.wait()
            work.sender = sender if work.sender is None else work.sender
            work.call.finish()

        # One that ended before the group failed is still good.
        ended = work.transfer.poll() is True and not self.closed
        with work.call.watch or contextlib.nullcontext():
            self.guard(work.call, finish, even_if_failed=ended)
        self._transfers.discard(work)

    def _prune_transfers(self) -> None:
        """Lets go of the transfers that ended without anybody waiting, and so of their tensors."""
        for work in list(self._transfers):
            if work.transfer.poll():
                work.is_completed()
        self._prune_at = max(64, 2 * len(self._transfers))

    # Failure. The first cause stays, and every later call raises it at once.

    def raise_if_failed(self) -> None:
        if self.failure:
            raise self._cause()

    def has_failed_anywhere(self) -> bool:
        return bool(self.failure or self.inquiry.first_cause())

    def guard(self, call: Call, action: Callable[[], T], even_if_failed: bool = False) -> T:
        if not even_if_failed:
            self.raise_if_failed()
        try:
            return action()
        except UnsupportedError:
            raise
        except CommError as error:
            # Only one end may have seen a mismatch. A death is not announced: that takes time.
            if isinstance(error, MismatchError) and not self.failure:
                self.condemn(self.inquiry.with_switches(error))
            self.fail(self.failure or self.inquiry.with_switches(error))
            raise self._cause() from error.__cause__
        except (TimeoutError, ConnectionError) as error:
            self.fail(self.failure or self._investigate(call, error))
            raise self._cause() from error
        except BaseException as error:
            self.abandon(f"left {call.describe()} on {error!r}")
            raise

    def abandon(self, deed: str) -> None:
        """Fails the group on every rank, for something that this rank did."""
        me = self.group.ranks[self.group.rank]
        self.condemn(
            PeerError(f"rank {me} {deed}, which ends group {self.group.group_name!r}", [me])
        )

    def condemn(self, cause: CommError) -> None:
        """Fails the group on every rank, for a cause that the transport knows nothing of."""
        if not self.failure:
            self.fail(self.inquiry.announce(cause))

    def fail(self, cause: CommError) -> None:
        with self._lock:
            if self.failure:
                return
            self.failure = cause
            self.gate_shortcuts()
        self.group.do_abort(cause)

    def _cause(self) -> CommError:
        assert self.failure
        if not self._explained:  # only now: it can take a while, and the peers had to be told first
            cause, more = self.failure, "" if self.closed else self._explain(failed=True)
            self._explained = type(cause)(f"{cause}{more}", cause.ranks) if more else cause
        return copy.copy(self._explained)

    def _explain(self, failed: bool = False) -> str:
        return "".join(observer.explain(self.group, failed) for observer in self._observers)

    def _explaining(self, work: Work) -> Work:
        if self._observers:
            work._explain = self._explain
        return work

    def _investigate(self, call: Call, error: OSError) -> CommError:
        # Breaking this rank's links brings the ranks that wait for it to the roll call.
        self.group.do_abort(PeerError(f"{call.describe()} failed: {error}"))
        peer = call.root if call.family == "p2p" else None
        cause = self.inquiry.roll_call(self._collectives, call.describe(), peer, error)
        return self.inquiry.with_switches(cause)

    # The end.

    def close(self) -> None:
        with self._lock:
            if self.closed:
                return
            self.closed = True
        try:
            for scheduler in list(self._schedulers.values()):
                scheduler.close()
            self._wait_for_sends()
        finally:
            with self._lock:
                name, failed = self.group.group_name, bool(self.failure)
                self.failure = self.failure or CommError(f"group {name!r} has been destroyed")
                self.gate_shortcuts()
            self.group.do_close()
            self._transfers.clear()
            for observer in self._observers:
                observer.close(self.group, failed)

    def _wait_for_sends(self) -> None:
        deadline = time.monotonic() + min(self.group.timeout, _SEND_GRACE_SECONDS)
        for work in list(self._transfers):
            if work.call.is_send and not self.failure:
                with contextlib.suppress(CommError):  # the receiver raises, and names this rank
                    work.wait(max(deadline - time.monotonic(), 1e-3))

    def disown(self, cause: CommError) -> None:
        """In a forked child, which has the parent's state but none of its threads."""
        self._lock = threading.RLock()
        self.failure, self._explained, self.closed = cause, cause, True
        self.group._shortcuts = NO_SHORTCUTS
