"""A recording's folder, with each rank's files: how they are written, and how they are read.

| File          | Holds                                                                         |
| `rank0.calls` | The log                                                                       |
| `rank0.notes` | Lines of JSON: a header, then groups, forms and DDP's buckets as they turn up |
| `rank0.data`  | The bytes of the calls' outputs, back to back, if they were asked for         |
"""

import array
import contextlib
import json
import logging
import mmap
import os
import re
import struct
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from .._base.errors import CommError, name_ranks
from ._entries import Entry, Form, Group, Names, Trait
from ._log import HEADER, ROW, FileLog, StoredLog
from ._timeline import Part

logger = logging.getLogger("commbackend")

FORMAT, FORMAT_VERSION = "commbackend-recording", 1
_SUFFIXES = (".calls", ".notes", ".data")


class RecordingError(CommError):
    """A recording cannot be used."""


class Header(NamedTuple):
    job: str
    rank: int
    size: int
    local_rank: int
    local_size: str  # as the launcher gave it
    backend: str
    clock: str
    clock_shift: int
    #: What a replay must set for the same numbers: torch's seed, and its number of threads.
    seed: int
    threads: int
    has_digests: bool
    has_data: bool


def file_of(folder: Path, rank: int, suffix: str) -> Path:
    return folder / f"rank{rank}{suffix}"


def ranks_in(folder: Path) -> list[int]:
    """The ranks that have files there."""
    names = os.listdir(folder) if folder.is_dir() else []
    matches = (re.fullmatch(r"rank(0|[1-9]\d*)\.(calls|notes)", name) for name in names)
    return sorted({int(match[1]) for match in matches if match})


def holds_another_job(folder: Path, job: str) -> bool:
    for rank in ranks_in(folder)[:1]:
        # A header that cannot be read yet is one that a peer is writing.
        with contextlib.suppress(FileNotFoundError, struct.error):
            with file_of(folder, rank, ".calls").open("rb") as file:
                owner = HEADER.unpack(file.read(HEADER.size))[0].rstrip(b"\0")
            return owner not in (b"", job.encode())
    return False


def remove_files(folder: Path, ranks: Sequence[int]) -> None:
    for path in (file_of(folder, rank, suffix) for rank in ranks for suffix in _SUFFIXES):
        with contextlib.suppress(OSError):
            path.unlink()


class RankWriter:
    """One rank's files. A full disk or the size limit cuts the recording short, and not the job."""

    def __init__(self, folder: Path, header: Header, limit: int) -> None:
        """The log and the data each stay within `limit` bytes."""
        self.folder, self.header, self._limit = folder, header, limit
        self._lock = threading.Lock()
        folder.mkdir(0o700, parents=True, exist_ok=True)
        rows = (limit - HEADER.size) // ROW.size
        file = self._create(".calls")
        self.log = FileLog(file, header.job, header.rank, rows, header.has_digests, self._full)
        self._notes = self._create(".notes")
        self._data = self._create(".data") if header.has_data else None
        self.note("header", {"format": FORMAT, "version": FORMAT_VERSION, **header._asdict()})

    @property
    def keeps_data(self) -> bool:
        return self._data is not None

    def note(self, kind: str, value: Any) -> None:
        with self._lock:
            try:
                if not self._notes.closed:
                    _write_all(self._notes, json.dumps({kind: value}).encode() + b"\n")
            except OSError as error:
                self._notes.close()
                self._warn(error, "is damaged")

    def add_data(self, parts: Sequence[memoryview]) -> int:
        """Returns where they end in the data file, or 0 if they were not kept."""
        with self._lock:
            if not (file := self._data):
                return 0
            cause = None
            try:
                if file.tell() + sum(part.nbytes for part in parts) <= self._limit:
                    for part in parts:
                        _write_all(file, part)
                    return file.tell()
            except OSError as error:
                cause = error
            self._data = None
            file.close()
            self._warn(cause, "keeps no more data, so a replay will end here")
            return 0

    def close(self) -> None:
        self.log.close()
        with self._lock:
            self._notes.close()
            if self._data:
                self._data.close()
                self._data = None

    def _create(self, suffix: str) -> BinaryIO:
        path = file_of(self.folder, self.header.rank, suffix)
        return open(path, "x+b", buffering=0, opener=lambda name, how: os.open(name, how, 0o600))

    def _full(self, cause: OSError | None) -> None:
        if self.header.has_digests:  # a trace's log is meant to be a ring
            self._warn(cause, "keeps only its first calls and its latest")

    def _warn(self, cause: OSError | None, consequence: str) -> None:
        why = cause.strerror if cause else f"It has reached its limit of {self._limit:,} bytes"
        text = "the recording of rank %d in %s %s. %s."
        logger.warning(text, self.header.rank, self.folder, consequence, why)


def _write_all(file: BinaryIO, data: bytes | memoryview) -> None:
    rest = memoryview(data).cast("B")
    while rest:
        rest = rest[file.write(rest) :]


#: A group's key, and whether these are its transfers. The calls of one lane keep their order from
#: run to run, while threads can interleave those of different lanes.
Lane = tuple[str, bool]


