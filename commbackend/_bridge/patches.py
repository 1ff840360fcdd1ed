"""The few parts of torch.distributed that go around a process group written in Python.

They are mended once a bridge group exists, and do for every other group what they did before.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d

from .group import BridgeGroup


def replace(name: str, function: Callable[..., Any]) -> None:
    setattr(dist, name, function)
    setattr(c10d, name, function)


@functools.cache
def install() -> object:
    """Returns what must stay alive."""
    _serve_monitored_barrier()
    _serve_batches()
    _keep_join_handles()
    library = torch.library.Library("_c10d_functional", "IMPL")
    library.impl("all_gather_into_tensor_out", _all_gather_into, "CPU")
    return library


def _serve_monitored_barrier() -> None:
    """torch's insists on a backend named gloo."""
    original = dist.monitored_barrier

    @functools.wraps(original)
    def monitored_barrier(
        group: Any = None, timeout: Any = None, wait_all_ranks: bool = False
    ) -> Any:
        if isinstance(ours := group or dist.group.WORLD, BridgeGroup):
            return ours.monitored_barrier(timeout, wait_all_ranks)
        return original(group, timeout, wait_all_ranks)

    replace("monitored_barrier", monitored_barrier)


def _serve_batches() -> None:
    """torch's would start the transfers one by one, on which NCCL can deadlock."""
    original = dist.batch_isend_irecv

    @functools.wraps(original)
    def batch_isend_irecv(p2p_op_list: Any) -> Any:
        c10d._check_p2p_op_list(p2p_op_list)
        ours = p2p_op_list[0].group or dist.group.WORLD
        if isinstance(ours, BridgeGroup) and not torch.compiler.is_compiling():
            batch = [_with_real_view(op) for op in p2p_op_list]
            return [ours._handle(work) for work in ours.backend.batch_isend_irecv(batch)]
        return original(p2p_op_list)

    replace("batch_isend_irecv", batch_isend_irecv)


def _with_real_view(op: Any) -> Any:
    """As torch's `isend` and `irecv` pass a complex tensor on, and the peer may be using those."""
    if not op.tensor.is_complex():
        return op
    return dist.P2POp(op.op, torch.view_as_real(op.tensor), op.peer, op.group, op.tag)


def _keep_join_handles() -> None:
    """Under `join`, DDP keeps only the C++ half of a handle, whose `wait` alone never returns."""
    original = dist.Reducer._set_forward_pass_work_handle
    handles: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def set_handle(reducer: Any, work: Any, *args: Any, **kwargs: Any) -> None:
        original(reducer, work, *args, **kwargs)
        handles[reducer] = work

    dist.Reducer._set_forward_pass_work_handle = set_handle  # type: ignore[method-assign, assignment]


def _all_gather_into(input: Tensor, group_size: int, group_name: Any, *, out: Tensor) -> Tensor:
    """What compiled code calls to gather into a buffer of its own."""
    named = isinstance(group_name, str)  # newer releases can pass the group itself
    group = c10d._resolve_process_group(group_name) if named else group_name
    work = group._allgather_base(out, input.contiguous())
    if isinstance(group, BridgeGroup):
        work.wait()
    else:
        torch._C._distributed_c10d._register_work(out, work)
    return out
