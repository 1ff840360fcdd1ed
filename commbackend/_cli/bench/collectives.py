"""The operations that can be timed: the buffers of each, its call, and its right result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ... import Backend, P2POp, ReduceOp

BLOCK_CALLS = 16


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

    def __init__(self, group: Backend, case: Case, through_torch: bool = False) -> None:
        #: The world's methods and torch's functions take the same arguments.
        self.api: Any = dist if through_torch else group
        self.group, self.count, self.root = group, case.count, case.root or 0
        self.dtype: torch.dtype = getattr(torch, case.dtype or "uint8")
        self.op = ReduceOp[(case.op or "sum").upper()]
        self.api_op = getattr(dist.ReduceOp, self.op.name) if through_torch else self.op
        self.is_root, self.ranks = group.rank == self.root, range(group.size)

    def buffer(self, parts: int = 1) -> Tensor:
        return torch.empty(parts * self.count, dtype=self.dtype, device=self.group.device)

    def from_each_rank(self, whole: Tensor, part: int = 0) -> list[Expected]:
        return [Expected(row, [rank], part) for rank, row in enumerate(whole.view(-1, self.count))]


def _all_reduce(s: Setting) -> Prepared:
    tensor = s.buffer()
    return Prepared(s.api.all_reduce, (tensor, s.api_op), tensor, [Expected(tensor, s.ranks)])


def _reduce(s: Setting) -> Prepared:
    tensor = s.buffer()
    expected = Expected(tensor, s.ranks if s.is_root else [s.group.rank])
    return Prepared(s.api.reduce, (tensor, s.root, s.api_op), tensor, [expected])


def _broadcast(s: Setting) -> Prepared:
    tensor = s.buffer()
    return Prepared(s.api.broadcast, (tensor, s.root), tensor, [Expected(tensor, [s.root])])


def _all_gather(s: Setting) -> Prepared:
    gather = getattr(s.api, "all_gather_single", s.api.all_gather_into_tensor)
    whole, part = s.buffer(s.group.size), s.buffer()
    return Prepared(gather, (whole, part), part, s.from_each_rank(whole))


def _reduce_scatter(s: Setting) -> Prepared:
    scatter = getattr(s.api, "reduce_scatter_single", s.api.reduce_scatter_tensor)
    whole, part = s.buffer(s.group.size), s.buffer()
    expected = Expected(part, s.ranks, s.group.rank)
    return Prepared(scatter, (part, whole, s.api_op), whole, [expected])


def _all_to_all(s: Setting) -> Prepared:
    output, input = s.buffer(s.group.size), s.buffer(s.group.size)
    expected = s.from_each_rank(output, s.group.rank)
    return Prepared(s.api.all_to_all_single, (output, input), input, expected)


def _gather(s: Setting) -> Prepared:
    part = s.buffer()
    expected = s.from_each_rank(s.buffer(s.group.size)) if s.is_root else []
    outputs = [entry.tensor for entry in expected] or None
    return Prepared(s.api.gather, (part, outputs, s.root), part, expected)


def _scatter(s: Setting) -> Prepared:
    whole, part = s.buffer(s.group.size if s.is_root else 0), s.buffer()
    inputs = list(whole.split(s.count)) if s.is_root else None
    expected = Expected(part, [s.root], s.group.rank)
    return Prepared(s.api.scatter, (part, inputs, s.root), whole, [expected])


def _sendrecv(s: Setting) -> Prepared:
    """Each rank sends to the next in a ring."""
    group, output, input = s.group, s.buffer(), s.buffer()
    following, previous = (group.rank + 1) % group.size, (group.rank - 1) % group.size
    api, entry = s.api, dist.P2POp if s.api is dist else P2POp
    batch = [entry(api.isend, input, following), entry(api.irecv, output, previous)]

    def exchange() -> None:
        for work in api.batch_isend_irecv(batch):
            work.wait()

    return Prepared(exchange, (), input, [Expected(output, [previous])])


def _ping_pong(s: Setting) -> Prepared:
    """A blocking send and its answer, in pairs. A rank without a partner sits out."""
    output, input, peer = s.buffer(), s.buffer(), s.group.rank ^ 1
    steps = [(s.api.send, input), (s.api.recv, output)][:: -1 if s.group.rank % 2 else 1]
    paired = peer < s.group.size

    def exchange() -> None:
        for step, tensor in steps if paired else ():
            step(tensor, peer)

    return Prepared(exchange, (), input, [Expected(output, [peer])] * paired)


def _all_reduce_async(s: Setting) -> Prepared:
    tensor, start, op = s.buffer(), s.api.all_reduce, s.api_op
    expected = [Expected(tensor, s.ranks)]
    return Prepared(lambda: start(tensor, op, async_op=True).wait(), (), tensor, expected)


def _all_reduce_block(s: Setting) -> Prepared:
    tensor, all_reduce, op = s.buffer(), s.api.all_reduce, s.api_op
    parts = tensor.chunk(BLOCK_CALLS)
    manager = getattr(s.api, "coalescing_manager", None) or s.api._coalescing_manager

    def block() -> None:
        with manager():
            for part in parts:
                all_reduce(part, op)

    return Prepared(block, (), tensor, [Expected(tensor, s.ranks)])


def _all_gather_list(s: Setting) -> Prepared:
    part, expected = s.buffer(), [Expected(s.buffer(), [rank]) for rank in s.ranks]
    return Prepared(s.api.all_gather, ([each.tensor for each in expected], part), part, expected)


def _reduce_scatter_list(s: Setting) -> Prepared:
    whole, part = s.buffer(s.group.size), s.buffer()
    arguments = (part, list(whole.split(s.count)), s.api_op)
    return Prepared(s.api.reduce_scatter, arguments, whole, [Expected(part, s.ranks, s.group.rank)])


def _all_to_all_uneven(s: Setting) -> Prepared:
    """Each rank gives its own part to the next as well."""
    rank, size = s.group.rank, s.group.size
    parts = [[1 + (j == (i + 1) % size) - (j == i) for j in s.ranks] for i in s.ranks]
    origins = [(i, sum(parts[i][:rank]) + k) for i in s.ranks for k in range(parts[i][rank])]
    output, input = s.buffer(size), s.buffer(size)
    splits = [row[rank] * s.count for row in parts], [n * s.count for n in parts[rank]]
    rows = zip(output.split(s.count), origins, strict=True)
    expected = [Expected(row, [sender], part) for row, (sender, part) in rows]
    return Prepared(s.api.all_to_all_single, (output, input, *splits), input, expected)


def _all_gather_object(s: Setting) -> Prepared:
    metrics = {"rank": s.group.rank, "loss": 0.25, "step": 1000}
    return Prepared(s.api.all_gather_object, ([None] * s.group.size, metrics), s.buffer(0), [])


def _barrier(s: Setting) -> Prepared:
    return Prepared(s.api.barrier, (), s.buffer(0), [])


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


def _twice_others(ranks: int) -> float:
    return 2 * _others(ranks)


COLLECTIVES = {
    "all_reduce": Collective(_all_reduce, _twice_others, reduces=True, buffers=1),
    "all_gather": Collective(_all_gather, _others, divided=True),
    "reduce_scatter": Collective(_reduce_scatter, _others, divided=True, reduces=True),
    "all_to_all": Collective(_all_to_all, _others, divided=True),
    "broadcast": Collective(_broadcast, rooted=True, buffers=1),
    "reduce": Collective(_reduce, reduces=True, rooted=True),
    "gather": Collective(_gather, _others, divided=True, rooted=True),
    "scatter": Collective(_scatter, _others, divided=True, rooted=True),
    "sendrecv": Collective(_sendrecv),
    "barrier": Collective(_barrier, has_data=False, buffers=0),
    "all_reduce_async": Collective(_all_reduce_async, _twice_others, reduces=True, buffers=1),
    "all_reduce_block": Collective(_all_reduce_block, _twice_others, reduces=True, buffers=1),
    "all_gather_list": Collective(_all_gather_list, _others, divided=True),
    "reduce_scatter_list": Collective(_reduce_scatter_list, _others, divided=True, reduces=True),
    "all_to_all_uneven": Collective(_all_to_all_uneven, _others, divided=True),
    "ping_pong": Collective(_ping_pong, lambda n: 2.0),
    "all_gather_object": Collective(_all_gather_object, has_data=False, buffers=0),
}
