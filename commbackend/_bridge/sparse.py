"""all_reduce of a sparse tensor, as DDP needs for sparse gradients."""

from typing import Any

import torch
from torch import Tensor

from .._arithmetic import ReduceOp, as_reduce_op, dtype_name
from .._backend import Backend
from .._checks import Checks
from .._objects import from_each_rank, require_same_call
from .never_off import never_off


def all_reduce_sparse(backend: Backend, tensor: Tensor, op: Any) -> None:
    """Gathers every rank's entries and adds them up. It blocks: their number decides the rest."""
    if as_reduce_op(op) is not ReduceOp.SUM:
        text = f"a sparse tensor takes SUM, not {as_reduce_op(op).name}"
        raise TypeError(Checks(backend, "all_reduce").problem(text))
    if backend._dispatcher.is_off("all_reduce"):
        return
    own = tensor.detach().coalesce()
    form = f"{dtype_name(own.dtype)}, shape {tuple(own.shape)}, {own.sparse_dim()} sparse dims"
    members = from_each_rank(backend, (f"all_reduce(sparse, {form})", own._nnz()))
    require_same_call(backend, [call for call, _ in members])
    counts = [count for _, count in members]

    def gather(rows: Tensor) -> Tensor:
        whole = rows.new_empty(sum(counts), *rows.shape[1:])
        never_off(backend).all_gather(whole.split(counts), rows)
        return whole

    indices, values = gather(own.indices().t()).t(), gather(own.values())
    total = torch.sparse_coo_tensor(indices, values, own.shape, check_invariants=False)
    with torch.no_grad():
        tensor.copy_(total.coalesce())
