"""Collectives that return a new tensor, have gradients, and trace under `torch.compile`.

A gradient is that of the sum of all the ranks' losses, so every rank must run the backward pass.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ._api import operators
from ._api.operators import group_key, op_name
from ._api.world import GroupLike
from ._base.arithmetic import AnyReduceOp, ReduceOp

__all__ = ["all_gather", "all_reduce", "all_to_all", "broadcast", "reduce_scatter"]


def all_reduce(tensor: Tensor, op: AnyReduceOp = ReduceOp.SUM, group: GroupLike = None) -> Tensor:
    """The reduction of every rank's `tensor`."""
    return operators.all_reduce(tensor, op_name(op), group_key(group)[0])


def all_gather(tensor: Tensor, dim: int = 0, group: GroupLike = None) -> Tensor:
    """Every rank's `tensor`, joined on `dim` in rank order."""
    rows = torch.atleast_1d(tensor).movedim(dim, 0)
    return operators.all_gather(rows, *group_key(group)).movedim(0, dim)


def reduce_scatter(
    tensor: Tensor, op: AnyReduceOp = ReduceOp.SUM, dim: int = 0, group: GroupLike = None
) -> Tensor:
    """On rank r, the r-th of the equal parts along `dim` of the reduction of every `tensor`."""
    key, size = group_key(group)
    rows = torch.atleast_1d(tensor).movedim(dim, 0)
    if len(rows) % size:
        text = f"dim {dim} of shape {tuple(tensor.shape)} does not divide among {size} ranks"
        raise ValueError(f"reduce_scatter: {text}")
    return operators.reduce_scatter(rows, op_name(op), key, size).movedim(0, dim)


def all_to_all(
    tensor: Tensor,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    group: GroupLike = None,
) -> Tensor:
    """The rows that each rank sends here, in rank order. Rows are split evenly without sizes."""
    if (output_split_sizes is None) != (input_split_sizes is None):
        raise ValueError(
            "all_to_all: pass both output_split_sizes and input_split_sizes, or neither"
        )
    return operators.all_to_all(
        torch.atleast_1d(tensor), output_split_sizes, input_split_sizes, group_key(group)[0]
    )


def broadcast(tensor: Tensor, src: int, group: GroupLike = None) -> Tensor:
    """The `tensor` of global rank `src`. The other ranks' give only the shape and the dtype."""
    return operators.broadcast(tensor, src, group_key(group)[0])
