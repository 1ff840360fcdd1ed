"""The ranks' timelines put on one clock: who waited for whom, and the Chrome-trace file."""

import array
import collections
import itertools
import json
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ._entries import Entry, Trait

FORMAT_VERSION = 1


class Part(NamedTuple):
    """One rank's timeline, in nanoseconds on its own wall clock."""

    entries: Iterable[Entry]
    #: 0 if it was read from a file that its rank has left.
    taken_at: int
    #: The monotonic clock that its times were read from, and what was then added to them.
    clock: str = ""
    shift: int = 0


class Meeting(NamedTuple):
    """A collective that several ranks ended, with each one's times and line."""

    ranks: Sequence[int]
    starts: Sequence[int]
    ends: Sequence[int]
    lines: Sequence[str | None]
    #: Whether all the ranks were inside it at one moment.
    meets: bool


class _Column:
    """One rank's finished collectives on one group, from its call `first` on. A gap has no name."""

    def __init__(self, first: int) -> None:
        self.first, self.starts, self.ends = first, array.array("q"), array.array("q")
        self.names: list[str | None] = []
        self.lines: list[str | None] = []
        self.meets = bytearray()

    def widen(self, first: int, end: int) -> None:
        before, after = max(self.first - first, 0), max(end - self.first - len(self.names), 0)
        self.first -= before
        for values in (self.starts, self.ends):
            values[:0] = array.array("q", [0]) * before
            values.extend([0] * after)
        for texts in (self.names, self.lines):
            texts[:0] = [None] * before
            texts.extend([None] * after)
        self.meets = bytearray(before) + self.meets + bytes(after)


