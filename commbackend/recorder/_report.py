"""Where a recorded job's time went, and who waited for whom."""

import array
import collections
import json
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from .._status.report import STRAGGLER_SHARE
from ._entries import Entry, Trait
from ._folder import Recording, RecordingError
from ._statistics import new_tallies, size_class
from ._timeline import FORMAT_VERSION, Meetings, Part

_CALLS_PER_UPDATE = 8192


class Timelines(NamedTuple):
    parts: dict[int, Part]
    missing: list[int]
    calls: int


def read_timelines(path: Path) -> Timelines:
    """From a recording's folder, or from a trace."""
    if path.is_file():
        return _read_trace(path)
    recording = Recording(path)
    ranks = [*map(recording.rank, recording.ranks)]
    parts = {each.rank: each.part() for each in ranks}
    return Timelines(parts, recording.missing, sum(len(each.log) for each in ranks))


def _read_trace(path: Path) -> Timelines:
    entries: dict[int, list[Entry]] = {}
    namesakes: collections.Counter[object] = collections.Counter()
    texts: dict[str, str] = {}

    def take_event(event: dict[str, Any]) -> Any:
        """Each call leaves the parser as soon as it is read, since a dict takes much memory."""
        if "ph" not in event:
            return event
        own = entries.setdefault(int(event["pid"]), [])
        if event["ph"] == "X":
            facts = event["args"]
            group, number, state = facts["group"], facts.get("number", 0), facts.get("state")
            if (key := facts.get("group_key")) is None:  # earlier releases gave only its name
                namesakes[event["pid"], group, number] += 1
                key = namesakes[event["pid"], group, number] if number else 0
            group, name, line = f"{key}:{group}", event["name"], facts.get("line") or ""
            group, name, line = (texts.setdefault(each, each) for each in (group, name, line))
            start = round(event["ts"] * 1e3)
            end = None if state == "unfinished" else start + round(event["dur"] * 1e3)
            traits = Trait.OFF * facts["call"].endswith("[off]") | Trait.FAILED * (
                state == "failed"
            )
            sizes = 0, int(facts["bytes"])
            own.append(
                Entry(group, number, name, None, None, None, *sizes, traits, start, end, line)
            )
        return None

    foreign = f"{str(path)!r} is neither a recording's folder nor a trace of commbackend's"
    data = path.read_bytes()
    try:
        about = json.loads(data, object_hook=take_event)["otherData"]
        is_ours, version = about["format"] == "commbackend-trace", int(about["format_version"])
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        if b"commbackend-trace" not in data[:200]:
            raise RecordingError(foreign) from None
        cause = "is cut short" if isinstance(error, ValueError) else "is damaged, or is too new"
        raise RecordingError(f"the trace {str(path)!r} {cause}: {error!r}") from None
    if not is_ours:
        raise RecordingError(foreign)
    if version > FORMAT_VERSION:
        text = f"has format {version}, and this release reads {FORMAT_VERSION}"
        raise RecordingError(f"the trace {str(path)!r} {text}: upgrade commbackend")
    parts = {rank: Part(own, 0, "the trace's") for rank, own in sorted(entries.items())}
    return Timelines(parts, about.get("missing_ranks", []), sum(map(len, entries.values())))


class Summary:
    """Times are in nanoseconds, and totals are over all ranks."""

    def __init__(self, parts: Mapping[int, Part], advance: Callable[[int], object]) -> None:
        """`advance` is told of the calls that have been read."""
        self.ranks = sorted(parts)
        self.by_size = new_tallies()
        #: By line and op: the calls, their bytes and their time.
        self.by_line: dict[tuple[str, str], list[int]] = collections.defaultdict(lambda: [0, 0, 0])
        #: By rank, its first call that never ended.
        self.unfinished: dict[int, Entry] = {}
        #: From a rank's first call to its last, on the rank where that is longest.
        self.duration = 0
        #: By the rank that came last: for how long each other one waited, and for each of its
        #: lines, the longest waits added up.
        self.waiters = {rank: collections.Counter[int]() for rank in parts}
        self.late_at = {rank: collections.Counter[str | None]() for rank in parts}
        #: For each collective: when the last rank came, which that was, and the longest wait.
        self.arrivals, self.lasts, self.longest = (array.array("q") for _ in range(3))
        counted = {
            rank: part._replace(entries=self._count(rank, part.entries, advance))
            for rank, part in parts.items()
        }
        for last, arrival, line, ranks, nanoseconds in Meetings(counted).waits():
            waiters, longest = self.waiters[last], max(nanoseconds)
            for rank, waited in zip(ranks, nanoseconds, strict=True):
                waiters[rank] += waited
            self.late_at[last][line] += longest
            self.arrivals.append(arrival)
            self.lasts.append(last)
            self.longest.append(longest)

    def waited_for(self, rank: int) -> int:
        return self.late_at[rank].total()

    def straggler(self) -> int | None:
        """It must be late all along: one slow start or one checkpoint does not make it one."""
        order = sorted(range(len(self.arrivals)), key=self.arrivals.__getitem__)
        if len(order) < 6:
            return None
        leads = dict.fromkeys(self.ranks, 1.0)
        for third in range(3):
            calls = order[third * len(order) // 3 : (third + 1) * len(order) // 3]
            calls = calls[1:]  # the wait for the first one began before this third did
            start = self.arrivals[order[third * len(order) // 3]]
            shares = dict.fromkeys(self.ranks, 0.0)
            span = max(self.arrivals[calls[-1]] - start, 1)
            for call in calls:
                shares[self.lasts[call]] += self.longest[call] / span
            usual = statistics.median_low(shares.values())
            leads = {rank: min(leads[rank], shares[rank] - usual) for rank in leads}
        late = [rank for rank in leads if leads[rank] >= STRAGGLER_SHARE]
        return max(late, key=leads.__getitem__, default=None)

    def _count(
        self, rank: int, entries: Iterable[Entry], advance: Callable[[int], object]
    ) -> Iterator[Entry]:
        skipped, first, last, count = int(Trait.OFF | Trait.FAILED), None, 0, 0
        by_size, by_line = self.by_size, self.by_line
        for count, entry in enumerate(entries, 1):
            if not count % _CALLS_PER_UPDATE:
                advance(_CALLS_PER_UPDATE)
            _, _, name, _, _, _, _, nbytes, traits, start, end, line, _ = entry
            first = start if first is None else first
            if end is None:
                self.unfinished.setdefault(rank, entry)
            elif not traits & skipped:
                last = end
                for tally in (by_size[name, size_class(nbytes)], by_line[line or "", name]):
                    tally[0] += 1
                    tally[1] += nbytes
                    tally[2] += end - start
            yield entry
        advance(count % _CALLS_PER_UPDATE)
        self.duration = max(self.duration, last - (first or 0))
