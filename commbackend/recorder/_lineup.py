"""The table of the ranks' last calls that comes with an error."""

import textwrap
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tabulate import tabulate

from .._base.errors import name_ranks
from ._entries import Entry, Trait

_ROWS, _COLUMNS, _NOTES = 4, 4, 16


class Report(NamedTuple):
    """What one rank has posted."""

    entries: list[Entry]
    elsewhere: list[str]  # its calls in flight on other groups
    answer: str | None  # where it was when asked, or None if it posted this unasked


def line_up(group_name: str, reports: Mapping[int, Report | None], asked: bool) -> str:
    calls = {
        rank: {entry.number: entry for entry in report.entries if entry.number}
        for rank, report in reports.items()
        if report
    }
    notes = list(_notes(reports, asked))
    if len(notes) > _NOTES:
        notes[_NOTES:] = [f"and {len(notes) - _NOTES} more such lines"]
    notes += _doubts(calls)
    parts = [_table(calls)] if any(calls.values()) else ["no collective has been recorded"]
    body = textwrap.indent("\n".join(parts + notes), "  ")
    return f"\n\nThe last calls on group {group_name!r}:\n{body}"


def _table(calls: Mapping[int, Mapping[int, Entry]]) -> str:
    last = {rank: max(own, default=0) for rank, own in calls.items()}
    difference = _first_difference(calls, last)
    ends = {max(last.values()), *([difference] if difference else [])}
    known = {number for own in calls.values() for number in own}
    wanted = {end - back for end in ends for back in range(_ROWS)} | {min(last.values())}
    numbers = sorted(known & wanted | ends)
    alike: dict[tuple[str, ...], list[int]] = {}
    for rank, own in calls.items():
        cells = tuple(_cell(own.get(number), number > last[rank]) for number in numbers)
        alike.setdefault(cells, []).append(rank)
    # The commonest column and the rarest ones tell most.
    by_rarity = sorted(alike, key=lambda cells: len(alike[cells]))
    shown = sorted({*by_rarity[: _COLUMNS - 1], by_rarity[-1]}, key=alike.__getitem__)
    rows = [
        [str(number), *cells, "<- first difference" if number == difference else ""]
        for number, *cells in zip(numbers, *shown, strict=True)
    ]
    headers = ["call", *(name_ranks(alike[cells]) for cells in shown), ""]
    table = tabulate(rows, headers, tablefmt="plain", disable_numparse=True)
    hidden = sorted(rank for cells, ranks in alike.items() if cells not in shown for rank in ranks)
    return table + (f"\nnot shown: {name_ranks(hidden)}" if hidden else "")


def _first_difference(
    calls: Mapping[int, Mapping[int, Entry]], last: Mapping[int, int]
) -> int | None:
    """The first call that ranks made differently or, failing that, that one has not made."""
    for number in sorted({number for own in calls.values() for number in own}):
        if len({own[number].signature() for own in calls.values() if number in own}) > 1:
            return number
    return min(last.values()) + 1 if len(set(last.values())) > 1 else None


def _doubts(calls: Mapping[int, Mapping[int, Entry]]) -> Iterator[str]:
    """A rank that leaves out one of many like steps only shows once the others have one left."""
    last = {rank: max(own, default=0) for rank, own in calls.items()}
    if (difference := _first_difference(calls, last) if calls else None) is None:
        return
    for own in calls.values():
        earlier = [entry.signature() for number, entry in own.items() if number < difference]
        repeats = difference in own and own[difference].signature() in earlier
        if repeats or min(own, default=1) > 1:
            yield (
                "calls are matched by their count, so the ranks may have been a step apart before "
                f"call {difference}: from which call on cannot be known, since steps look alike"
            )
            return


def _cell(entry: Entry | None, not_reached: bool) -> str:
    if entry is None:
        return "(not called)" if not_reached else "..."
    unfinished = entry.end is None or entry.traits & Trait.FAILED
    return entry.describe() + (" [unfinished]" if unfinished else "")


def _notes(reports: Mapping[int, Report | None], asked: bool) -> Iterator[str]:
    silent = [rank for rank, report in reports.items() if not report or report.answer is None]
    if asked and silent:
        yield (
            f"no answer from {name_ranks(silent)} (dead, stopped or not recording), "
            "whose very last calls may be missing"
        )
    for rank, report in reports.items():
        if report:
            if report.answer:
                yield f"rank {rank} {report.answer}"
            yield from (f"rank {rank} is in {call}" for call in report.elsewhere)
            if transfers := [_cell(entry, False) for entry in report.entries if not entry.number]:
                yield f"rank {rank} last sent and received: {'; '.join(transfers)}"
