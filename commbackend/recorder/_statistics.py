"""What a rank's calls add up to."""

import collections
from collections.abc import Mapping
from dataclasses import dataclass

from tabulate import tabulate

#: By op and `size_class`: the calls, their bytes and their nanoseconds.
Tallies = collections.defaultdict[tuple[str, int], list[int]]


def new_tallies() -> Tallies:
    return collections.defaultdict(lambda: [0, 0, 0])


def size_class(nbytes: int) -> int:
    """The least power of two that is not below it, or 0 for 0."""
    return 1 << (nbytes - 1).bit_length() if nbytes else 0


@dataclass(frozen=True)
class Row:
    """The finished calls of one op whose size is at most `max_bytes`, and over half of it."""

    op: str
    max_bytes: int
    calls: int
    bytes: int
    seconds: float

    @property
    def bytes_per_second(self) -> float:
        return self.bytes / self.seconds if self.seconds else 0.0


@dataclass(frozen=True)
class Statistics:
    """One rank's calls by op and size. `str` gives a table."""

    rows: tuple[Row, ...]
    #: By global rank, the seconds for which others waited for it. Empty unless asked for.
    waited_for: Mapping[int, float]

    def __str__(self) -> str:
        headers = ["op", "size up to", "calls", "bytes", "time (ms)", "each (us)", "GB/s"]
        rows = [
            [
                *(row.op, row.max_bytes, row.calls, row.bytes),
                *(row.seconds * 1e3, row.seconds / row.calls * 1e6, row.bytes_per_second / 1e9),
            ]
            for row in self.rows
        ]
        text = tabulate(rows, headers, floatfmt=",.3f", intfmt=",")
        if self.waited_for:
            worst = sorted(self.waited_for.items(), key=lambda item: -item[1])[:8]
            waits = [[f"rank {rank}", seconds * 1e3] for rank, seconds in worst]
            text += "\n\n" + tabulate(waits, ["others waited for", "time (ms)"], floatfmt=",.3f")
        return text


def rows_of(tallies: Tallies) -> tuple[Row, ...]:
    return tuple(
        Row(op, size, calls, nbytes, nanoseconds / 1e9)
        for (op, size), (calls, nbytes, nanoseconds) in sorted(tallies.copy().items())
        if calls
    )
