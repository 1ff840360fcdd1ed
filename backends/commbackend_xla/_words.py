"""Arithmetic on bits, in XLA's own ops: torch's would leave the graph, or go through floats."""

import functools
from typing import Any

import torch
import torch_xla.core.xla_builder as xb
import torch_xla.runtime as xr
from torch import Tensor
from torch_xla.core.xla_op_registry import register

from commbackend import ReduceOp

_STAND_INS = {
    torch.bool: torch.uint8,
    torch.uint16: torch.int16,
    torch.uint32: torch.int32,
    torch.uint64: torch.int64,
}
_INTEGER_OF = {"f16": "s16", "bf16": "s16", "f32": "s32", "f64": "s64"}
_FOLDS = {"PRODUCT": "Mul", "MIN": "Min", "MAX": "Max", "BAND": "And", "BOR": "Or", "BXOR": "Xor"}


def to_words(tensor: Tensor) -> Tensor:
    """Integers that hold the same bits."""
    tensor = _real(tensor)
    if _is_two_floats(tensor):
        high = tensor.float()
        low = torch.where(high.isfinite(), tensor - high.double(), 0).float()
        tensor = torch.stack([high, low], 1).view(-1)
    if tensor.is_floating_point():
        return _bitcast(tensor, to=_INTEGER_OF[xb.tensor_shape(tensor).dtype])  # type: ignore[no-any-return]
    return tensor.to(_STAND_INS.get(tensor.dtype, tensor.dtype))


def from_words(words: Tensor, like: Tensor) -> Tensor:
    """Undoes `to_words(like)`, for any number of elements."""
    if _is_two_floats(_real(like)):
        high, low = _bitcast(words, to="f32").view(-1, 2).double().unbind(1)
        words = torch.where(low == 0, high, high + low)  # the sum would lose the sign of -0.0
    elif like.is_floating_point() or like.is_complex():
        # Not from the dtype: some devices hold float64 in 32 bits.
        words = _bitcast(words, to=xb.tensor_shape(_real(like)).dtype)
    return (from_pairs(words) if like.is_complex() else words).to(like.dtype)


def to_pairs(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor).reshape(-1)


def from_pairs(pairs: Tensor) -> Tensor:
    return torch.view_as_complex(pairs.view(-1, 2))


def fold_words(rows: Tensor, count: int, op: ReduceOp, is_unsigned: bool) -> Tensor:
    """Combines the `count` equal parts of `rows`."""
    return _fold(rows, count=count, op=op.name, is_unsigned=is_unsigned)  # type: ignore[no-any-return]


def emulates_float64() -> bool:
    """A TPU holds one as the sum of two float32, and so has no 64 bits to cast."""
    return bool(xr.device_type() == "TPU")


def can_only_sum(tensor: Tensor) -> bool:
    """A TPU splits 64-bit values in two, and XLA can then lower no other reduction among chips."""
    return tensor.itemsize == 8 and emulates_float64()


def _is_two_floats(tensor: Tensor) -> bool:
    return tensor.dtype == torch.float64 and emulates_float64()


def _real(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        return to_pairs(tensor)
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize == 1 else tensor


def _lower_fold(rows: Any, count: int, op: str, is_unsigned: bool) -> Any:
    word, width = rows.shape().dtype, rows.shape().sizes[0] // count
    if is_unsigned:
        rows = rows.bitcast(f"u{word[1:]}")
    parts = [rows.slice_in_dim(row * width, (row + 1) * width, 0) for row in range(count)]
    if op == "AVG":
        return _average(parts, "u64" if is_unsigned else "s64").cast(word)
    return functools.reduce(lambda a, b: xb.mkop(_FOLDS[op], (a.op, b.op)), parts).bitcast(word)


def _average(parts: list[Any], wide: str) -> Any:
    """The exact mean, truncated towards zero, even where the sum would overflow."""
    parts = [part.cast(wide) for part in parts]
    count, zero = (xb.Op.scalar(parts[0].builder(), n).cast(wide) for n in (len(parts), 0))
    rest = functools.reduce(xb.Op.__add__, [part % count for part in parts])
    mean = functools.reduce(xb.Op.__add__, [part / count for part in parts]) + rest / count
    rest = rest % count
    too_low, too_high = (mean < zero) & (rest > zero), (mean > zero) & (rest < zero)
    return mean + too_low.cast(wide) - too_high.cast(wide)


_bitcast = register("commbackend_bitcast", lambda values, to: values.bitcast(to))
_fold = register("commbackend_fold", _lower_fold)
