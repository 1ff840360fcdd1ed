"""What each reduce op means for each dtype, and that meaning computed locally."""

import contextlib
import enum
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import torch
import torch.distributed as dist


class ReduceOp(enum.Enum):
    """How a reduction combines the ranks' values. torch.distributed's own values work too."""

    SUM = 0
    AVG = 1
    PRODUCT = 2
    MIN = 3
    MAX = 4
    BAND = 5
    BOR = 6
    BXOR = 7

    __hash__ = object.__hash__  # an enum's own is written in Python, and tables here ask often


AnyReduceOp: TypeAlias = ReduceOp | dist.ReduceOp | dist.ReduceOp.RedOpType

_ARITHMETIC = (ReduceOp.SUM, ReduceOp.AVG, ReduceOp.PRODUCT)
_ORDERING = (ReduceOp.MIN, ReduceOp.MAX)
_SIGNED = (torch.int8, torch.int16, torch.int32, torch.int64)
_UNSIGNED = (torch.uint8, torch.uint16, torch.uint32, torch.uint64)
_SERIAL_ELEMENTS = 8192
_thread = threading.local()

# On bytes that hold 0 or 1, these ops give the boolean result.
BOOL_AS_BYTES = {
    **dict.fromkeys((ReduceOp.SUM, ReduceOp.MAX, ReduceOp.BOR), ReduceOp.MAX),
    **dict.fromkeys((ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.BAND), ReduceOp.MIN),
    ReduceOp.BXOR: ReduceOp.BXOR,
}
_COMBINE: dict[ReduceOp, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    ReduceOp.SUM: torch.add,
    ReduceOp.AVG: torch.add,
    ReduceOp.PRODUCT: torch.mul,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.MAX: torch.maximum,
    ReduceOp.BAND: torch.bitwise_and,
    ReduceOp.BOR: torch.bitwise_or,
    ReduceOp.BXOR: torch.bitwise_xor,
}


def as_reduce_op(op: Any) -> ReduceOp:
    if isinstance(op, ReduceOp):
        return op
    if type(op).__module__.startswith("torch."):
        name = getattr(getattr(op, "op", op), "name", "")
        if name in ReduceOp.__members__:
            return ReduceOp[name]
    raise TypeError(f"op must be a ReduceOp ({', '.join(ReduceOp.__members__)}), not {op!r}")


def premultiplier(op: Any) -> float | torch.Tensor | None:
    """The factor of torch's PREMUL_SUM, or None for any other op."""
    if type(op) is not dist.ReduceOp or op.op != dist.ReduceOp.PREMUL_SUM:
        return None
    return op.__getstate__()[1]  # type: ignore[index, no-any-return]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@functools.cache
def meaningful_ops(dtype: torch.dtype) -> tuple[ReduceOp, ...]:
    if dtype == torch.bool:
        return tuple(op for op in ReduceOp if op is not ReduceOp.AVG)
    if dtype in _SIGNED + _UNSIGNED:
        return tuple(ReduceOp)
    if dtype.is_complex:
        return _ARITHMETIC
    packed = dtype_name(dtype).endswith("_x2")
    return _ARITHMETIC + _ORDERING if dtype.is_floating_point and not packed else ()


_LEAST_NORMAL = sys.float_info.min


def flushes_denormals() -> bool:
    """Whether this thread does, as after `torch.set_flush_denormal(True)`."""
    return not _LEAST_NORMAL * 0.5


@contextlib.contextmanager
def keeping_denormals() -> Iterator[None]:
    """For a thread that flushes them: its peers may not, and every rank must get the same bits."""
    torch.set_flush_denormal(False)
    _thread.usually_flushes = True
    try:
        yield
    finally:
        _thread.usually_flushes = False
        torch.set_flush_denormal(True)


def reduce_locally(parts: Sequence[torch.Tensor], op: ReduceOp) -> torch.Tensor:
    """Combines one flat tensor per rank, in rank order. Narrow floats accumulate in float32."""
    if flushes_denormals():
        with keeping_denormals():
            return reduce_locally(parts, op)
    if not (getattr(_thread, "usually_flushes", False) and parts[0].is_cpu):
        return _reduce(parts, op)
    # torch's intra-op threads still flush denormals. Pieces this small stay on this thread.
    columns = zip(*(part.split(_SERIAL_ELEMENTS) for part in parts), strict=True)
    return torch.cat([_reduce(pieces, op) for pieces in columns])


def _reduce(parts: Sequence[torch.Tensor], op: ReduceOp) -> torch.Tensor:
    dtype = parts[0].dtype
    if dtype.is_floating_point or dtype.is_complex:
        wide = torch.complex64 if dtype.is_complex else torch.float32
        if dtype.itemsize < wide.itemsize:
            parts = [part.to(wide) for part in parts]
        if dtype.is_complex and op is not ReduceOp.PRODUCT:
            # By parts: torch's complex sum and quotient spread an infinity in one part as NaN.
            halves = _reduce([torch.view_as_real(part) for part in parts], op)
            return torch.view_as_complex(halves).to(dtype)
        total = functools.reduce(_COMBINE[op], parts)
        return (total / len(parts) if op is ReduceOp.AVG else total).to(dtype)
    if op is ReduceOp.AVG:
        return _integer_average(parts)
    if dtype in _UNSIGNED[1:]:
        # torch has no arithmetic on these. Signed arithmetic wraps to the same bits, and
        # flipping the top bit carries the unsigned order over.
        signed = _SIGNED[_UNSIGNED.index(dtype)]
        flip = torch.iinfo(signed).min if op in _ORDERING else 0
        return (_reduce([part.view(signed) ^ flip for part in parts], op) ^ flip).view(dtype)
    return functools.reduce(_COMBINE[op], parts)


def _integer_average(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    """The exact mean, truncated towards zero, even where the sum would overflow."""
    dtype, count = parts[0].dtype, len(parts)
    if dtype == torch.uint64:
        flip = torch.iinfo(torch.int64).min
        floor, _ = _floor_average([part.view(torch.int64) ^ flip for part in parts], count)
        return (floor ^ flip).view(dtype)
    floor, remainder = _floor_average([part.to(torch.int64) for part in parts], count)
    return (floor + ((floor < 0) & (remainder != 0))).to(dtype)


def _floor_average(parts: Sequence[torch.Tensor], count: int) -> tuple[torch.Tensor, torch.Tensor]:
    quotients = functools.reduce(torch.add, [part // count for part in parts])
    remainders = functools.reduce(torch.add, [part % count for part in parts])
    return quotients + remainders // count, remainders % count
