"""Seeded inputs. Every rank draws the inputs of all ranks, and so knows what it should get."""

import math
import random

import torch
from torch import Tensor

from .._base.arithmetic import ReduceOp
from . import _reference as reference
from ._reference import Expected

# Longer tensors repeat, which keeps them cheap. A prime period still shows a misplaced chunk.
PERIOD = 2053

Shape = tuple[int, ...]


class Samples:
    """`odd_floats` allows NaN, infinities and any bit pattern, which only host memory must keep.

    For a `lossy` backend, floats are all of the order of 1.
    """

    def __init__(
        self, choices: random.Random, dtype: torch.dtype, odd_floats: bool, lossy: bool = False
    ) -> None:
        self._lossy = lossy
        self._choices, self._dtype, self._odd_floats = choices, dtype, odd_floats
        self._generator = torch.Generator().manual_seed(choices.getrandbits(63))

    def to_move(self, shape: Shape) -> Tensor:
        count, dtype = min(math.prod(shape), PERIOD), self._dtype
        if (dtype.is_floating_point or dtype.is_complex) and not self._odd_floats:
            return repeat(self._narrow(self._normal(1, count)[0]), shape)
        return repeat(self._bits(1, count)[0], shape)

    def to_reduce(self, shape: Shape, op: ReduceOp, ranks: int) -> tuple[Tensor, Expected]:
        """A row per rank, which `repeat` turns into its input, and the result."""
        count, dtype = min(math.prod(shape), PERIOD), self._dtype
        rounds_off = False
        if dtype.is_floating_point or dtype.is_complex:
            rounds_off = self._choices.random() < 0.4 or 2 / torch.finfo(dtype).eps < ranks
            rounds_off |= self._lossy
            wide = self._normal(ranks, count) if rounds_off else self._exact(ranks, count, op)
            if rounds_off and op is ReduceOp.PRODUCT:
                wide = 1 + wide / (2 * ranks)
            if self._odd_floats and not (dtype.is_complex and op is ReduceOp.PRODUCT):
                self._add_odd_floats(wide, op)
            rows = self._narrow(wide)
        else:
            rows = self._bits(ranks, count)
        values, slack = reference.reduce(rows, op, rounds_off)
        return rows, Expected(
            repeat(values, shape), None if slack is None else repeat(slack, shape)
        )

    def _integers(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high + 1, shape, generator=self._generator, device="cpu")

    def _bits(self, ranks: int, count: int) -> Tensor:
        if self._dtype == torch.bool:
            return self._integers(0, 1, ranks, count).bool()
        size = ranks * count * self._dtype.itemsize
        words = torch.empty(size // 8 + 1, dtype=torch.int64, device="cpu")
        words.random_(-(2**63), None, generator=self._generator)
        return words.view(torch.uint8)[:size].view(self._dtype).view(ranks, count)

    def _wide_shape(self, ranks: int, count: int) -> Shape:
        return (ranks, count, 2) if self._dtype.is_complex else (ranks, count)

    def _normal(self, ranks: int, count: int) -> Tensor:
        shape = self._wide_shape(ranks, count)
        return torch.randn(shape, dtype=torch.float64, generator=self._generator, device="cpu")

    def _exact(self, ranks: int, count: int, op: ReduceOp) -> Tensor:
        """Numbers whose sum or product is exact, in any order, in the dtype itself."""
        largest, shape = int(2 / torch.finfo(self._dtype).eps), self._wide_shape(ranks, count)
        if op is not ReduceOp.PRODUCT:
            return self._integers(-(largest // ranks), largest // ranks, *shape).double()
        if self._dtype.is_complex:
            factors = self._integers(-3, 3, *shape).double()
            factors[4:, :, 0], factors[4:, :, 1] = 0, 1
            return factors
        factors = 2.0 * self._integers(0, 1, *shape).double() - 1
        factors[:3] *= 2.0 ** self._integers(-1, 1, *factors[:3].shape)
        factors[self._choices.randrange(ranks)] *= self._integers(-largest, largest, count)
        return factors

    def _add_odd_floats(self, wide: Tensor, op: ReduceOp) -> None:
        has_infinity = self._dtype not in reference.BYTE_FLOATS
        odd = [math.nan, math.inf, -math.inf, -0.0] if has_infinity else [math.nan, -0.0]
        lots = self._integers(0, 12 * len(wide), *wide.shape)
        for lot, value in enumerate(odd):
            wide.masked_fill_(lots == lot, value)
        if has_infinity and op is not ReduceOp.AVG and wide.shape[1] > 4:  # an overflow
            wide[:, self._choices.randrange(wide.shape[1])] = torch.finfo(self._dtype).max

    def _narrow(self, wide: Tensor) -> Tensor:
        return (torch.view_as_complex(wide) if self._dtype.is_complex else wide).to(self._dtype)


def repeat(period: Tensor, shape: Shape) -> Tensor:
    count = math.prod(shape)
    if count > len(period):
        period = period.expand(count // len(period) + 1, -1).reshape(-1)
    return period[:count].view(shape)
