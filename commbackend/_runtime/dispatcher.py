"""The general path: check, switch, observers, coalescing queue, and then the executor."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .._base.errors import CommError, UnsupportedError
from .._base.torch_internals import count_dispatch_modes, is_jit_tracing
from .._ops.call import Call, Op
from .._ops.primitives import Primitives
from .._ops.table import FAMILIES, OPS
from .._ops.transfers import PointToPoint, pair_with_self
from .capture import capture, is_capturing
from .coalescing import Block, Queue
from .executor import Executor
from .gate import Gates, counted
from .health import Health
from .native import Entry, native_path_of
from .observers import Observer, Repeat, follow
from .p2p import P2PEngine
from .plans import planned
from .session import Session
from .switches import Switches
from .work import Handle

# By op and `async_op`, where a call has another name than its op.
_TRANSFER_NAMES = {
    ("send", True): "isend",
    ("recv", True): "irecv",
    ("recv_at_most", True): "irecv",
    ("recv_at_most", False): "recv",
}


class Dispatcher:
    """The changing state of one connected group on one rank."""

    #: Told when the switches or the observers have changed.
    on_refresh: Callable[[], None] | None = None

    def open(
        self,
        group: Primitives,
        session: Session,
        backend_name: str,
        engines: Mapping[str, Primitives],
        may_be_native: bool,
    ) -> None:
        self.group, self.session = group, session
        self.switches = Switches(self.refresh, session.warned)
        #: The families that are off, by the group's switches or the session's.
        self.off: frozenset[str] = frozenset()
        #: Those of this group alone. The session's come before them.
        self.own_observers: list[Observer] = []
        self.observers: Sequence[Observer] = ()
        self._lock = threading.RLock()

        native = native_path_of(engines["cpu"]) if may_be_native and "cpu" in engines else None
        self.health = Health(group, self._choose_gate, lambda: self._explain(failed=True))
        self.executor = Executor(
            group, backend_name, engines, native, self.health, self._choose_gate
        )
        self.checks, self.p2p = self.executor.checks, P2PEngine(self.executor)
        #: By whether they are async.
        self.blocks = [
            Block(self.executor, self.p2p, session.blocks, lambda: self.is_native, async_ops)
            for async_ops in (False, True)
        ]
        if native:
            native.attach(session.blocks, self.executor.native_work)
        self._shortcuts = group.shortcuts() if native else counted(group.shortcuts(), self.health)
        general = {name: self._general_entry(op) for name, op in OPS.items()}
        self._gates = Gates(general, native)
        #: The gate's `all_gather_bytes`, for an observer.
        self.gather_bytes = self._gates.gather_bytes
        self._plans = {
            name: planned(op, self.executor, general[name], session.blocks)
            for name, op in OPS.items()
            if op.primitive
        }
        self._replay = self._call_by_name  # a traced call knows its group by this one object
        self.refresh()

    # The gate.

    def refresh(self) -> None:
        with self._lock:
            session, shortcuts = self.session, self._shortcuts
            self.off = self.switches.off | session.switches.off
            if not self.health.closed:
                self.observers = (*session.observers, *self.own_observers)
                for observer in self.observers:
                    shortcuts = observer.shortcuts(self.group, shortcuts)
            if self.executor.native and not self.observers:
                # The general path skips a family's first call, and tells the peers that it did.
                skips = FAMILIES if session.switches.trials else self.health.detector.skipped
                self._idle_gate = self._gates.to_native(self.off, skips)
            else:
                plans = self._observed_plans() if self.observers else self._plans
                self._idle_gate = self._gates.to_shortcuts(
                    shortcuts, plans, self.off, session.blocks
                )
            self._choose_gate()
            if self.on_refresh:
                self.on_refresh()

    def _observed_plans(self) -> dict[str, Entry]:
        """Only beside a native path is the general one slow enough to matter."""
        native, observers = self.executor.native, self.observers
        if not native or not all(observer.repeats for observer in observers):
            return {}

        def observed(call: Call) -> Repeat:
            name, scheduler = call.op.name, self.executor.schedulers[call.engine]

            def unobserved(*arguments: Any) -> None:
                scheduler.run(self.executor.execute, self.check(name, *arguments))

            run: Repeat = native.entry(name, unobserved, False) or unobserved
            for observer in reversed(observers):
                run = observer.repeat(self.group, call, run)
            return run

        general, blocks = self._gates.general, self.session.blocks
        return {
            name: planned(OPS[name], self.executor, getattr(general, name), blocks, observed)
            for name in self._plans
        }

    def _choose_gate(self) -> None:
        with self._lock:
            idle = not (self.health.failure or self.executor.is_busy())
            self.gate = self._idle_gate if idle else self._gates.general
            self.is_native = idle and not self.observers and self.executor.native is not None
            if self.session.world is self.group:
                self.session.gate = None if self.gate is self._gates.general else self.gate

    def _general_entry(self, op: Op) -> Entry:
        name, check, checks = op.name, op.check, self.checks[op.name]

        def collective(*arguments: Any) -> Handle | None:
            if (count_dispatch_modes() or is_jit_tracing()) and is_capturing():
                work = capture(self._replay, name, arguments)
                return work if arguments[-1] else None
            return self.submit(check(op, checks, *arguments[:-1]), arguments[-1])

        def transfer(*arguments: Any) -> Handle | int | None:
            if is_capturing():
                return self._capture_transfer(name, arguments)
            return self.transfer(self.check(name, *arguments), arguments[-1])

        return transfer if op.family == "p2p" else collective

    def _call_by_name(self, name: str, *arguments: Any) -> Any:
        return getattr(self.gate, name)(*arguments)

    def _capture_transfer(self, name: str, arguments: Sequence[Any]) -> Handle | int | None:
        _, _, peer, group_peer, async_op = arguments
        if not async_op and peer is None and group_peer is None:
            raise UnsupportedError(f"a traced {name} cannot learn its peer; name one")
        work = capture(self._replay, name, arguments)
        if async_op or name == "send":
            return work if async_op else None
        return peer if group_peer is None else self.group.ranks[group_peer]  # type: ignore[no-any-return]

    # Checked calls.

    def check(self, op: str, *arguments: Any, name: str | None = None) -> Call:
        """The call that a gate's arguments make. `name` is for messages, if it is not the op's."""
        if name is None:
            name = _TRANSFER_NAMES.get((op, arguments[-1]), op) if OPS[op].family == "p2p" else op
        return OPS[op].check(OPS[op], self.checks[name], *arguments[:-1])

    def submit(self, call: Call, async_op: bool, may_queue: bool = True) -> Handle | None:
        unusual = self.off or self.observers or self.session.blocks or self.health.failure
        if unusual and (queue := self.admit(call, async_op)) and may_queue:
            call.holds_host = True  # its handle is the block's, which holds back only a stream
            return queue.add(call, async_op)
        if async_op:
            return self._explaining(self.executor.start(call))
        call.holds_host = True
        self.executor.schedulers[call.engine].run(self.executor.execute, call)
        return None

    def transfer(self, call: Any, async_op: bool) -> Handle | int | None:
        """Returns the handle of an async call, and the sender of a blocking receive."""
        works = self.start_transfers([call], async_op)
        if async_op:
            return works[0]
        if works:
            works[0].wait()
        if call.is_send:
            return None
        sender = works[0].source_rank() if call.root is None else call.global_root
        return self.group.ranks[self.group.rank] if sender is None else sender  # None: it is off

    def start_transfers(self, calls: Sequence[PointToPoint], async_op: bool) -> list[Handle]:
        """Starts them together, or queues them. A blocking one that is queued has no handle."""
        pair_with_self(self.checks[calls[0].name], calls)
        queues = [self.admit(call, async_op) for call in calls]
        if queue := queues[0]:
            return [work for call in calls if (work := queue.add(call, async_op))]
        for call in calls if async_op else ():
            call.pin()
        return [self._explaining(work) for work in self.p2p.start_in_order(calls)]

    def start_batch(self, entries: list[tuple[Any, ...]]) -> list[Handle]:
        """Starts transfers together, each given as its op and its arguments."""
        if works := self.gate.start_transfers(entries):
            return works
        if is_capturing():
            return [self._call_by_name(*entry, True) for entry in entries]
        calls: list[Any] = [self.check(*entry, True, name="batch_isend_irecv") for entry in entries]
        alone = all(call.root != self.group.rank and call.tensors[0].is_cpu for call in calls)
        if alone and self.is_native and not self.session.blocks:
            return [self._call_by_name(*entry, True) for entry in entries]
        return self.start_transfers(calls, True) if calls else []

    def run_internal(self, call: Call) -> Any:
        """A blocking exchange of the framework's own: it is never off, and is needed now."""
        call.internal = True
        self.flush_block()
        return (self.transfer if call.family == "p2p" else self.submit)(call, False)

    def open_queue(self) -> Queue | None:
        return self.session.blocks.get((threading.get_ident(), self.group))

    def flush_block(self) -> None:
        """Runs what an open block has queued, ahead of a call that cannot be put off."""
        if queue := self.open_queue():
            queue.flush(async_op=False)

    def admit(self, call: Call, async_op: bool) -> Queue | None:
        """Settles whether the call is off, and returns the coalescing queue that it must join."""
        self.health.raise_if_failed()
        call.off = call.family in self.off and not call.internal
        detector = self.health.detector
        if call.off and call.family not in detector.skipped and not self.session.switches.trials:
            detector.note_skip(call.family)
            self.refresh()
        if self.observers:
            follow(self.group, call, self.observers, async_op or bool(self.open_queue()))
        if not self.session.blocks or call.internal:
            return None
        for (thread, group), queue in list(self.session.blocks.items()):
            if thread == threading.get_ident() and group is not self.group:
                queue.refuse_overtaking(call)
        return self.open_queue()

    def _explain(self, failed: bool = False) -> str:
        return "".join(observer.explain(self.group, failed) for observer in self.observers)

    def _explaining(self, work: Handle) -> Handle:
        if self.observers:
            work.explain = self._explain
        return work

    # The end.

    def close(self) -> None:
        health = self.health
        with self._lock:
            if health.closed:
                return
            health.closed = True
        try:
            self.executor.close()
            self.p2p.wait_for_sends()
        finally:
            destroyed = CommError(f"group {self.group.group_name!r} has been destroyed")
            failed = not health.refuse_calls(destroyed)
            self.group.do_close()
            self.p2p.forget()
            for observer in self.observers:
                observer.close(self.group, failed)

    def reset_after_fork(self, cause: CommError) -> None:
        """In a forked child, which has the parent's state but none of its threads."""
        self._lock = threading.RLock()
        self.health.reset_after_fork(cause)
        self._choose_gate()
