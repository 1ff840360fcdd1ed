"""Cuts large tensors into chunks and packs small ones into buckets, to bound staging."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .torch_internals import copy_each

STAGING_BYTES = 8 << 20


def chunks(count: int, bytes_per_element: int, unit: int = 1) -> Iterator[slice]:
    """Covers `count` elements, in multiples of `unit`. An empty range is still one exchange."""
    step = max(1, STAGING_BYTES // bytes_per_element // unit) * unit
    return (slice(start, start + step) for start in range(0, max(count, 1), step))


def buckets(tensors: Sequence[Tensor]) -> Iterator[slice]:
    """Runs of neighbours that fit in the staging size. A larger tensor is a run of its own."""
    start = filled = 0
    for index, tensor in enumerate(tensors):
        if index > start and filled + tensor.nbytes > STAGING_BYTES:
            yield slice(start, index)
            start, filled = index, 0
        filled += tensor.nbytes
    if tensors:
        yield slice(start, len(tensors))


def join_rows(tensors: Sequence[Tensor], rows: int) -> Tensor:
    """One flat tensor whose r-th part holds the r-th part of every tensor."""
    if rows == 1:
        return torch.cat(list(tensors))
    return torch.cat([tensor.view(rows, tensor.numel() // rows) for tensor in tensors], 1).view(-1)


def split_rows(packed: Tensor, tensors: Sequence[Tensor], rows: int) -> None:
    """Undoes `join_rows`, into `tensors`."""
    widths = [tensor.numel() // rows for tensor in tensors]
    if rows > 1:
        packed = packed.view(rows, sum(widths))
        tensors = [tensor.view(rows, width) for tensor, width in zip(tensors, widths, strict=True)]
    parts = packed.split_with_sizes(widths, -1)
    if packed.is_cuda and copy_each:  # one launch, where the loop would make one for each tensor
        copy_each(list(tensors), parts)
        return
    for tensor, part in zip(tensors, parts, strict=True):
        tensor.copy_(part)
