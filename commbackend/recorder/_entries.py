"""What is kept of one call."""

import enum
from typing import Any, NamedTuple

from .._base.arithmetic import as_reduce_op, dtype_name

#: What calls that are alike share: an entry's fields from `group` to `traits`, less `number`.
Form = tuple[Any, ...]
#: An entry as it is recorded: its form, with torch's own op and dtype, then number, start and end.
RawEntry = tuple[Form, int, int, int | None]


class Trait(enum.IntEnum):
    """Bits of `Entry.traits`."""

    MEETS = 1  # no rank ends it before every rank has begun it
    UNEVEN = 2  # its size, or whether it has one, may rightly differ by rank
    OFF = 4
    FAILED = 8


class Entry(NamedTuple):
    group: str  # the same on all members, and unlike any other group's
    number: int  # among the group's recorded collectives, from 1; 0 for a send or receive
    name: str
    op: Any
    root: int | None  # or the peer; a global rank
    dtype: Any
    elements: int
    nbytes: int
    traits: int
    start: int  # nanoseconds
    end: int | None  # None while it is in flight

    def describe(self) -> str:
        facts = [self.op] if self.op else []
        facts += [self.dtype, f"{self.elements} elements"] if self.dtype else []
        if self.root is not None:
            facts.append(f"{'root' if self.number else 'peer'} {self.root}")
        return f"{self.name}({', '.join(facts)})" + " [off]" * bool(self.traits & Trait.OFF)

    def essence(self) -> tuple[object, ...]:
        """What is the same on every rank of a correct program."""
        size = None if self.traits & Trait.UNEVEN else self.elements
        return self.name, self.op, self.root, self.dtype, size, self.traits & Trait.OFF


def export(raw: RawEntry, clock_shift: int = 0) -> Entry:
    """The entry with JSON values only."""
    (group, name, op, root, dtype, elements, nbytes, traits), number, start, end = raw
    try:
        op = None if op is None else as_reduce_op(op).name
    except TypeError:  # a shortcut's arguments are unchecked until it has accepted them
        op = None
    root = root if isinstance(root, int) else None
    dtype = dtype and dtype_name(dtype)
    start, end = start + clock_shift, end and end + clock_shift
    return Entry(group, number, name, op, root, dtype, elements, nbytes, traits, start, end)
