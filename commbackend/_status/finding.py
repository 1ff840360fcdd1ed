"""From the ranks' reports to who holds a job up."""

import statistics
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .report import PACE_SECONDS, STRAGGLER_SHARE, Group, Report, Wait, name_spans, ranks_in
from .sources import IDLE_SECONDS, Sighting, State

_MOST_DETAILS = 3
# A wait counts towards a deadlock once it is older than any report. It must be older still if the
# program seems to be elsewhere, since then it may be an async call's, which holds nobody up.
_BLOCKED_SECONDS, _BACKGROUND_SECONDS = 2.0, 10.0


class Finding(NamedTuple):
    culprits: list[int]
    sentence: str


class Job:
    def __init__(self, sightings: Iterable[Sighting], with_store: bool = False) -> None:
        """Of two sightings of one rank, the later counts. `with_store`: other hosts were asked."""
        seen = {each.report.rank: each for each in sightings if each.report}
        reports = [seen[rank].report for rank in sorted(seen)]
        self.reports = {report.rank: report for report in reports if report}
        self.first = next(iter(self.reports.values()))
        hosts = {report.neighbours for report in self.reports.values()}
        nearby = {rank for neighbours in hosts for rank in ranks_in(neighbours)}
        self.states: dict[int, State] = {}
        for rank in ranks_in(self.first.ranks):
            missing: State = "silent" if with_store else "gone" if rank in nearby else "unseen"
            self.states[rank] = seen[rank].state if rank in seen else missing
        self.groups = {g.identity: g for report in self.reports.values() for g in report.groups}
        self._calls = {
            (rank, group.identity): group.calls
            for rank, report in self.reports.items()
            for group in report.groups
        }
        self._behind: dict[tuple[str, int], list[int]] = {}

    def awaited(self, rank: int, wait: Wait) -> list[int]:
        if wait.awaited is not None or wait.group is None:
            return [other for other in wait.awaited or () if other != rank]
        key = wait.group, self._calls[rank, wait.group]
        if key not in self._behind:
            members = ranks_in(self.groups[wait.group].ranks)
            unseen = [other for other in members if self.states[other] == "unseen"]
            self._behind[key] = [
                other
                for other in members
                if self.states[other] not in ("running", "unseen")
                or (other in self.reports and self._calls.get((other, wait.group), 0) < key[1])
            ] or unseen
        return [other for other in self._behind[key] if other != rank]

    def finding(self) -> Finding:
        if not self.groups:
            return self._connecting()
        waiting = {
            rank: {other for wait in report.long_waits for other in self.awaited(rank, wait)}
            for rank, report in self._running().items()
            if report.long_waits
        }
        if waiting:
            return self._behind_the_waits(waiting)
        found = self._failure() or self._lost() or self._laggards() or self._straggler()
        return found or self._all_is_well()

    def deadlock_of(self, rank: int) -> str | None:
        """The call in which another rank waits for this one, if this one waits for it in turn."""
        running, reached, frontier = self._running(), {rank}, [rank]
        while frontier:
            if not (report := running.get(waiter := frontier.pop())):
                continue
            least = _BLOCKED_SECONDS if report.in_library else _BACKGROUND_SECONDS
            for wait in report.waits:
                awaited = self.awaited(waiter, wait) if wait.seconds >= least else []
                if rank in awaited:
                    return f"while rank {waiter} waits for it in {printable(wait.call)}"
                frontier += set(awaited) - reached
                reached.update(awaited)
        return None

    def _behind_the_waits(self, waiting: dict[int, set[int]]) -> Finding:
        awaited = set[int]().union(*waiting.values())
        # One whose program is elsewhere has only an async call in a wait, and could move on.
        blocked = {rank for rank in waiting if self.reports[rank].in_library}
        if culprits := sorted(awaited - waiting.keys() or awaited - blocked):
            held = waiting.keys() - set(culprits)
            verb = "is" if len(culprits) == 1 else "are"
            holding = f"holding up {name_spans(held)}" if held else "waiting in the background"
            return _found(
                culprits, f"{name_spans(culprits)} {verb} {holding}: {self._where(culprits)}"
            )
        circle = set(waiting)
        while (inner := circle & set[int]().union(*(waiting[rank] for rank in circle))) != circle:
            circle = inner
        if circle:
            places = _some(f"rank {rank} in {self._longest(rank)}" for rank in sorted(circle))
            return _found(circle, f"{name_spans(circle)} wait for each other: {places}")
        call = self._longest(max(waiting, key=lambda rank: not waiting[rank]))
        if self._hiding_waits():
            return _found([], f"no rank is seen to be absent from {call}")
        return _found([], f"no rank is absent from {call}, so the transport is slow or stuck")

    def _connecting(self) -> Finding:
        doing: dict[str, list[int]] = {}
        for rank, report in self.reports.items():
            for wait in report.waits:
                doing.setdefault(wait.call, []).append(rank)
        calls = sorted(doing, key=lambda call: not call.startswith("trying"))
        details = _some(f"{name_spans(doing[call])}: {call}" for call in calls)
        unseen = self.states.keys() - self.reports.keys()
        more = f". There is no word from {name_spans(unseen)}" if unseen else ""
        return _found([], f"the job is connecting ({details}){more}")

    def _failure(self) -> Finding | None:
        for report in self._running().values():
            for group in report.groups:
                if group.failure:
                    return _found(group.blamed, f"group {group.name!r} has failed: {group.failure}")
        return None

    def _lost(self) -> Finding | None:
        lost = [rank for rank, state in self.states.items() if state in ("stopped", "gone")]
        lost += [rank for rank, report in self._running().items() if report.in_debugger]
        return _found(lost, f"no rank is waiting, but {self._where(lost, None)}") if lost else None

    def _laggards(self) -> Finding | None:
        """On an accelerator a call returns at once, so only the counts show who is absent."""
        idle = {r for r, report in self._running().items() if report.idle_seconds >= IDLE_SECONDS}
        lags: list[tuple[Group, int, set[int]]] = []
        ahead: set[int] = set()
        for group in self.groups.values():
            counts = {r: count for r in idle if (count := self._count(r, group)) is not None}
            most = max(counts.values(), default=0)
            if late := {rank for rank, count in counts.items() if count < most}:
                lags.append((group, most, late))
                ahead |= counts.keys() - late
        if not lags:
            return None
        # A rank that is ahead in another group is probably waiting there, and so not the cause.
        group, most, late = max(lags, key=lambda lag: bool(lag[2] - ahead))
        culprits = sorted(late - ahead or late)
        verb = "has" if len(culprits) == 1 else "have"
        text = f"{name_spans(culprits)} {verb} yet to make call {most} on group {group.name!r}"
        return _found(culprits, f"{text}: {self._where(culprits)}")

    def _straggler(self) -> Finding | None:
        """The others wait for it, so it is the one that waits least, in its group and in all."""
        waited: dict[str, dict[int, Sequence[float]]] = {}
        totals: dict[int, float] = {}
        for rank, report in self.reports.items():
            # A busy rank on another host posts so seldom that it counts as silent in between.
            if self.states[rank] == "running" or time.time() - report.written < PACE_SECONDS:
                totals[rank] = sum(share for group in report.groups for share in group.waited)
                for group in filter(lambda group: group.waited, report.groups):
                    waited.setdefault(group.identity, {})[rank] = group.waited
        suspects = []
        for members in waited.values():
            rank = min(members, key=lambda member: (round(sum(members[member]), 2), totals[member]))
            others = [shares for member, shares in members.items() if member != rank]
            usual = map(statistics.median_high, zip(*others, strict=True))
            gaps = [theirs - own for theirs, own in zip(usual, members[rank], strict=False)]
            if gaps and min(gaps) >= STRAGGLER_SHARE:
                suspects.append((totals[rank], -statistics.mean(gaps), rank))
        if not suspects:
            return None
        _, share, rank = min(suspects)
        text = f"the others wait for it for {min(-share, 1):.0%} of the time"
        return _found([rank], f"rank {rank} is a straggler: {text}")

    def _all_is_well(self) -> Finding:
        running = self._running()
        if len(running) == len(self.states):
            if hiding := self._hiding_waits():
                text = f"a wait on {hiding.backend} cannot always be seen, so one may be held up"
                return _found([], f"no rank is seen to lag in its collectives, but {text}")
            return _found([], "no rank is held up")
        others = self.states.keys() - running.keys()
        return _found(
            [], f"no rank is seen to wait, and there is no word from {name_spans(others)}"
        )

    def _hiding_waits(self) -> Group | None:
        return next((group for group in self.groups.values() if group.hides_waits), None)

    def _count(self, rank: int, group: Group) -> int | None:
        return self._calls.get((rank, group.identity))

    def _running(self) -> dict[int, Report]:
        return {r: report for r, report in self.reports.items() if self.states[r] == "running"}

    def _longest(self, rank: int) -> str:
        report = self.reports[rank]
        wait = max(report.waits, key=lambda wait: wait.seconds)
        group = f" on group {self.groups[wait.group].name!r}" if wait.group else ""
        return wait.call + group + (f" at {report.line}" if report.line else "")

    def _where(self, ranks: list[int], pronoun: str | None = "it") -> str:
        alike: dict[str, list[int]] = {}
        for rank in ranks:
            line = report.line if (report := self.reports.get(rank)) else None
            last = f", and was last seen at {line}" if line else ""
            place = f"at {line}" if line else "outside its program"
            held = "held by a debugger " if report and report.in_debugger else ""
            text = {
                "running": f"is {held}{place}",
                "stopped": f"is stopped{last}",
                "silent": f"is silent (dead, stopped, or keeping the GIL){last}",
                "gone": "has died or left",
                "unseen": "is on another host, which --store would show",
            }[self.states[rank]]
            alike.setdefault(text, []).append(rank)
        if pronoun and len(alike) == 1:
            return f"{pronoun if len(ranks) == 1 else 'each'} {next(iter(alike))}"
        return _some(
            f"{'each of ' * (len(members) > 1)}{name_spans(members)} {text}"
            for text, members in alike.items()
        )


def _some(details: Iterable[str]) -> str:
    listed = list(details)
    more = [f"and {len(listed) - _MOST_DETAILS} more"] if listed[_MOST_DETAILS:] else []
    return "; ".join(listed[:_MOST_DETAILS] + more)


def _found(culprits: Iterable[int], text: str) -> Finding:
    return Finding(sorted(culprits), f"{text[0].upper()}{printable(text[1:])}.")


def printable(text: str) -> str:
    """A name must not be able to break a line, or to command the terminal."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
