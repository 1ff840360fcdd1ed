"""The last so many calls, in memory that is set aside once: growing costs more than a call."""

import itertools
import struct

from ._entries import Form, RawEntry

NUMBERS = struct.Struct("qqq")  # an entry's number, start and end


class Ring:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.forms: list[Form | None] = [None] * capacity
        self.numbers = bytearray(b"\0") * (capacity * NUMBERS.size)
        self.count = itertools.count()

    def add(self, entry: RawEntry) -> None:
        form, number, start, end = entry
        slot = next(self.count) % self.capacity
        self.forms[slot] = form
        NUMBERS.pack_into(self.numbers, slot * NUMBERS.size, number, start, end or 0)

    def entries(self) -> list[RawEntry]:
        """Oldest first. Another thread may be adding some."""
        forms, numbers = self.forms[:], self.numbers[:]
        rows = zip(forms, NUMBERS.iter_unpack(numbers), strict=True)
        kept = [(form, number, start, end or None) for form, (number, start, end) in rows if form]
        return sorted(kept, key=lambda entry: entry[2])

    def clear(self) -> None:
        self.forms[:] = [None] * self.capacity
