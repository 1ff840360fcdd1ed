"""The general path: check the arguments, tell the observers, and hand the call to its engine."""

import abc
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from .._base.torch_internals import count_dispatch_modes, is_jit_tracing
from .._ops.call import Call, Op
from .._ops.checks import ChecksByName
from .._ops.primitives import Primitives
from .._ops.table import OPS
from .._ops.transfers import P2POp, PointToPoint, pair_with_self, read_batch
from .capture import capture, is_capturing
from .coalescing import Queue
from .engines.base import Engine
from .gate import Gate
from .health import Health
from .observers import Observer, follow
from .session import Session
from .shortcuts import Entry
from .transfers import Transfers
from .work import Handle

# By op and `async_op`, where a call has another name than its op.
_TRANSFER_NAMES = {
    ("send", True): "isend",
    ("recv", True): "irecv",
    ("recv_at_most", True): "irecv",
    ("recv_at_most", False): "recv",
}


class Dispatcher(abc.ABC):
    """The general path of one group. Its subclass `GroupRuntime` sets the attributes below."""

    group: Primitives
    session: Session
    health: Health
    checks: ChecksByName
    engines: Mapping[Primitives, Engine]
    transfers: Transfers
    gate: Gate
    #: The families that are off, by the group's switches or the session's.
    off: frozenset[str] = frozenset()
    observers: Sequence[Observer] = ()

    @abc.abstractmethod
    def refresh(self) -> None:
        """Takes account of a change to the switches or the observers."""

    def general_entries(self) -> dict[str, Entry]:
        self._replay = self._call_by_name  # a traced call knows its group by this one object
        return {name: self._general_entry(op) for name, op in OPS.items()} | {
            "start_transfers": self._start_batch,
            "batch_isend_irecv": self._start_p2p_ops,
        }

    def _general_entry(self, op: Op) -> Entry:
        name, check, checks = op.name, op.check, self.checks[op.name]

        def collective(*arguments: Any) -> Any:
            if (count_dispatch_modes() or is_jit_tracing()) and is_capturing():
                return capture(self._replay, self.group.ranks, name, arguments)
            return self.submit(check(op, checks, *arguments[:-1]), arguments[-1])

        def transfer(*arguments: Any) -> Any:
            if is_capturing():
                return capture(self._replay, self.group.ranks, name, arguments)
            return self.transfer(self.check(name, *arguments), arguments[-1])

        return transfer if op.family == "p2p" else collective

    def _call_by_name(self, name: str, *arguments: Any) -> Any:
        return getattr(self.gate, name)(*arguments)

    def _start_p2p_ops(self, p2p_op_list: Sequence[P2POp], group: object) -> Any:
        return self.gate.start_transfers(read_batch(self.checks["batch_isend_irecv"], p2p_op_list))

    def _start_batch(self, entries: list[tuple[Any, ...]]) -> list[Handle]:
        """Starts transfers together, each given as its op and its arguments."""
        if is_capturing():
            return [self._call_by_name(*entry, True) for entry in entries]
        calls: list[Any] = [self.check(*entry, True, name="batch_isend_irecv") for entry in entries]
        return self._start_transfers(calls, True) if calls else []

    def check(self, op: str, *arguments: Any, name: str | None = None) -> Call:
        """The call that a gate's arguments make. `name` is for messages, if it is not the op's."""
        if name is None:
            name = _TRANSFER_NAMES.get((op, arguments[-1]), op) if OPS[op].family == "p2p" else op
        return OPS[op].check(OPS[op], self.checks[name], *arguments[:-1])

    def submit(self, call: Call, async_op: bool, may_queue: bool = True) -> Handle | None:
        unusual = self.off or self.observers or self.session.blocks or self.health.failure
        if unusual and (queue := self.admit(call, async_op)) and may_queue:
            call.holds_host = True  # waiting on a block's handle blocks only the stream
            return queue.add(call, async_op)
        engine = self.engines[call.transport]
        if async_op:
            return self._naming_late_ranks(engine.start(call))
        call.holds_host = True
        engine.run(engine.execute, call)
        return None

    def transfer(self, call: Any, async_op: bool) -> Handle | int | None:
        """Returns the handle of an async call, and the sender of a blocking receive."""
        works = self._start_transfers([call], async_op)
        if async_op:
            return works[0]
        if works:
            works[0].wait()
        if call.is_send:
            return None
        sender = works[0].source_rank() if call.root is None else call.global_root
        return self.group.ranks[self.group.rank] if sender is None else sender  # None: it is off

    def _start_transfers(self, calls: Sequence[PointToPoint], async_op: bool) -> list[Handle]:
        """Starts them together, or queues them. A blocking one that is queued has no handle."""
        pair_with_self(self.checks[calls[0].name], calls)
        queues = [self.admit(call, async_op) for call in calls]
        if queue := queues[0]:
            return [work for call in calls if (work := queue.add(call, async_op))]
        for call in calls if async_op else ():
            call.pin()
        return [self._naming_late_ranks(work) for work in self.transfers.start_in_order(calls)]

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
        if self.health.failure:
            self.health.raise_if_failed()
        call.off = call.family in self.off and not call.internal
        detector = self.health.detector
        if call.off and call.family not in detector.skipped and not self.session.switches.trials:
            detector.note_skip(call.family)
            self.refresh()
        if self.observers:
            deferred = async_op or bool(self.session.blocks and self.open_queue())
            follow(self.group, call, self.observers, deferred)
        if not self.session.blocks or call.internal:
            return None
        for (thread, group), queue in list(self.session.blocks.items()):
            if thread == threading.get_ident() and group is not self.group:
                queue.refuse_overtaking(call)
        return self.open_queue()

    def _naming_late_ranks(self, work: Handle) -> Handle:
        work.describe_timeout = self.health.describe_timeout
        return work
