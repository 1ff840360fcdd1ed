"""The operations that can be timed: the buffers of each, its call, and its right result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import Backend, P2POp, ReduceOp, irecv, isend


@dataclass(frozen=True)
class Case:
    """One line of the table."""

    collective: str
    dtype: str | None
    op: str | None
    root: int | None
    #: The largest buffer of a rank.
    bytes: int
    #: Elements in one rank's part of it.
    count: int

    @property
    def series(self) -> str:
        """What the cases that differ only in size are called."""
        root = None if self.root is None else f"root {self.root}"
        return ", ".join(filter(None, (self.collective, self.dtype, self.op, root)))


class Expected(NamedTuple):
    """`tensor` must hold the reduction, over `ranks`, of the part of their input at `part`."""

    tensor: Tensor
    ranks: Sequence[int]
    part: int = 0


class Prepared(NamedTuple):
    """A call with nothing left to look up. `input` is a row of parts of the case's count."""

    function: Callable[..., object]
    arguments: tuple[Any, ...]
    input: Tensor
    expected: list[Expected]


class Setting:
    """A case on one rank."""

    def __init__(self, group: Backend, case: Case) -> None:
        self.group, self.count, self.root = group, case.count, case.root or 0
        self.dtype: torch.dtype = getattr(torch, case.dtype or "uint8")
        self.op = ReduceOp[(case.op or "sum").upper()]
        self.is_root, self.ranks = group.rank == self.root, range(group.size)

    def buffer(self, parts: int = 1) -> Tensor:
        return torch.empty(parts * self.count, dtype=self.dtype, device=self.group.device)

    def from_each_rank(self, whole: Tensor, part: int = 0) -> list[Expected]:
        return [Expected(row, [rank], part) for rank, row in enumerate(whole.view(-1, self.count))]


def _all_reduce(s: Setting) -> Prepared:
    tensor = s.buffer()
    return Prepared(s.group.all_reduce, (tensor, s.op), tensor, [Expected(tensor, s.ranks)])


def _reduce(s: Setting) -> Prepared:
    tensor = s.buffer()
    expected = Expected(tensor, s.ranks if s.is_root else [s.group.rank])
    return Prepared(s.group.reduce, (tensor, s.root, s.op), tensor, [expected])


def _broadcast(s: Setting) -> Prepared:
    tensor = s.buffer()
    return Prepared(s.group.broadcast, (tensor, s.root), tensor, [Expected(tensor, [s.root])])


def _all_gather(s: Setting) -> Prepared:
    whole, part = s.buffer(s.group.size), s.buffer()
    return Prepared(s.group.all_gather_single, (whole, part), part, s.from_each_rank(whole))


def _reduce_scatter(s: Setting) -> Prepared:
    whole, part = s.buffer(s.group.size), s.buffer()
    expected = Expected(part, s.ranks, s.group.rank)
    return Prepared(s.group.reduce_scatter_single, (part, whole, s.op), whole, [expected])


def _all_to_all(s: Setting) -> Prepared:
    output, input = s.buffer(s.group.size), s.buffer(s.group.size)
    expected = s.from_each_rank(output, s.group.rank)
    return Prepared(s.group.all_to_all_single, (output, input), input, expected)


def _gather(s: Setting) -> Prepared:
    part = s.buffer()
    expected = s.from_each_rank(s.buffer(s.group.size)) if s.is_root else []
    outputs = [entry.tensor for entry in expected] or None
    return Prepared(s.group.gather, (part, outputs, s.root), part, expected)


def _scatter(s: Setting) -> Prepared:
    whole, part = s.buffer(s.group.size if s.is_root else 0), s.buffer()
    inputs = list(whole.split(s.count)) if s.is_root else None
    expected = Expected(part, [s.root], s.group.rank)
    return Prepared(s.group.scatter, (part, inputs, s.root), whole, [expected])


def _sendrecv(s: Setting) -> Prepared:
    """Each rank sends to the next in a ring."""
    group, output, input = s.group, s.buffer(), s.buffer()
    following, previous = (group.rank + 1) % group.size, (group.rank - 1) % group.size
    batch = [P2POp(isend, input, following, group), P2POp(irecv, output, previous, group)]

    def exchange() -> None:
        for work in group.batch_isend_irecv(batch):
            work.wait()

    return Prepared(exchange, (), input, [Expected(output, [previous])])


def _barrier(s: Setting) -> Prepared:
    return Prepared(s.group.barrier, (), s.buffer(0), [])


@dataclass(frozen=True)
class Collective:
    prepare: Callable[[Setting], Prepared]
    #: Bus bandwidth over algorithm bandwidth, for a number of ranks.
    bus_factor: Callable[[int], float] = lambda ranks: 1.0
    #: Whether the size covers one part per rank.
    divided: bool = False
    reduces: bool = False
    rooted: bool = False
    has_data: bool = True
    #: At most how many buffers of the size a rank holds.
    buffers: int = 2


def _others(ranks: int) -> float:
    return (ranks - 1) / ranks


COLLECTIVES = {
    "all_reduce": Collective(_all_reduce, lambda n: 2 * _others(n), reduces=True, buffers=1),
    "all_gather": Collective(_all_gather, _others, divided=True),
    "reduce_scatter": Collective(_reduce_scatter, _others, divided=True, reduces=True),
    "all_to_all": Collective(_all_to_all, _others, divided=True),
    "broadcast": Collective(_broadcast, rooted=True, buffers=1),
    "reduce": Collective(_reduce, reduces=True, rooted=True),
    "gather": Collective(_gather, _others, divided=True, rooted=True),
    "scatter": Collective(_scatter, _others, divided=True, rooted=True),
    "sendrecv": Collective(_sendrecv),
    "barrier": Collective(_barrier, has_data=False, buffers=0),
}
