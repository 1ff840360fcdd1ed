"""Gets a reduction's result from a transport that lacks its dtype or its reduce op."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.arithmetic import BOOL_AS_BYTES, ReduceOp
from .._base.dense import view_as
from .primitives import Primitives
from .transport import Transfer


class Reduction(NamedTuple):
    """Ask `engine` for `op` on the tensors seen as `dtype`, then divide the results if told to."""

    engine: Primitives
    dtype: torch.dtype
    op: ReduceOp
    divide: bool = False

    def views(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return [t if t.dtype == self.dtype else view_as(t, self.dtype) for t in tensors]

    def finish(self, results: Sequence[Tensor]) -> None:
        if self.divide:
            for result in results:
                result.div_(self.engine.size)


def plan_reduction(engine: Primitives, dtype: torch.dtype, op: ReduceOp) -> Reduction:
    """For a dtype and op that the engine cannot reduce."""
    if dtype == torch.bool and engine.can_reduce(torch.uint8, BOOL_AS_BYTES[op]):
        return Reduction(engine, torch.uint8, BOOL_AS_BYTES[op])
    real = dtype.to_real()
    if op is ReduceOp.SUM and engine.can_reduce(real, op):
        return Reduction(engine, real, op)
    # Not for narrower floats, whose sum can overflow where their mean does not.
    wide = real in (torch.float32, torch.float64)
    if op is ReduceOp.AVG and wide and engine.can_reduce(real, ReduceOp.SUM):
        return Reduction(engine, real, ReduceOp.SUM, divide=True)
    return Reduction(_MovesOnly(engine), dtype, op)


class _MovesOnly(Primitives):
    """An engine's data movement under the default reductions, which gather and reduce locally."""

    def __init__(self, engine: Primitives) -> None:
        self.rank, self.size, self._engine = engine.rank, engine.size, engine

    def can_move(self, dtype: torch.dtype) -> bool:
        return self._engine.can_move(dtype)

    def do_all_gather(self, output: Tensor, input: Tensor) -> None:
        self._engine.do_all_gather(output, input)

    def do_all_to_all_single(self, output: Tensor, input: Tensor) -> None:
        self._engine.do_all_to_all_single(output, input)

    def do_connect(self) -> None:
        """The engine is connected already."""

    def do_isend(self, tensor: Tensor, dst: int, tag: int) -> Transfer:
        return self._engine.do_isend(tensor, dst, tag)

    def do_irecv(self, tensor: Tensor, src: int | None, tag: int) -> Transfer:
        return self._engine.do_irecv(tensor, src, tag)
