"""The call forms that only Gloo has: sparse tensors, and several tensors from each rank.

Each is made of our own calls, and blocks.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._base.agreement import require_same_call
from .._base.arithmetic import ReduceOp, as_reduce_op, dtype_name, reduce_locally
from .._group.backend import Backend
from .._group.objects import from_each_rank
from .._group.state import state_of
from .._ops.call import Tensors


def all_reduce_sparse(backend: Backend, tensor: Tensor, op: Any) -> None:
    """Gathers every rank's entries and adds them up."""
    state = state_of(backend)
    if as_reduce_op(op) is not ReduceOp.SUM:
        text = f"a sparse tensor takes SUM, not {as_reduce_op(op).name}"
        raise TypeError(state.checks["all_reduce"].problem(text))
    if "all_reduce" in state.off:
        return
    own = tensor.detach().coalesce()
    form = f"{dtype_name(own.dtype)}, shape {tuple(own.shape)}, {own.sparse_dim()} sparse dims"
    members = from_each_rank(backend, (f"all_reduce(sparse, {form})", len(own.values())))
    require_same_call(backend.group_name, backend.ranks, [call for call, _ in members])
    counts = [count for _, count in members]

    def gather(rows: Tensor) -> Tensor:
        whole = rows.new_empty(sum(counts), *rows.shape[1:])
        state.run_internal(state.check("all_gather", whole.split(counts), rows, False))
        return whole

    indices, values = gather(own.indices().t()).t(), gather(own.values())
    total = torch.sparse_coo_tensor(indices, values, own.shape, check_invariants=False)
    _copy_to_each([tensor], total.coalesce())


def all_reduce_several(backend: Backend, tensors: Tensors, op: Any) -> None:
    """Each tensor counts as a rank of its own."""
    total = reduce_locally([tensor.detach() for tensor in tensors], as_reduce_op(op))
    if total.is_sparse:
        all_reduce_sparse(backend, total, op)
    else:
        backend.all_reduce(total, op)
    _copy_to_each(tensors, total)


def broadcast_several(backend: Backend, tensors: Tensors, root: int, index: int) -> None:
    backend.broadcast(tensors[index], group_src=root)
    _copy_to_each(tensors, tensors[index])


def all_gather_several(backend: Backend, output_lists: Sequence[Tensors], inputs: Tensors) -> None:
    """Each list gets rank 0's inputs, then rank 1's, and so on."""
    first, *others = output_lists
    for index, input in enumerate(inputs):
        backend.all_gather(first[index :: len(inputs)], input)
    for source, *targets in zip(first, *others, strict=True):
        _copy_to_each(targets, source)


@torch.no_grad()
def _copy_to_each(targets: Tensors, source: Tensor) -> None:
    for target in targets:
        target.copy_(source)
