"""Counts a call's wrong elements, with inputs whose reduction is exact in any order."""

import torch
from torch import Tensor

from ... import ReduceOp
from ..._base.arithmetic import reduce_locally
from .collectives import Prepared, Setting

# Inputs repeat with this period. It is prime, so a chunk that lands in the wrong place shows.
_PERIOD = 16381


def count_wrong(setting: Setting, call: Prepared, seed: int) -> int:
    """Makes the call once, with every rank, and gives the wrong elements on this one."""

    def values(rank: int, part: int) -> Tensor:
        size, length = setting.group.size, min(setting.count, _PERIOD)
        return pattern(setting.dtype, setting.op, length, rank, size, seed * size + part)

    for expected in call.expected:
        expected.tensor.view(torch.uint8).fill_(255)  # NaN, -1 or the largest: never a result
    if call.input.numel():
        for part, tensor in enumerate(call.input.split(setting.count)):
            period = values(setting.group.rank, part).to(tensor.device)
            for block in tensor.split(_PERIOD):
                block.copy_(period[: len(block)])
    call.function(*call.arguments)
    wrong = 0
    for tensor, ranks, part in call.expected:
        parts = [values(rank, part) for rank in ranks]
        right = reduce_locally(parts, setting.op) if len(parts) > 1 else parts[0]
        for block in tensor.cpu().split(_PERIOD):
            wrong += _differences(block, right[: len(block)], setting.op)
    return wrong


def pattern(
    dtype: torch.dtype, op: ReduceOp, length: int, rank: int, size: int, seed: int
) -> Tensor:
    """Whole numbers for one rank, of which `dtype` holds every partial result exactly."""
    generator = torch.Generator().manual_seed(seed * size + rank)
    turn = (torch.arange(length) + rank) % size

    def up_to(largest: int, least: int = 1) -> Tensor:
        return torch.randint(least, largest + 1, (length,), generator=generator)

    if dtype == torch.bool:
        return up_to(1, least=0).bool()
    limit = _exact_limit(dtype)
    if op in (ReduceOp.SUM, ReduceOp.AVG):
        adders = min(size, limit)  # with more ranks than that, they take turns to add zero
        return (up_to(limit // adders) * (turn < adders)).to(dtype)
    if op is ReduceOp.PRODUCT:
        return torch.where(turn == 0, up_to(limit // 2), 1 + (turn == 1)).to(dtype)
    return up_to(limit).to(dtype)


def _exact_limit(dtype: torch.dtype) -> int:
    if dtype.is_floating_point or dtype.is_complex:
        return min(int(1 / torch.finfo(dtype).eps), 2**24)
    return min(torch.iinfo(dtype).max // 2, 2**24)


def _differences(got: Tensor, right: Tensor, op: ReduceOp) -> int:
    dtype = got.dtype
    if dtype == torch.bool:
        return int((got.view(torch.uint8) != right.view(torch.uint8)).sum())
    # An average is the one result that is rounded, and vendors divide at different steps.
    rounded = op is ReduceOp.AVG and (dtype.is_floating_point or dtype.is_complex)
    tolerance = 2 * torch.finfo(dtype).eps if rounded else 0.0
    wide = torch.complex128 if dtype.is_complex else torch.float64
    got, right = got.to(wide), right.to(wide)
    close = (got - right).abs() <= tolerance * right.abs() if rounded else got == right
    return len(got) - int(close.sum())
