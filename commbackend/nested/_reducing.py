"""`reduce`, and the dtypes that its arithmetic needs."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from commbackend import ReduceOp
from commbackend.plugin import one_of

from .._api.world import GroupLike
from .._base.tree import Path, show_path
from ._buckets import BUCKET_BYTES, lanes, plan, unpack
from ._leaves import is_column, is_number, is_tensor_like
from ._pairing import Pairing, Rule
from ._peers import Peers, collective

_OPS = {
    "sum": ReduceOp.SUM,
    "mean": ReduceOp.SUM,
    "max": ReduceOp.MAX,
    "min": ReduceOp.MIN,
    "none": None,
}
# A list of numbers is reduced entry by entry.
_RULE = Rule(is_column=lambda value: is_column(value, lambda x: is_tensor_like(x) or is_number(x)))


@collective
@torch.no_grad()
def reduce(
    tensor: Any,
    reduction: str = "mean",
    scale: float = 1.0,
    *,
    group: GroupLike = None,
    weights_only: bool = False,
) -> Any:
    """New tensors that hold the ranks' sum, mean, max or min (or with "none", this rank's value).

    They are multiplied by `scale`. A mean or a scale makes integers floats of the default dtype.
    Python numbers are reduced too, and other leaves stay as they are.
    """
    try:
        reduction = one_of(*_OPS)(str(reduction))
    except ValueError as error:
        raise ValueError(f"reduction: {error}") from None
    peers, op, scale = Peers("reduce", group, weights_only), _OPS[reduction], float(scale)
    pairing = Pairing(peers, f"{reduction}, scale={scale}", tensor, _RULE)
    count = peers.size if reduction == "mean" else 1
    tensors, shapes = pairing.tensors, pairing.shapes[0]
    results: list[Any] = [None] * len(tensors)
    for lane in lanes(peers, tensors):
        wide, final = _dtypes(lane.dtype, op is ReduceOp.SUM, reduction == "mean" or scale != 1)
        # bfloat16 reaches as far as float32, so its sum needs headroom. A power of two is exact.
        headroom = 2 ** (peers.size - 1).bit_length() if _can_overflow(lane.dtype, op) else 1
        for leaf in lane.leaves:
            results[leaf] = torch.empty_like(tensors[leaf], dtype=final)
        for bucket in plan(lane, shapes, BUCKET_BYTES * lane.dtype.itemsize // wide.itemsize):
            flat = lane.pack(bucket.parts(tensors)).to(wide, copy=len(bucket.leaves) == 1)
            _rescale(flat, 1, headroom)
            if op:
                peers.all_reduce(flat, op)
            _rescale(flat, scale, count / headroom)
            unpack(flat.to(final), bucket.parts(results))
    numbers = _reduce_numbers(peers, pairing, op)
    return pairing.rebuild(
        results, {path: _scale(x, scale, reduction, count) for path, x in numbers}
    )


def _reduce_numbers(
    peers: Peers, pairing: Pairing, op: ReduceOp | None
) -> Iterator[tuple[Path, Any]]:
    """In Python and in rank order, so that they are exact, and an int can meet a float."""
    own = {path: leaf for path, leaf in pairing.others.items() if is_number(leaf)}
    shared = peers.share(own) if pairing.others else []
    for path in dict.fromkeys(path for of_rank in shared for path in of_rank):
        values = [of_rank.get(path) for of_rank in shared]
        if any(value is None for value in values):
            shown = ["no number" if value is None else "a number" for value in values]
            raise peers.mismatch(f"the ranks differ at {show_path(path)}", shown)
        if op in (ReduceOp.MAX, ReduceOp.MIN):
            pick = max if op is ReduceOp.MAX else min
            yield path, next((value for value in values if value != value), pick(values))
        else:
            yield path, sum(values) if op else own[path]


def _scale(number: Any, scale: float, reduction: str, count: int) -> Any:
    number = number / count if reduction == "mean" else number
    return number if scale == 1 else number * scale


def _dtypes(dtype: torch.dtype, sums: bool, scales: bool) -> tuple[torch.dtype, torch.dtype]:
    """The dtype to compute in, and the result's."""
    if not (dtype.is_floating_point or dtype.is_complex):
        return (torch.float64, torch.get_default_dtype()) if scales else (dtype, dtype)
    single = torch.complex64 if dtype.is_complex else torch.float32
    return single if dtype.itemsize < single.itemsize and (sums or scales) else dtype, dtype


def _can_overflow(dtype: torch.dtype, op: ReduceOp | None) -> bool:
    return dtype is torch.bfloat16 and op is ReduceOp.SUM


def _rescale(flat: Tensor, factor: float, divisor: float) -> None:
    if divisor != 1:
        flat.div_(divisor)
    if factor != 1:
        flat.mul_(factor)
