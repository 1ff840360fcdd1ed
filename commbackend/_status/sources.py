"""Where reports are kept: in each rank's own memory, and for other hosts in the job's store.

A rank's is an anonymous file, which its user can open through /proc. So it can be read while the
rank is stopped, it opens no port, and nothing is left behind however the rank ends.
"""

import contextlib
import ctypes
import mmap
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from .report import VERSION, Report, ranks_in

_NAME = f"commbackend-status-{VERSION}"
_ROOM_BYTES = 4 << 20  # only the pages that are written take memory
_SILENT_SECONDS = 3.0
_MFD_CLOEXEC = 1

#: A "silent" rank has no fresh report. An "unseen" one is on another host, and was not asked.
State = Literal["running", "stopped", "silent", "gone", "unseen"]


class Sighting(NamedTuple):
    state: State
    report: Report | None = None


class Page:
    """A rank's side. Writing makes no system call, which would hand the GIL back and forth."""

    def __init__(self) -> None:
        # conda-forge's Python has no os.memfd_create.
        if (descriptor := ctypes.CDLL(None).memfd_create(_NAME.encode(), _MFD_CLOEXEC)) < 0:
            raise OSError("no file could be made for the report")
        with open(descriptor, "wb") as file:
            os.fchmod(file.fileno(), 0o600)
            file.truncate(_ROOM_BYTES)
            self._memory = mmap.mmap(file.fileno(), _ROOM_BYTES)  # it keeps a descriptor

    def write(self, report: Report) -> None:
        data = report.encode()[:_ROOM_BYTES]
        self._memory[: len(data)] = data

    def close(self) -> None:
        self._memory.close()


def processes() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdecimal()]


def on_this_host(pids: Iterable[int]) -> list[Sighting]:
    """The ranks among these processes, with the pids that they have here."""
    sightings = []
    for pid in pids:
        with contextlib.suppress(OSError):  # it has ended, or is another user's
            for report in _reports_of(pid):
                stopped = _stat(pid)[0] in (b"T", b"t")
                state: State = "stopped" if stopped else _state_by_age(report, _SILENT_SECONDS)
                sightings.append(Sighting(state, report._replace(pid=pid)))
    return sightings


def ancestry(pid: int) -> Iterator[int]:
    """The process, its parent, and so on."""
    with contextlib.suppress(OSError):
        while pid:
            yield pid
            pid = int(_stat(pid)[1])


def _reports_of(pid: int) -> Iterator[Report]:
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(descriptor) == f"/memfd:{_NAME} (deleted)":
                for _ in range(3):
                    with descriptor.open("rb") as file:
                        report = Report.decode(file.readline())
                    if report:
                        yield report
                        break


def _stat(pid: int) -> list[bytes]:
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()


def _state_by_age(report: Report, seconds: float) -> State:
    return "silent" if time.time() - report.written > seconds else "running"


# A rank posts to the store while it is idle, and once more when it has moved on. While it is busy
# it posts only at every tenth chance, which is enough to find a straggler.

IDLE_SECONDS = 1.0
BUSY_POSTS_APART = 10


def posting_seconds(size: int) -> float:
    """Longer in a large job, which bounds the store's load."""
    return max(1.0, size / 100)


def post(store: Any, report: Report) -> None:
    data = report.encode()
    store.multi_set([f"{_NAME}/{report.rank}", f"{_NAME}/latest"], [data, data])


def withdraw(store: Any) -> None:
    """What has been posted counts for nothing, until a rank posts again."""
    store.delete_key(f"{_NAME}/latest")


def in_store(store: Any) -> list[Sighting]:
    """The ranks of the job that posted last."""

    def read(key: object) -> Report | None:
        name = f"{_NAME}/{key}"
        return Report.decode(store.get(name)) if store.check([name]) else None

    if not (latest := read("latest")):
        return []
    ranks = ranks_in(latest.ranks)
    patience = _SILENT_SECONDS + 2 * posting_seconds(len(ranks))
    return [
        Sighting(_state_by_age(report, patience), report)
        for report in map(read, ranks)
        if report and report.job == latest.job
    ]
