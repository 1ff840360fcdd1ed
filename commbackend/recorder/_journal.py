"""Writes one rank's calls to its log, and keeps what the log alone could not answer quickly."""

import collections
import threading
from collections.abc import Sequence
from time import perf_counter_ns
from typing import Any

from .._base.arithmetic import dtype_name
from .._ops.call import Call
from ._contents import Contents, is_on_host
from ._entries import Entry, Form, Group, Names, Trait
from ._folder import RankWriter
from ._log import DEFAULT_CAPACITY, Log
from ._statistics import new_tallies, size_class

_NOT_ENDED = (0, 0, 0, 0, 0)


def payload_bytes(call: Call) -> int:
    """The larger side, as nccl-tests counts: a gather's output, a scatter's input."""
    inputs = sum([tensor.nbytes for tensor in call.inputs])
    if call.outputs is call.inputs:
        return inputs
    return max(inputs, sum([tensor.nbytes for tensor in call.outputs]))


def form_of(call: Call) -> Form:
    tensors, op = call.inputs or call.outputs, call.op
    meets = op.meets and (not tensors or any(tensor.numel() for tensor in tensors))
    traits = {
        Trait.MEETS: meets and not call.off and call.transport.async_mode == "thread",
        Trait.UNEVEN: call.internal or op.uneven or op.family == "scatter",
        Trait.OFF: call.off,
        Trait.PICKLES: call.note.has_pickles,
        Trait.TRANSFER: op.family == "p2p",
    }
    return Form(
        call.name,
        op.name,
        call.reduce_op.name if call.reduce_op else None,
        call.global_root,
        dtype_name(tensors[0].dtype) if tensors else None,
        tensors[0].device.type if tensors else None,
        sum(trait for trait, holds in traits.items() if holds),
        call.note.line,
    )


class Journal:
    def __init__(self) -> None:
        self.names = Names()
        #: The running totals of all calls, those that the log has since dropped too.
        self.tallies = new_tallies()
        self.capacity = DEFAULT_CAPACITY
        self.log = Log(self.capacity)
        self.writer: RankWriter | None = None
        self.contents: Contents | None = None
        #: The timeline is the end of these rows, which come from earlier logs, and of the log's.
        self._earlier: list[Sequence[int]] = []
        self._reset_at = 0
        self._forms: dict[Form, int] = {}
        self._lock = threading.RLock()

    def write_to(self, writer: RankWriter | None) -> None:
        """Goes on in a new log: the writer's, or else one in memory."""
        with self._lock:
            self._earlier, self._reset_at = self._timeline_rows(), 0
            if self.writer:
                self.writer.close()
            if writer:
                for group in self.names.groups:
                    writer.note("group", group)
                for form in self.names.forms:
                    writer.note("form", form)
            self.contents = Contents(writer) if writer and writer.header.has_digests else None
            self.writer, self.log = writer, writer.log if writer else Log(self.capacity)

    def reset(self) -> None:
        """A recording keeps its calls."""
        self._earlier, self._reset_at = [], self.log.latest
        self.tallies.clear()

    def timeline(self, clock_shift: int) -> list[Entry]:
        return [self.names.entry(row, clock_shift) for row in self._timeline_rows()]

    def add_group(self, group: Group) -> int:
        with self._lock:
            self.names.groups.append(group)
            if self.writer:
                self.writer.note("group", group)
            return len(self.names.groups) - 1

    def form_number(self, form: Form) -> int:
        with self._lock:
            if form not in self._forms:
                self._forms[form] = len(self.names.forms)
                self.names.forms.append(form)
                if self.writer:
                    self.writer.note("form", form)
            return self._forms[form]

    def _timeline_rows(self) -> list[Sequence[int]]:
        return (self._earlier + self.log.last(self.capacity, self._reset_at))[-self.capacity :]


class GroupJournal:
    """One group's share. It keeps its last calls at hand, since other groups' can bury them."""

    def __init__(self, journal: Journal, group: Group) -> None:
        self.journal, self.index, self.number = journal, journal.add_group(group), 0
        #: Form numbers, by keys that are quicker to make than forms.
        self.forms: dict[tuple[Any, ...], int] = {}
        self.collectives: collections.deque[LoggedCall] = collections.deque(maxlen=12)
        self.transfers: collections.deque[LoggedCall] = collections.deque(maxlen=2)
        self.running: dict[LoggedCall, None] = {}

    def in_flight(self, clock_shift: int = 0) -> list[Entry]:
        return [call.entry(clock_shift) for call in self.running.copy()]

    def last_calls(self) -> list[Entry]:
        # In this order, a call that ends meanwhile is not missed.
        calls = {*self.running.copy(), *self.collectives.copy(), *self.transfers.copy()}
        return sorted((call.entry() for call in calls), key=lambda entry: entry.start)


class LoggedCall:
    """Making it begins a call's row."""

    __slots__ = ("_begun", "_call", "_contents", "_ended", "_group", "_log", "_serial")

    def __init__(self, group: GroupJournal, call: Call) -> None:
        journal, op, tensors = group.journal, call.op, call.inputs or call.outputs
        line, step, tag, has_pickles = call.note
        dtype = is_cpu = None
        if tensors:
            dtype, is_cpu = tensors[0].dtype, tensors[0].is_cpu
        if len(call.tensors) == 1:
            elements, nbytes = tensors[0].numel(), tensors[0].nbytes
        else:
            elements, nbytes = sum([tensor.numel() for tensor in tensors]), payload_bytes(call)
        what = call.name, op, call.reduce_op, call.root, call.off, call.internal
        key = what, line, has_pickles, dtype, is_cpu, not elements
        if (form := group.forms.get(key)) is None:
            form = group.forms[key] = journal.form_number(form_of(call))
        if op.family == "p2p":
            number, tag = 0, call.tag  # type: ignore[attr-defined]
        else:
            number = group.number = group.number + 1
        contents, log, digest = journal.contents, journal.log, 0
        sent = call.sent if contents else ()
        if contents and sent and is_on_host(sent[0]):
            digest = contents.digests.on_host(sent)
        begun = (group.index, form, number, step, tag, elements, nbytes, perf_counter_ns(), digest)
        self._serial = log.begin(begun)
        if contents and sent and not digest:
            contents.read_later(self._serial, sent, are_outputs=False)
        self._group, self._log, self._contents, self._begun = group, log, contents, begun
        self._ended: tuple[int, ...] = _NOT_ENDED
        self._call: Call | None = call
        group.running[self] = None

    def end(self, error: BaseException | None) -> None:
        now = perf_counter_ns()
        call, self._call = self._call, None  # the last calls must not keep their tensors alive
        assert call
        group, contents, digest, data = self._group, self._contents, 0, 0
        _, _, number, _, _, _, nbytes, start, _ = self._begun
        outputs = call.outputs if contents and not error else ()
        if contents and outputs and is_on_host(outputs[0]):
            digest = contents.digests.on_host(outputs)
            data = contents.keep(outputs) if contents.keeps_data else 0
        self._ended = (digest, data, call.sender or 0, error is not None, now)
        self._log.end(self._serial, self._ended)
        if contents and outputs and not digest:
            contents.read_later(self._serial, outputs, are_outputs=True)
        (group.collectives if number else group.transfers).append(self)
        del group.running[self]
        if not error and not call.off:
            tally = group.journal.tallies[call.name, size_class(nbytes)]
            tally[0] += 1
            tally[1] += nbytes
            tally[2] += now - start

    def entry(self, clock_shift: int = 0) -> Entry:
        row = (*self._begun, self._serial, *self._ended)
        return self._group.journal.names.entry(row, clock_shift)
