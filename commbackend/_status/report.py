"""What a rank says about itself, twice a second."""

import json
import zlib
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

#: It is part of the name under which reports are kept, so that releases never misread each other.
VERSION = 3
#: A shorter wait is a job's ordinary pace.
STUCK_SECONDS = 0.4
#: A straggler is looked for over this much of the past.
PACE_SECONDS = 30.0
#: It keeps the others waiting for at least this share of the time, and so in each third of it.
STRAGGLER_SHARE = 0.05


class Group(NamedTuple):
    identity: str  # the same on all members
    name: str
    backend: str
    ranks: str  # as `spans` gives them
    #: How many collectives this rank has begun on it, without those that shm counts itself.
    calls: int
    failure: str | None
    blamed: list[int]
    #: Whether a rank can wait on it and not report that: on an accelerator, or under `--wrap`.
    hides_waits: bool = False
    #: For each third of the recent past, the share of it that this rank's collectives waited.
    waited: Sequence[float] = ()


class Wait(NamedTuple):
    call: str
    group: str | None  # its identity
    seconds: float
    #: None where the transport cannot tell. It is then the members that have begun fewer calls.
    awaited: list[int] | None


class Report(NamedTuple):
    job: str
    rank: int
    ranks: str
    #: The ranks whose processes can be seen from where this one can.
    neighbours: str
    host: str
    pid: int
    command: str
    written: float  # on the wall clock
    #: For how long it has begun no collective.
    idle_seconds: float
    #: The program's line, and whether that has called into torch or commbackend.
    line: str | None
    in_library: bool
    groups: list[Group]
    waits: list[Wait]
    in_debugger: bool = False

    def encode(self) -> bytes:
        text = json.dumps(self).encode()
        return b"%08x%b\n" % (zlib.crc32(text), text)

    @classmethod
    def decode(cls, data: bytes) -> "Report | None":
        """None if it was caught half written."""
        checksum, text = data[:8], data[8:].partition(b"\n")[0]
        if checksum != b"%08x" % zlib.crc32(text):
            return None
        *facts, groups, waits, in_debugger = json.loads(text)
        groups, waits = [*map(Group._make, groups)], [*map(Wait._make, waits)]
        return cls._make([*facts, groups, waits, in_debugger])

    @property
    def long_waits(self) -> list[Wait]:
        return [wait for wait in self.waits if wait.seconds >= STUCK_SECONDS]


def spans(ranks: Iterable[int]) -> str:
    """As in '0-3,8'."""
    runs: list[list[int]] = []
    for rank in sorted(ranks):
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    return ",".join(f"{first}-{last}" if last > first else str(first) for first, last in runs)


def name_spans(ranks: Collection[int]) -> str:
    """As in 'ranks 0-3,8'."""
    return f"rank{'s' * (len(ranks) > 1)} {spans(ranks)}"


def ranks_in(text: str) -> list[int]:
    runs = [[*map(int, run.split("-"))] for run in text.split(",") if run]
    return [rank for run in runs for rank in range(run[0], run[-1] + 1)]
