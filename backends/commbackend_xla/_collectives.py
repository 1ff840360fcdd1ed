"""torch-xla's collectives on flat tensors of any dtype. Each builds one graph on every member."""

import functools
from collections.abc import Callable

import torch
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch import Tensor

from commbackend import ReduceOp

from ._replica_groups import Partition
from ._words import can_only_sum, fold_words, from_pairs, from_words, to_pairs, to_words

_NATIVE_OPS = {
    ReduceOp.SUM: xm.REDUCE_SUM,
    ReduceOp.AVG: xm.REDUCE_SUM,
    ReduceOp.PRODUCT: xm.REDUCE_MUL,
    ReduceOp.MIN: xm.REDUCE_MIN,
    ReduceOp.MAX: xm.REDUCE_MAX,
}
_BOOL_OPS = {
    **dict.fromkeys((ReduceOp.SUM, ReduceOp.BOR), ReduceOp.MAX),
    **dict.fromkeys((ReduceOp.PRODUCT, ReduceOp.BAND), ReduceOp.MIN),
}
_LOCAL_OPS: dict[ReduceOp, Callable[[Tensor, Tensor], Tensor]] = {
    ReduceOp.PRODUCT: torch.mul,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.MAX: torch.maximum,
}
_WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)

Reduce = Callable[[str, Tensor, float], Tensor]


class Collectives:
    def __init__(
        self, groups: Partition, size: int, rank: int, device: torch.device, pin_layout: bool
    ) -> None:
        """A flat operand has only one layout, but XLA wants all of a graph's pinned, or none."""
        self._groups, self._size, self._pin_layout = groups, size, pin_layout
        #: All but `all_reduce` want groups of one size.
        self.is_regular = all(len(group) == size for group in groups)
        self._reduces_bfloat16 = xr.device_type() != "CPU"
        # Data and not a constant, so that the members' graphs are the same.
        self._own_row = (torch.arange(size, device="cpu") == rank).view(size, 1).to(device)

    def all_reduce(self, input: Tensor, op: ReduceOp) -> Tensor:
        return self._reduce(input, op, self._all_reduce, self.all_gather)

    def reduce_scatter(self, input: Tensor, op: ReduceOp) -> Tensor:
        """For a regular group."""
        return self._reduce(input, op, self._reduce_scatter, self.all_to_all)

    # Data travels as integers. To order its collectives torch-xla adds a zero to each operand,
    # made from the last result: as floats, -0.0 would lose its sign, and an infinity would spread.

    def merge(self, input: Tensor) -> Tensor:
        """The one member's input that is not all zeros."""
        return from_words(self._all_reduce(xm.REDUCE_SUM, to_words(input), 1.0), input)

    def all_gather(self, input: Tensor) -> Tensor:
        words = to_words(input)
        if self.is_regular and not self._pin_layout:  # torch-xla pins no all-gather either
            rows = xm.all_gather(words, 0, self._groups, pin_layout=False)
        else:
            rows = torch.where(self._own_row, words, torch.zeros_like(words)).view(-1)
            rows = self._all_reduce(xm.REDUCE_SUM, rows, 1.0)
        return from_words(rows, input)

    def all_to_all(self, input: Tensor) -> Tensor:
        """For a regular group."""
        rows = xm.all_to_all(to_words(input), 0, 0, self._size, self._groups, self._pin_layout)
        return from_words(rows, input)

    def _reduce(
        self, input: Tensor, op: ReduceOp, reduce: Reduce, move: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """By XLA's `reduce` where that gives the right result, else by `move` and a local fold."""
        dtype = input.dtype
        if dtype.is_complex and op is ReduceOp.PRODUCT:
            return functools.reduce(torch.mul, move(input).chunk(self._size))
        if dtype.is_complex:
            return from_pairs(self._reduce(to_pairs(input), op, reduce, move))
        if dtype == torch.float64 and op is ReduceOp.AVG:  # torch-xla's scale has only 32 bits
            return reduce(xm.REDUCE_SUM, input, 1.0) / self._size
        if op in _LOCAL_OPS and can_only_sum(input):
            if dtype.is_floating_point:
                return functools.reduce(_LOCAL_OPS[op], move(input).chunk(self._size))
            return self._fold(input, op, move)
        if dtype.is_floating_point:
            native = dtype.itemsize >= 4 or (dtype == torch.bfloat16 and self._reduces_bfloat16)
            scale = 1 / self._size if op is ReduceOp.AVG else 1.0
            return reduce(_NATIVE_OPS[op], input if native else input.float(), scale).to(dtype)
        op = _BOOL_OPS.get(op, op) if dtype == torch.bool else op
        wraps = op in (ReduceOp.SUM, ReduceOp.PRODUCT)
        if wraps or (op in (ReduceOp.MIN, ReduceOp.MAX) and dtype not in _WIDE_UNSIGNED):
            return from_words(reduce(_NATIVE_OPS[op], to_words(input), 1.0), input)
        return self._fold(input, op, move)

    def _fold(self, input: Tensor, op: ReduceOp, move: Callable[[Tensor], Tensor]) -> Tensor:
        rows = move(to_words(input))
        return from_words(fold_words(rows, self._size, op, not input.dtype.is_signed), input)

    def _all_reduce(self, kind: str, input: Tensor, scale: float) -> Tensor:
        total: Tensor = xm.all_reduce(kind, input, scale, self._groups, self._pin_layout)
        return total

    def _reduce_scatter(self, kind: str, input: Tensor, scale: float) -> Tensor:
        # The next collective's zero is made from the first element, which must be finite.
        rows = torch.nn.functional.pad(input.view(self._size, -1), (1, 0)).view(-1)
        total: Tensor = xm.reduce_scatter(
            kind, rows, scale, 0, self._size, self._groups, pin_layout=self._pin_layout
        )
        return total[1:]
