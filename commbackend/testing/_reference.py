"""The documented result of each reduction. It shares no code with the framework's arithmetic."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.arithmetic import ReduceOp

FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
BYTE_FLOATS = (torch.float8_e4m3fn, torch.float8_e5m2)
SIGNED = (torch.int8, torch.int16, torch.int32, torch.int64)
UNSIGNED = (torch.uint8, torch.uint16, torch.uint32, torch.uint64)
COMPLEX = (torch.complex64, torch.complex128)
DTYPES = (*FLOATS, *BYTE_FLOATS, *SIGNED, *UNSIGNED, torch.bool, *COMPLEX)

ORDERING = (ReduceOp.MIN, ReduceOp.MAX)
BITWISE = (ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR)
_LOW_HALF = 2**32 - 1


class Expected(NamedTuple):
    """Without `slack`, the very bits. With it, numbers that are at most that far off."""

    values: Tensor
    slack: Tensor | None = None


def reduce_ops(dtype: torch.dtype) -> list[ReduceOp]:
    """The ops that have a meaning for `dtype`."""
    meaningless: Sequence[ReduceOp] = ()
    if dtype == torch.bool:
        meaningless = (ReduceOp.AVG,)
    elif dtype.is_complex:
        meaningless = ORDERING + BITWISE
    elif dtype.is_floating_point:
        meaningless = BITWISE
    return [op for op in ReduceOp if op not in meaningless]


def widen(values: Tensor) -> Tensor:
    """Floats as float64, and a complex number as a last dim of two."""
    return (torch.view_as_real(values) if values.is_complex() else values).to(torch.float64)


def reduce(rows: Tensor, op: ReduceOp, rounds_off: bool) -> Expected:
    """Combines a row per rank. `rounds_off` says that the order of the terms can matter."""
    if rows.dtype == torch.bool:
        trues = rows.sum(0)
        if op is ReduceOp.BXOR:
            return Expected(trues % 2 == 1)
        needs_all = op in (ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.BAND)
        return Expected(trues == len(rows) if needs_all else trues > 0)
    if rows.dtype in SIGNED + UNSIGNED:
        return Expected(_integers(rows.to(torch.int64), op, rows.dtype in SIGNED).to(rows.dtype))
    return _floats(rows, op, rounds_off)


def _integers(rows: Tensor, op: ReduceOp, signed: bool) -> Tensor:
    """In wrapping 64-bit arithmetic, whose low bits are the result for a narrower type."""

    def less(a: Tensor, b: Tensor) -> Tensor:
        return a < b if signed else (a < b) ^ (a < 0) ^ (b < 0)

    if op is ReduceOp.AVG:  # long division, in two digits of 32 bits
        high = (rows >> 32 if signed else (rows >> 32) & _LOW_HALF).sum(0)
        low = (high % len(rows) << 32) + (rows & _LOW_HALF).sum(0)
        floor = (high // len(rows) << 32) + low // len(rows)
        return floor + ((floor < 0) & (low % len(rows) != 0) & signed)
    combine = {
        ReduceOp.SUM: lambda a, b: a + b,
        ReduceOp.PRODUCT: lambda a, b: a * b,
        ReduceOp.MIN: lambda a, b: a.where(less(a, b), b),
        ReduceOp.MAX: lambda a, b: b.where(less(a, b), a),
        ReduceOp.BAND: lambda a, b: a & b,
        ReduceOp.BOR: lambda a, b: a | b,
        ReduceOp.BXOR: lambda a, b: a ^ b,
    }[op]
    return functools.reduce(combine, rows.unbind())


def _floats(rows: Tensor, op: ReduceOp, rounds_off: bool) -> Expected:
    dtype, wide = rows.dtype, widen(rows)
    if op in ORDERING:
        result = wide.amin(0) if op is ReduceOp.MIN else wide.amax(0)
        scale = torch.zeros_like(result)
    elif op is ReduceOp.PRODUCT and dtype.is_complex:
        product = torch.view_as_complex(wide).prod(0)
        result, scale = torch.view_as_real(product), 3 * product.abs()[:, None].expand(-1, 2)
    elif op is ReduceOp.PRODUCT:
        result = wide.prod(0)
        scale = result.abs()
    else:
        divisor = len(rows) if op is ReduceOp.AVG else 1
        result, scale = wide.sum(0) / divisor, wide.abs().sum(0) / divisor
    limits = torch.finfo(dtype)
    slack = len(rows) * limits.eps * (scale.nan_to_num(0, 0) + limits.smallest_normal)
    if op in ORDERING or not (rounds_off or op is ReduceOp.AVG):
        slack = torch.zeros_like(slack)
    if dtype.is_complex:
        return Expected(torch.view_as_complex(result.contiguous()).to(dtype), slack.amax(-1))
    return Expected(result.to(dtype), slack)
