"""What a rank's calls add up to."""

from collections.abc import Mapping
from dataclasses import dataclass

from tabulate import tabulate

from ._log import Tallies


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
    rows = [
        Row(op, 2**bits if nbytes else 0, calls, nbytes, nanoseconds / 1e9)
        for op, by_size in list(tallies.items())
        for bits, (calls, nbytes, nanoseconds) in enumerate(by_size)
        if calls
    ]
    return tuple(sorted(rows, key=lambda row: (row.op, row.max_bytes)))
