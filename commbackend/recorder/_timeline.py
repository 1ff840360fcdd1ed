"""The ranks' timelines put on one clock: who waited for whom, and the Chrome-trace file."""

import collections
import json
import os
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ._entries import Entry, Trait

FORMAT_VERSION = 1


class Part(NamedTuple):
    """One rank's timeline, in nanoseconds on its own wall clock."""

    entries: list[Entry]
    taken_at: int
    #: The monotonic clock that its times were read from, and what was then added to them.
    clock: str = ""
    shift: int = 0


class Span(NamedTuple):
    start: int
    end: int


def clock_offsets(parts: Mapping[int, Part]) -> dict[int, int]:
    """What to add to each rank's times to get the lowest rank's.

    In a call such as all_reduce there is a moment at which all ranks are inside it. So each one
    bounds the offset between two clocks from both sides, and the fastest calls bound it closely.
    """
    bounds: dict[int, dict[int, Span]] = {rank: {} for rank in parts}
    for spans in _shared_calls(parts, Trait.MEETS):
        reference = min(spans)
        for rank in spans.keys() - {reference}:
            low = spans[reference].start - spans[rank].end
            high = spans[reference].end - spans[rank].start
            earlier = bounds[rank].get(reference, (low, high))
            bounds[rank][reference] = Span(max(low, earlier[0]), min(high, earlier[1]))
    offsets = dict.fromkeys(parts, 0)
    firsts = _first_on_each_clock(parts)
    for rank in sorted(parts):
        if (first := firsts[rank]) != rank:
            offsets[rank] = offsets[first] + parts[first].shift - parts[rank].shift
        elif bounds[rank]:
            reference = min(bounds[rank])
            low, high = bounds[rank][reference]
            # Clocks that may agree are left alone.
            offsets[rank] = offsets[reference] + (0 if low <= 0 <= high else (low + high) // 2)
    return offsets


def _first_on_each_clock(parts: Mapping[int, Part]) -> dict[int, int]:
    """For each rank, the lowest that reads the same clock."""
    firsts: dict[object, int] = {}
    return {rank: firsts.setdefault(parts[rank].clock or rank, rank) for rank in sorted(parts)}


def waited_for(parts: Mapping[int, Part]) -> dict[int, float]:
    """For each rank, the seconds for which its coming last to collectives held up another."""
    offsets, waits = clock_offsets(parts), dict.fromkeys(parts, 0.0)
    for own_spans in _shared_calls(parts):
        spans = {r: Span(s.start + offsets[r], s.end + offsets[r]) for r, s in own_spans.items()}
        arrival, last = max((span.start, rank) for rank, span in spans.items())
        # A rank that was done before the last one came did not need it.
        waits[last] += max(arrival - span.start for span in spans.values() if span.end >= arrival)
    return {rank: nanoseconds / 1e9 for rank, nanoseconds in waits.items()}


def _shared_calls(parts: Mapping[int, Part], traits: int = 0) -> Iterator[dict[int, Span]]:
    spans: dict[object, dict[int, Span]] = collections.defaultdict(dict)
    checked = int(traits | Trait.OFF | Trait.FAILED)
    for rank, part in parts.items():
        for entry in part.entries:
            if entry.number and entry.end is not None and entry.traits & checked == traits:
                spans[entry.group, entry.number, entry.name][rank] = Span(entry.start, entry.end)
    return (by_rank for by_rank in spans.values() if len(by_rank) > 1)


def write_trace(path: Path, parts: Mapping[int, Part], missing: Sequence[int] = ()) -> None:
    offsets = clock_offsets(parts)
    starts = (entry.start + offsets[rank] for rank in parts for entry in parts[rank].entries)
    origin = min(starts, default=0)
    trace = {
        "otherData": {
            "format": "commbackend-trace",
            "format_version": FORMAT_VERSION,
            "origin_unix_ns": origin,
            "clock_offsets_ns": {r: offsets[f] for r, f in _first_on_each_clock(parts).items()},
            "missing_ranks": missing,
        },
        "traceEvents": [
            event for rank in parts for event in _events(rank, parts[rank], offsets[rank] - origin)
        ],
    }
    # Nobody must see half a file, though two failing ranks may both write it.
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        draft.write_text(json.dumps(trace, separators=(",", ":")), encoding="ascii")
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def _events(rank: int, part: Part, shift: int) -> Iterator[dict[str, Any]]:
    yield {"ph": "M", "pid": rank, "name": "process_name", "args": {"name": f"rank {rank}"}}
    # Slices on one track may not overlap, so calls that do get further tracks.
    tracks: dict[tuple[str, bool], list[int]] = collections.defaultdict(list)
    busy_until: list[int] = []
    for entry in sorted(part.entries, key=lambda entry: entry.start):
        group, end = entry.group.partition(":")[2], entry.end or part.taken_at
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
        if entry.number:
            arguments["number"] = entry.number
        if entry.end is None or entry.traits & Trait.FAILED:
            arguments["state"] = "unfinished" if entry.end is None else "failed"
        times = {"ts": (entry.start + shift) / 1e3, "dur": (end - entry.start) / 1e3}
        yield {"ph": "X", **ids, "name": entry.name, "cat": "comm", **times, "args": arguments}
