"""What is kept of one call: a `Row` of numbers in the log, and the `Form` that it refers to."""

import enum
from collections.abc import Sequence
from typing import NamedTuple


class Trait(enum.IntEnum):
    """Bits of `Form.traits` and `Entry.traits`."""

    MEETS = 1  # no rank ends it before every rank has begun it
    UNEVEN = 2  # its size, or whether it has one, may rightly differ by rank
    OFF = 4
    FAILED = 8  # only in an entry
    PICKLES = 16  # it is part of an object collective
    TRANSFER = 32  # a send or a receive


_FAILED = int(Trait.FAILED)


class Form(NamedTuple):
    """What the calls that one line of a program makes have in common."""

    name: str  # as the program spelled it, such as "isend"
    kind: str  # its row in the op table, such as "send"
    op: str | None
    root: int | None  # or the peer; a global rank
    dtype: str | None
    device: str | None
    traits: int
    line: str | None


class Row(NamedTuple):
    """One call in the log. The fields up to `serial` are written as it begins."""

    group: int  # an index into the log's groups
    form: int  # an index into the log's forms
    number: int  # among the group's recorded collectives, from 1; 0 for a send or receive
    step: int  # the optimizer's, from 1
    tag: int  # a transfer's tag, or for a collective the number of the DDP model that made it
    elements: int
    nbytes: int
    start: int  # nanoseconds on the monotonic clock
    input_digest: int  # 0 where none was taken
    serial: int  # among all the rank's calls, from 1
    output_digest: int
    data: int  # where its outputs end in the data file; 0 if they were not kept
    sender: int  # the group rank that a receive from any source got its data from
    failed: int
    end: int  # 0 while it is in flight


class Entry(NamedTuple):
    """A call as the timeline and the last calls show it. It holds JSON values only."""

    group: str  # the same on all members, and unlike any other group's
    number: int
    name: str
    op: str | None
    root: int | None
    dtype: str | None
    elements: int
    nbytes: int
    traits: int
    start: int
    end: int | None  # None while it is in flight
    line: str | None = None
    step: int = 0  # 0 where steps were not counted

    @property
    def group_name(self) -> str:
        return self.group.partition(":")[2]

    def describe(self) -> str:
        facts = [self.op] if self.op else []
        facts += [self.dtype, f"{self.elements} elements"] if self.dtype else []
        if self.root is not None:
            facts.append(f"{'root' if self.number else 'peer'} {self.root}")
        return f"{self.name}({', '.join(facts)})" + " [off]" * bool(self.traits & Trait.OFF)

    def signature(self) -> tuple[object, ...]:
        """What is the same on every rank of a correct program."""
        size = None if self.traits & Trait.UNEVEN else self.elements
        return self.name, self.op, self.root, self.dtype, size, self.traits & Trait.OFF


class Group(NamedTuple):
    key: str  # as `Entry.group`
    device: str  # that of the framework's own exchanges


class Names:
    """The groups and forms that a log's rows refer to."""

    def __init__(self) -> None:
        self.groups: list[Group] = []
        self.forms: list[Form] = []

    def entry(self, row: Sequence[int], clock_shift: int = 0) -> Entry:
        group, form, number, step, _, elements, nbytes, start, _, _, _, _, _, failed, end = row
        name, _, op, root, dtype, _, traits, line = self.forms[form]
        key, traits = self.groups[group].key, traits | _FAILED if failed else traits
        start, ended = start + clock_shift, end + clock_shift if end else None
        return Entry._make(
            (key, number, name, op, root, dtype, elements, nbytes, traits, start, ended, line, step)
        )