class Meetings:
    """The ranks' collectives, matched by their numbers. Columns keep a million of them small."""

    def __init__(self, parts: Mapping[int, Part]) -> None:
        """It reads each part's entries once."""
        self._parts = parts
        self._groups: dict[str, dict[int, _Column]] = collections.defaultdict(dict)
        for rank, part in parts.items():
            self._add(rank, part.entries)
        for columns in self._groups.values():
            first = min(column.first for column in columns.values())
            end = max(column.first + len(column.names) for column in columns.values())
            for column in columns.values():
                column.widen(first, end)

    def _add(self, rank: int, entries: Iterable[Entry]) -> None:
        skipped, meets = int(Trait.OFF | Trait.FAILED), int(Trait.MEETS)
        columns: dict[str, _Column] = {}
        for group, number, name, _, _, _, _, _, traits, start, end, line, _ in entries:
            if not number or end is None or traits & skipped:
                continue
            if (column := columns.get(group)) is None:
                column = columns[group] = self._groups[group][rank] = _Column(number)
            if number != column.first + len(column.names):
                column.widen(number, number)
            if (index := number - column.first) < len(column.names):
                column.starts[index], column.ends[index] = start, end
                column.names[index], column.lines[index] = name, line
                column.meets[index] = traits & meets
            else:
                column.starts.append(start)
                column.ends.append(end)
                column.names.append(name)
                column.lines.append(line)
                column.meets.append(traits & meets)

    def __iter__(self) -> Iterator[Meeting]:
        for columns in self._groups.values():
            ranks = sorted(columns)
            sides = [
                zip(*(getattr(columns[rank], field) for rank in ranks), strict=True)
                for field in ("names", "starts", "ends", "lines", "meets")
            ]
            for names, starts, ends, lines, meets in zip(*sides, strict=True):
                if names.count(name := names[0]) == len(ranks):
                    if name and len(ranks) > 1:
                        yield Meeting(ranks, starts, ends, lines, all(meets))
                    continue
                name = next(filter(None, names))
                made = [other == name for other in names]
                if sum(made) > 1:
                    those = [[*itertools.compress(each, made)] for each in (ranks, starts, ends)]
                    lines, meets = ([*itertools.compress(each, made)] for each in (lines, meets))
                    yield Meeting(those[0], those[1], those[2], lines, all(meets))

    def clock_offsets(self) -> dict[int, int]:
        """What to add to each rank's times to get the lowest rank's.

        In a call such as all_reduce there is a moment at which all ranks are inside it. So each one
        bounds the offset between two clocks from both sides, and the fastest do so closely.
        """
        parts = self._parts
        firsts = _first_on_each_clock(parts)
        bounds: dict[int, dict[int, tuple[int, int]]] = {rank: {} for rank in parts}
        for ranks, starts, ends, _, meets in self if len({*firsts.values()}) > 1 else ():
            for rank, start, end in zip(ranks[1:], starts[1:], ends[1:], strict=True):
                if meets and firsts[rank] == rank:
                    low, high = starts[0] - end, ends[0] - start
                    earlier = bounds[rank].get(ranks[0], (low, high))
                    bounds[rank][ranks[0]] = max(low, earlier[0]), min(high, earlier[1])
        offsets = dict.fromkeys(parts, 0)
        for rank in sorted(parts):
            if (first := firsts[rank]) != rank:
                offsets[rank] = offsets[first] + parts[first].shift - parts[rank].shift
            elif bounds[rank]:
                reference = min(bounds[rank])
                low, high = bounds[rank][reference]
                # Clocks that may agree are left alone.
                offsets[rank] = offsets[reference] + (0 if low <= 0 <= high else (low + high) // 2)
        return offsets

    def waits(self) -> Iterator["Wait"]:
        offsets = self.clock_offsets()
        for ranks, starts, ends, lines, _ in self:
            arrivals = [start + offsets[rank] for rank, start in zip(ranks, starts, strict=True)]
            last = arrivals.index(arrival := max(arrivals))
            # A rank that was done before the last one came did not need it.
            waited = [
                arrival - start if end + offsets[rank] >= arrival else 0
                for rank, start, end in zip(ranks, arrivals, ends, strict=True)
            ]
            yield Wait(ranks[last], arrival, lines[last], ranks, waited)


class Wait(NamedTuple):
    """Who came last to a collective, when and from which line, and how long each rank waited."""

    last: int
    arrival: int
    line: str | None
    ranks: Sequence[int]
    nanoseconds: Sequence[int]


def clock_offsets(parts: Mapping[int, Part]) -> dict[int, int]:
    return Meetings(parts).clock_offsets()


def _first_on_each_clock(parts: Mapping[int, Part]) -> dict[int, int]:
    """For each rank, the lowest that reads the same clock."""
    firsts: dict[object, int] = {}
    return {rank: firsts.setdefault(parts[rank].clock or rank, rank) for rank in sorted(parts)}


def waited_for(parts: Mapping[int, Part]) -> dict[int, float]:
    """For each rank, the seconds for which its coming last to collectives held up another."""
    totals = dict.fromkeys(parts, 0)
    for wait in Meetings(parts).waits():
        totals[wait.last] += max(wait.nanoseconds)
    return {rank: nanoseconds / 1e9 for rank, nanoseconds in totals.items()}


def write_trace(path: Path, parts: Mapping[int, Part], missing: Sequence[int] = ()) -> None:
    offsets = clock_offsets(parts)
    origin, latest = None, 0
    for rank, part in parts.items():
        for entry in part.entries:
            start = entry.start + offsets[rank]
            origin = start if origin is None else min(origin, start)
            latest = max(latest, (entry.end or entry.start) + offsets[rank])
    about = {
        "format": "commbackend-trace",
        "format_version": FORMAT_VERSION,
        "origin_unix_ns": origin or 0,
        "clock_offsets_ns": {r: offsets[f] for r, f in _first_on_each_clock(parts).items()},
        "missing_ranks": missing,
    }
    events = itertools.chain.from_iterable(
        _events(rank, part, offsets[rank] - (origin or 0), part.taken_at or latest - offsets[rank])
        for rank, part in parts.items()
    )
    encode = json.JSONEncoder(separators=(",", ":")).encode
    # Nobody must see half a file, though two failing ranks may both write it.
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("w", encoding="ascii") as file:
            file.write(f'{{"otherData":{encode(about)},"traceEvents":[')
            comma = ""
            while batch := [*itertools.islice(events, 4096)]:
                file.write(comma + encode(batch)[1:-1])
                comma = ","
            file.write("]}")
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def _events(rank: int, part: Part, shift: int, now: int) -> Iterator[dict[str, Any]]:
    yield {"ph": "M", "pid": rank, "name": "process_name", "args": {"name": f"rank {rank}"}}
    # Slices on one track may not overlap, so calls that do get further tracks.
    tracks: dict[tuple[str, bool], list[int]] = collections.defaultdict(list)
    busy_until: list[int] = []
    for entry in sorted(part.entries, key=lambda entry: entry.start):
        group, end = entry.group_name, entry.end or now
        own = tracks[entry.group, bool(entry.number)]
        track = next((track for track in own if busy_until[track] <= entry.start), len(busy_until))
        ids = {"pid": rank, "tid": (rank + 1) * 10_000 + track}  # Perfetto wants them unique
        if track == len(busy_until):
            own.append(track)
            busy_until.append(0)
            name = group if entry.number else f"{group}: sends and receives"
            yield {"ph": "M", **ids, "name": "thread_name", "args": {"name": name}}
        busy_until[track] = end
        arguments = {"call": entry.describe(), "group": group, "bytes": entry.nbytes}
        extras = {"number": entry.number, "line": entry.line, "step": entry.step}
        arguments |= {key: value for key, value in extras.items() if value}
        arguments["group_key"] = entry.group.partition(":")[0]
        if entry.end is None or entry.traits & Trait.FAILED:
            arguments["state"] = "unfinished" if entry.end is None else "failed"
        times = {"ts": (entry.start + shift) / 1e3, "dur": (end - entry.start) / 1e3}
        yield {"ph": "X", **ids, "name": entry.name, "cat": "comm", **times, "args": arguments}
