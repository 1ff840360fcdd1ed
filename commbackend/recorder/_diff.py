"""Finds the first call at which two recordings differ.

Up to a rank's first difference, it has received the same in both runs. So if that difference is in
what it passes, or in which call it makes, the cause is its own. If it is in what it receives, the
cause is a peer whose input to that call differs or, if there is none, the transport.
"""

import enum
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ._buckets import parameters_in
from ._entries import Entry, Form, Row, Trait
from ._folder import Lane, RankRecording, Recording, RecordingError

# Rows are read as plain tuples, which is several times quicker.
_FORM, _TAG, _ELEMENTS, _BYTES = map(Row._fields.index, ("form", "tag", "elements", "nbytes"))
_INPUT, _OUTPUT = map(Row._fields.index, ("input_digest", "output_digest"))
_FAILED, _END = map(Row._fields.index, ("failed", "end"))
_TRANSFER, _PICKLES = int(Trait.TRANSFER), int(Trait.PICKLES)
_CALLS_PER_UPDATE = 8192


class Kind(enum.Enum):
    CALL = "one run makes another call, or none"
    INPUT = "the rank passes other data"
    OUTPUT = "the rank gets other data"
    ENDING = "the call ends well in only one run"


class Difference(NamedTuple):
    kind: Kind
    rank: int
    lane: Lane
    #: Its place in the lane, from 0.
    place: int
    #: The call in each run, or None where it was not made.
    calls: tuple[Entry | None, Entry | None]

    @property
    def call(self) -> Entry:
        call = self.calls[0] or self.calls[1]
        assert call
        return call

    def is_like(self, other: "Difference") -> bool:
        """Whether two ranks differ in the same way in the same collective."""
        same = (self.kind, self.lane, self.place) == (other.kind, other.lane, other.place)
        return same and not self.lane[1]

    def moment(self) -> float:
        """When it arose in the first run: as the call began or, for an output, as it ended."""
        if (call := self.calls[0]) is None:
            return math.inf
        return call.start if self.kind in (Kind.CALL, Kind.INPUT) else call.end or math.inf


class Finding(NamedTuple):
    #: None if the runs are equal as far as they were compared.
    difference: Difference | None
    #: The other ranks whose first difference is of the same kind, at the same call.
    others: list[int]
    #: Those in the call's bucket, if DDP made it.
    parameters: list[str]
    #: The rank's call before that one, in the first run.
    previous: Entry | None
    calls: int
    #: False if a log reached its limit.
    is_whole: bool
    #: The first call of an object collective whose bytes differ.
    pickles: Entry | None
    #: How many calls lack a digest in one run or both.
    undigested: int


def is_at(line: str | None, places: Sequence[str]) -> bool:
    """Whether 'folder/train.py:40' is one of `places`, such as 'train.py:40'."""
    return any(f"/{line}".endswith(f"/{place.lstrip('/')}") for place in places)


def same_call(one: Form, other: Form) -> bool:
    """The line may differ, since a program can have been edited between its runs."""
    fields = ("kind", "op", "root", "dtype", "device")
    return all(getattr(one, field) == getattr(other, field) for field in fields)


