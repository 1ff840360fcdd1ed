"""The path of a checked call: switch, coalescing queue, scheduler, transport, and failure."""

import copy
import dataclasses
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

import torch

from ._calls import Call
from ._courier import Courier
from ._diagnosis import Inquiry
from ._errors import CommError, MismatchError, PeerError, UnsupportedError
from ._observers import Observer, follow
from ._primitives import NO_SHORTCUTS
from ._schedulers import Scheduler, ThreadScheduler, make_scheduler
from ._session import Session
from ._switches import Switches, shortcuts_of
from ._work import Work

if TYPE_CHECKING:
    from ._coalescing import Queue
    from ._group import Group

T = TypeVar("T")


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
        self.courier = Courier(self)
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
            shut = bool(self.failure or self.session.queues)
            for scheduler in self._schedulers.values():
                shut |= isinstance(scheduler, ThreadScheduler) and bool(scheduler.queued)
            self.group._shortcuts = NO_SHORTCUTS if shut else self._idle_shortcuts
            if self.session.world is self.group:
                self.session.shortcuts = self.group._shortcuts

    # Collectives.

    def submit(self, call: Call, async_op: bool, may_queue: bool = True) -> Work | None:
        if (queue := self.admit(call, async_op)) and may_queue:
            return queue.add(call, async_op)
        if async_op:
            scheduler = self.scheduler(call.engine)
            job = scheduler.submit(lambda: self.execute(call), call.name, call.result, call.tensors)
            return self.explaining(job)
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
            self.note_skip(call)
            call.engine.do_skip()
        self.guard(call, call.run)

    def scheduler(self, engine: "Group") -> Scheduler:
        if engine not in self._schedulers:
            with self._lock:
                self._schedulers.setdefault(engine, make_scheduler(engine, self.gate_shortcuts))
        return self._schedulers[engine]

    def open_queue(self) -> "Queue | None":
        return self.session.queues.get((threading.get_ident(), self.group))

    def admit(self, call: Call, async_op: bool) -> "Queue | None":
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

    def note_skip(self, call: Call) -> None:
        if not self.session.switches.trials:
            self.inquiry.note_skip(call.family)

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

    def explaining(self, work: Work) -> Work:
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
            self.courier.wait_for_sends()
        finally:
            with self._lock:
                name, failed = self.group.group_name, bool(self.failure)
                self.failure = self.failure or CommError(f"group {name!r} has been destroyed")
                self.gate_shortcuts()
            self.group.do_close()
            self.courier.pending.clear()
            for observer in self._observers:
                observer.close(self.group, failed)

    def disown(self, cause: CommError) -> None:
        """In a forked child, which has the parent's state but none of its threads."""
        self._lock = threading.RLock()
        self.failure, self._explained, self.closed = cause, cause, True
        self.group._shortcuts = NO_SHORTCUTS
