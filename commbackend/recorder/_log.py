"""The log: a rank's calls in the order in which they began, as rows of one size in mapped memory.

In a file, the memory outlives the process, however that ends. The last field of each write, the
row's `serial` or its `end`, says that the write is whole.

Once the log may grow no further, its last rows become a ring. So it keeps the first calls, which
`diff` and `replay` need, and the latest ones, which the timeline shows.
"""

import array
import contextlib
import itertools
import mmap
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO

from ._entries import Row

#: The job, the rank, and how many rows the file has room for.
HEADER = struct.Struct("<16sQQ")
ROW = struct.Struct("<IIQQqQQqQQ QQiIq")
_BEGINNING = struct.Struct("<IIQQqQQqQQ 32x")
_ENDING = struct.Struct("<QQiIq")
_ENDING_AT = ROW.size - _ENDING.size
_SERIAL = struct.Struct(f"<{_ENDING_AT - 8}x Q {_ENDING.size}x")
_FIELD = struct.Struct("<Q")
#: The fields that can be filled in after their call has ended.
_LATE_FIELDS = {
    "input_digest": _ENDING_AT - 16,
    "output_digest": _ENDING_AT,
    "data": _ENDING_AT + 8,
}

#: How many of the latest calls the timeline shows.
DEFAULT_CAPACITY = 50_000
_FIRST_ROWS, _MOST_NEW_ROWS = 512, 16384


class Log:
    """A log in memory. Any thread may use it."""

    def __init__(self, rows: int) -> None:
        self._memory = mmap.mmap(-1, HEADER.size + rows * ROW.size, access=mmap.ACCESS_COPY)
        self._rows = self._ring = rows
        self._serials = itertools.count(1)
        self.latest = 0

    def begin(self, fields: tuple[int, ...]) -> int:
        """Adds a row, given its fields before `serial`, and returns its serial."""
        serial = next(self._serials)
        if serial > self._rows:
            self._grow(serial)
        self.latest = serial
        _BEGINNING.pack_into(self._memory, self._offset(serial), *fields, serial)
        return serial

    def end(self, serial: int, fields: tuple[int, ...]) -> None:
        if serial == self.latest or self._holds(serial):
            _ENDING.pack_into(self._memory, self._offset(serial) + _ENDING_AT, *fields)

    def fill_in(self, serial: int, field: str, value: int) -> None:
        if self._holds(serial):
            _FIELD.pack_into(self._memory, self._offset(serial) + _LATE_FIELDS[field], value)

    def last(self, count: int, after: int = 0) -> list[Sequence[int]]:
        """Up to `count` of the latest rows, of those with a serial above `after`."""
        latest = self.latest
        serials = range(max(after, latest - count) + 1, latest + 1)
        rows: list[Sequence[int]] = []
        for serial in filter(self._holds, serials):
            with contextlib.suppress(struct.error):  # another thread is making room for it
                row = Row._make(ROW.unpack_from(self._memory, self._offset(serial)))
                rows += [row] if row.serial == serial else []
        return rows

    def _grow(self, serial: int) -> None:
        """Makes room for this call if it may. Otherwise the call takes its place in the ring."""

    def _offset(self, serial: int) -> int:
        slot, rows = serial - 1, self._rows
        if slot >= rows:
            slot = rows - self._ring + (slot - rows) % self._ring
        return HEADER.size + slot * ROW.size

    def _holds(self, serial: int) -> bool:
        ring, rows = self._ring, self._rows
        return self.latest - serial < ring or self.latest <= rows or serial <= rows - ring


class FileLog(Log):
    """A log in a file, of up to `most_rows`. Unless it `keeps_first` calls, all are a ring."""

    def __init__(
        self,
        file: BinaryIO,
        job: str,
        rank: int,
        most_rows: int,
        keeps_first: bool,
        on_full: Callable[[OSError | None], None],
    ) -> None:
        super().__init__(1)
        self._file, self._owner, self._on_full = file, (job.encode(), rank), on_full
        self._most_rows, self._keeps_first = most_rows, keeps_first
        self._is_full, self._lock = False, threading.Lock()
        self._extend(min(_FIRST_ROWS, most_rows))

    def close(self) -> None:
        """Calls that are in flight can still end, since the mapping stays."""
        with self._lock:
            self._is_full = True
            self._file.close()

    def _grow(self, serial: int) -> None:
        with self._lock:
            while serial > self._rows and not self._is_full:
                rows = min(self._rows + min(self._rows, _MOST_NEW_ROWS), self._most_rows)
                try:
                    if rows > self._rows:
                        self._extend(rows)
                        continue
                    self._on_full(None)
                except OSError as error:
                    self._on_full(error)
                self._is_full = True

    def _extend(self, rows: int) -> None:
        # Zeros are written, since a full disk under a sparse mapping would kill the process.
        size = HEADER.size + rows * ROW.size
        while (missing := size - self._file.tell()) > 0:
            self._file.write(bytes(missing))
        self._memory = mmap.mmap(self._file.fileno(), size)
        HEADER.pack_into(self._memory, 0, *self._owner, rows)
        self._rows, self._ring = (
            rows,
            min(rows // 8, DEFAULT_CAPACITY) if self._keeps_first else rows,
        )


class StoredLog:
    """A log's file, for reading. Its rank may have been killed, or may still be running."""

    def __init__(self, memory: mmap.mmap, rows: int) -> None:
        self._rows = memoryview(memory)[HEADER.size : HEADER.size + rows * ROW.size]
        serials = array.array("Q", (serial for (serial,) in _SERIAL.iter_unpack(self._rows)))
        #: The slots of the rank's first calls, up to the first one that the ring has replaced.
        self.first_slots = array.array("Q")
        later: list[int] = []
        for slot, serial in enumerate(serials):
            if serial == slot + 1 and not later:
                self.first_slots.append(slot)
            elif serial:
                later.append(slot)
        #: The slots of its last calls, if there is a gap before those.
        self.last_slots = sorted(later, key=serials.__getitem__)

    def __len__(self) -> int:
        return len(self.first_slots) + len(self.last_slots)

    def row(self, slot: int) -> Row:
        return Row._make(ROW.unpack_from(self._rows, slot * ROW.size))

    def rows(self, slots: Sequence[int]) -> Iterator[tuple[int, ...]]:
        """As plain tuples, which are quicker to make."""
        read, rows, size = ROW.unpack_from, self._rows, ROW.size
        return (read(rows, slot * size) for slot in slots)