class Comparison:
    def __init__(self, first: Recording, second: Recording, ignored: Sequence[str]) -> None:
        """The data of calls from the `ignored` lines is not compared."""
        for each in (first, second):
            if not each.header.has_digests:
                text = f"{str(each.folder)!r} has no digests; record with --record, not --trace"
                raise RecordingError(text)
        if first.header.size != second.header.size:
            sizes = [f"{each.header.size} in {str(each.folder)!r}" for each in (first, second)]
            raise RecordingError(f"the jobs have different numbers of ranks: {' and '.join(sizes)}")
        self._runs, self._ignored = (first, second), ignored
        self.ranks = sorted({*first.ranks} & {*second.ranks})
        if not self.ranks:
            raise RecordingError("the two recordings have no rank in common")
        self._calls = self._undigested = 0
        self._is_whole, self._pickles = True, list[Entry]()

    def run(self, advance: Callable[[float], object]) -> Finding:
        """`advance` is told of each share of a rank that is done."""
        found = [each for rank in self.ranks for each in self._compare_rank(rank, advance)]
        firsts = [
            min(own, key=Difference.moment)
            for _, own in itertools.groupby(found, lambda each: each.rank)
        ]
        causes = [each for each in found if each.kind in (Kind.CALL, Kind.INPUT)]
        roots = [each for each in firsts if not _follows_from(each, causes)] or firsts
        first = min(roots, key=lambda each: (each.call.step, each.moment()), default=None)
        alike = [each for each in firsts if first and each.is_like(first)]
        first = alike[0] if alike else first
        parameters, previous = self._context(first) if first else ([], None)
        pickles = min(self._pickles, key=lambda entry: entry.start, default=None)
        others = [each.rank for each in alike[1:]]
        facts = self._calls, self._is_whole, pickles, self._undigested
        return Finding(first, others, parameters, previous, *facts)

    def _compare_rank(self, rank: int, advance: Callable[[float], object]) -> Iterator[Difference]:
        one, other = (run.rank(rank) for run in self._runs)
        lanes, other_lanes = one.lanes(), other.lanes()
        self._is_whole &= not (one.log.last_slots or other.log.last_slots)
        share = 1 / max(len(one.log.first_slots), 1)
        for lane in lanes | other_lanes:
            slots = lanes.get(lane, ()), other_lanes.get(lane, ())
            found = self._compare_lane(one, other, slots, lambda calls: advance(calls * share))
            for kind, place in found.items():
                first, second = (
                    run.entry(run.log.row(own[place])) if place < len(own) else None
                    for run, own in zip((one, other), slots, strict=True)
                )
                yield Difference(kind, rank, lane, place, (first, second))

    def _compare_lane(
        self,
        one: RankRecording,
        other: RankRecording,
        slots: tuple[Sequence[int], Sequence[int]],
        advance: Callable[[int], object],
    ) -> dict[Kind, int]:
        """The place of the first difference of each kind, up to the first in an input or a call."""
        found: dict[Kind, int] = {}
        has_pickles = False
        rules: dict[tuple[int, int], tuple[bool, int, bool]] = {}
        pairs = zip(one.log.rows(slots[0]), other.log.rows(slots[1]), strict=False)
        for place, (a, b) in enumerate(pairs):
            if not (place + 1) % _CALLS_PER_UPDATE:
                advance(_CALLS_PER_UPDATE)
            if (rule := rules.get(forms := (a[_FORM], b[_FORM]))) is None:
                form, other_form = one.names.forms[forms[0]], other.names.forms[forms[1]]
                ignored = is_at(form.line, self._ignored) or is_at(other_form.line, self._ignored)
                rule = rules[forms] = same_call(form, other_form), form.traits, ignored
            is_same, traits, ignored = rule
            if not is_same or (traits & _TRANSFER and a[_TAG] != b[_TAG]):
                return found | {Kind.CALL: place}
            if (not a[_END], a[_FAILED]) != (not b[_END], b[_FAILED]):
                found.setdefault(Kind.ENDING, place)
            if ignored:
                continue
            inputs_differ = a[_INPUT] != b[_INPUT] and a[_INPUT] and b[_INPUT]
            if traits & _PICKLES:
                if inputs_differ and not has_pickles:
                    has_pickles = True
                    self._pickles.append(one.entry(a))
            elif a[_ELEMENTS] != b[_ELEMENTS] or a[_BYTES] != b[_BYTES]:
                return found | {Kind.CALL: place}
            elif inputs_differ:
                return found | {Kind.INPUT: place}
            elif a[_OUTPUT] != b[_OUTPUT] and a[_OUTPUT] and b[_OUTPUT]:
                found.setdefault(Kind.OUTPUT, place)
            elif a[_BYTES] and a[_END] and not (a[_INPUT] or a[_OUTPUT] or a[_FAILED]):
                self._undigested += 1
        shortest = min(map(len, slots))
        advance(shortest % _CALLS_PER_UPDATE)
        self._calls += shortest
        shorter = one if len(slots[0]) == shortest else other
        if len(slots[0]) != len(slots[1]) and not shorter.log.last_slots:
            found[Kind.CALL] = shortest
        return found

    def _context(self, difference: Difference) -> tuple[list[str], Entry | None]:
        run = self._runs[difference.calls[0] is None].rank(difference.rank)
        log, lane = run.log, run.lanes()[difference.lane]
        slot, place = lane[difference.place], difference.place
        previous = run.entry(log.row(slot - 1)) if slot else None
        if difference.lane[1] or not (model := log.row(slot).tag):
            return [], previous
        sizes = (row[_ELEMENTS] for row in log.rows(lane[: place + 1]) if row[_TAG] == model)
        return parameters_in(run.layouts, model, sizes), previous


def _follows_from(difference: Difference, causes: Sequence[Difference]) -> bool:
    """Whether a peer did something else in that call or before it. No clock is needed for that."""
    if difference.kind in (Kind.CALL, Kind.INPUT):
        return False
    peers = (
        each for each in causes if each.lane == difference.lane and each.rank != difference.rank
    )
    if difference.lane[1]:
        return any(difference.call.root in (None, peer.rank) for peer in peers)
    return any(peer.place <= difference.place for peer in peers)