class RankRecording:
    """One rank's files, for reading."""

    def __init__(self, folder: Path, rank: int) -> None:
        self.folder, self.rank, self.names = folder, rank, Names()
        #: Each is a DDP model's number, its first call that this holds for, and its buckets.
        self.layouts: list[Any] = []
        try:
            # In this order, a running rank's notes cover all the rows that were read.
            owner, log = self._read_log()
            self.header = self._read_notes()
        except FileNotFoundError as error:
            raise self.damaged(f"is incomplete: {Path(error.filename).name} is missing") from None
        if log is None:
            raise self.damaged(f"is cut short: the end of rank{rank}.calls is missing")
        if not owner == (self.header.job, self.header.rank) == (self.header.job, rank):
            raise self.damaged("mixes files from different jobs or ranks")
        self.log = log

    def damaged(self, how: str) -> RecordingError:
        return RecordingError(f"the recording of rank {self.rank} in {str(self.folder)!r} {how}")

    def entry(self, row: Sequence[int]) -> Entry:
        return self.names.entry(row, self.header.clock_shift)

    def entries(self) -> Iterator[Entry]:
        log, entry, shift = self.log, self.names.entry, self.header.clock_shift
        with self._notes_must_cover_the_rows():
            for slots in (log.first_slots, log.last_slots):
                for row in log.rows(slots):
                    yield entry(row, shift)

    def part(self) -> Part:
        """A call that never ended lasts until the rank's last sign of life."""
        return Part(_Entries(self), 0, self.header.clock, self.header.clock_shift)

    def lanes(self) -> dict[Lane, "array.array[int]"]:
        """The slots of each lane's calls, from the first on."""
        by_group = [(array.array("Q"), array.array("Q")) for _ in self.names.groups]
        is_transfer = [bool(form.traits & Trait.TRANSFER) for form in self.names.forms]
        slots = self.log.first_slots
        with self._notes_must_cover_the_rows():
            for slot, row in zip(slots, self.log.rows(slots), strict=True):
                by_group[row[0]][is_transfer[row[1]]].append(slot)
        return {
            (group.key, bool(transfers)): lane
            for group, lanes in zip(self.names.groups, by_group, strict=True)
            for transfers, lane in enumerate(lanes)
            if lane
        }

    @contextlib.contextmanager
    def _notes_must_cover_the_rows(self) -> Iterator[None]:
        try:
            yield
        except IndexError:
            text = f"is cut short: the end of rank{self.rank}.notes is missing"
            raise self.damaged(text) from None

    def _read_log(self) -> tuple[tuple[str, int] | None, StoredLog | None]:
        with file_of(self.folder, self.rank, ".calls").open("rb") as file:
            if len(head := file.read(HEADER.size)) < HEADER.size:
                return None, None
            job, rank, rows = HEADER.unpack(head)
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        log = StoredLog(memory, rows) if len(memory) >= HEADER.size + rows * ROW.size else None
        return (job.rstrip(b"\0").decode(errors="replace"), rank), log

    def _read_notes(self) -> Header:
        # What follows the last line break was being written when the rank was killed.
        *lines, _ = file_of(self.folder, self.rank, ".notes").read_bytes().split(b"\n")
        if not lines:
            raise self.damaged(f"is cut short: rank{self.rank}.notes has no header")
        try:
            header = json.loads(lines[0])["header"]
            if header["format"] != FORMAT:
                raise ValueError(header["format"])
            if header["version"] > FORMAT_VERSION:
                text = f"has format {header['version']}, and this release reads {FORMAT_VERSION}"
                raise self.damaged(f"{text}: upgrade commbackend")
            for note in map(json.loads, lines[1:]):
                self.names.groups += [Group(*note["group"])] if "group" in note else []
                self.names.forms += [Form(*note["form"])] if "form" in note else []
                self.layouts += [note["buckets"]] if "buckets" in note else []
            return Header._make(header[field] for field in Header._fields)
        except (ValueError, KeyError, TypeError):
            raise self.damaged(f"is damaged: rank{self.rank}.notes cannot be read") from None


class _Entries:
    """A rank's entries, which are read anew for each pass, so that they take no memory."""

    def __init__(self, recording: RankRecording) -> None:
        self._recording = recording

    def __iter__(self) -> Iterator[Entry]:
        return self._recording.entries()


class Recording:
    """The ranks whose files are in a folder. Those of other hosts may be elsewhere."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.ranks = folder, ranks_in(folder)
        if not folder.is_dir():
            cause = "is not a folder" if folder.exists() else "does not exist"
            raise RecordingError(f"the recording {str(folder)!r} {cause}")
        if not self.ranks:
            text = f"{str(folder)!r} holds no recording; make one with commbackend run --record"
            raise RecordingError(text)
        self._first = RankRecording(folder, self.ranks[0])
        self.header = self._first.header
        self.missing = sorted({*range(self.header.size)} - {*self.ranks})

    def rank(self, rank: int) -> RankRecording:
        if rank not in self.ranks:
            there = f"which has {name_ranks(self.ranks)} of a job of {self.header.size}"
            raise RecordingError(f"rank {rank} is not in {str(self.folder)!r}, {there}")
        own = self._first if rank == self._first.rank else RankRecording(self.folder, rank)
        if own.header.job != self.header.job:
            raise own.damaged(f"is from another job than that of rank {self._first.rank}")
        return own

    def parts(self) -> dict[int, Part]:
        return {rank: self.rank(rank).part() for rank in self.ranks}
