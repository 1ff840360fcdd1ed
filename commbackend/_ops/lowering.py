"""Gets a reduction's result from a transport that lacks its dtype or its reduce op."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.agreement import mismatch
from .._base.arithmetic import BOOL_AS_BYTES, ReduceOp
from .._base.dense import view_as
from .call import Call
from .primitives import Primitives, primitive
from .transport import Transfer


class Reduction(NamedTuple):
    """Ask `transport` for `op` on the tensors seen as `dtype`; then, if told to, divide."""

    transport: Primitives
    dtype: torch.dtype
    op: ReduceOp
    divide: bool = False

    def views(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return [t if t.dtype == self.dtype else view_as(t, self.dtype) for t in tensors]

    def finish(self, results: Sequence[Tensor]) -> None:
        if self.divide:
            for result in results:
                result.div_(self.transport.size)


def plan_reduction(transport: Primitives, dtype: torch.dtype, op: ReduceOp) -> Reduction:
    """For a dtype and op that the transport cannot reduce."""
    if dtype == torch.bool and transport.can_reduce(torch.uint8, BOOL_AS_BYTES[op]):
        return Reduction(transport, torch.uint8, BOOL_AS_BYTES[op])
    real = dtype.to_real()
    if op is ReduceOp.SUM and transport.can_reduce(real, op):
        return Reduction(transport, real, op)
    # Not for narrower floats, whose sum can overflow where their mean does not.
    wide = real in (torch.float32, torch.float64)
    if op is ReduceOp.AVG and wide and transport.can_reduce(real, ReduceOp.SUM):
        return Reduction(transport, real, ReduceOp.SUM, divide=True)
    return Reduction(_MovesOnly(transport), dtype, op)


def compare_before_lowering(call: Call) -> None:
    """Compares the users' calls, where the transport would see only bytes and could not."""
    transport, room = call.transport, 128
    own = f"{zlib.crc32(repr(call.signature()).encode()):08x}{call.describe()}".ljust(room)[:room]
    gathered = torch.empty(transport.size, room, dtype=torch.uint8, device="cpu")
    transport.do_all_gather(
        gathered.view(-1), torch.frombuffer(bytearray(own, "ascii"), dtype=torch.uint8)
    )
    calls = [bytes(row).decode(errors="replace").rstrip() for row in gathered.tolist()]
    if len({each[:8] for each in calls}) > 1:
        heading = f"a call on group {transport.group_name!r} differs between ranks"
        raise mismatch(heading, transport.ranks, [each[8:] for each in calls])


class _MovesOnly(Primitives):
    """A transport's data movement under the default reductions, which gather and reduce locally."""

    def __init__(self, transport: Primitives) -> None:
        self.rank, self.size, self._transport = transport.rank, transport.size, transport

    def can_move(self, dtype: torch.dtype) -> bool:
        return self._transport.can_move(dtype)

    def do_all_gather(self, output: Tensor, input: Tensor) -> None:
        self._transport.do_all_gather(output, input)

    def do_all_to_all_single(self, output: Tensor, input: Tensor) -> None:
        primitive(self._transport, "do_all_to_all_single")(output, input)

    def do_connect(self) -> None:
        """The transport is connected already."""

    def do_isend(self, tensor: Tensor, dst: int, tag: int) -> Transfer:
        return self._transport.do_isend(tensor, dst, tag)

    def do_irecv(self, tensor: Tensor, src: int | None, tag: int) -> Transfer:
        return self._transport.do_irecv(tensor, src, tag)
