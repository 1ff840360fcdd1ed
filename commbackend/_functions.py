"""The module functions: each is the `Backend` method of its name, on `group` or on the world.

Those with a shortcut try the world's first: for a small tensor, two more Python calls would cost as
much as the exchange. It goes by way of a local name, since `a.b()` is slow unless `b` is a method.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from ._backend import SUM, Backend
from ._session import ProcessSwitches, current, process
from ._transfers import P2POp
from ._values import Timeout
from ._work import Work
from ._world import resolve


def all_reduce(
    tensor: Tensor, op: Any = SUM, group: Any = None, async_op: bool = False
) -> Work | None:
    """Reduces `tensor` across the ranks, in place."""
    shortcut = process.shortcuts.all_reduce
    if group is None and not async_op and shortcut(tensor, op):
        return None
    return resolve(group).all_reduce(tensor, op, async_op)


def inference_all_reduce(tensor: Tensor, op: Any = SUM, group: Any = None) -> None:
    """The blocking, lowest-latency form of `all_reduce`."""
    shortcut = process.shortcuts.all_reduce
    if group is None and shortcut(tensor, op):
        return
    resolve(group).inference_all_reduce(tensor, op)


def all_reduce_coalesced(
    tensors: Sequence[Tensor], op: Any = SUM, group: Any = None, async_op: bool = False
) -> Work | None:
    """`all_reduce` of each tensor, in as few exchanges as their dtypes and sizes allow."""
    return resolve(group).all_reduce_coalesced(tensors, op, async_op)


def reduce(
    tensor: Tensor,
    dst: int | None = None,
    op: Any = SUM,
    group: Any = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> Work | None:
    """Reduces into the destination's `tensor`, and leaves the other ranks' alone."""
    return resolve(group).reduce(tensor, dst, op, async_op, group_dst)


def broadcast(
    tensor: Tensor,
    src: int | None = None,
    group: Any = None,
    async_op: bool = False,
    group_src: int | None = None,
) -> Work | None:
    """Fills `tensor` with the source's."""
    shortcut = process.shortcuts.broadcast
    if group is None and not async_op and group_src is None and shortcut(tensor, src):
        return None
    return resolve(group).broadcast(tensor, src, async_op, group_src)


def gather(
    tensor: Tensor,
    gather_list: Sequence[Tensor] | None = None,
    dst: int | None = None,
    group: Any = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> Work | None:
    """Fills the destination's `gather_list` with every rank's `tensor`."""
    return resolve(group).gather(tensor, gather_list, dst, async_op, group_dst)


def scatter(
    tensor: Tensor,
    scatter_list: Sequence[Tensor] | None = None,
    src: int | None = None,
    group: Any = None,
    async_op: bool = False,
    group_src: int | None = None,
) -> Work | None:
    """Fills `tensor` with this rank's entry of the source's `scatter_list`."""
    return resolve(group).scatter(tensor, scatter_list, src, async_op, group_src)


def all_gather(
    tensor_list: Sequence[Tensor], tensor: Tensor, group: Any = None, async_op: bool = False
) -> Work | None:
    """Fills `tensor_list` with every rank's `tensor`. Their sizes can differ."""
    return resolve(group).all_gather(tensor_list, tensor, async_op)


def all_gather_single(
    output_tensor: Tensor, input_tensor: Tensor, group: Any = None, async_op: bool = False
) -> Work | None:
    """Fills `output_tensor` with every rank's input, joined on dim 0 or stacked."""
    shortcut = process.shortcuts.all_gather_single
    if group is None and not async_op and shortcut(output_tensor, input_tensor):
        return None
    return resolve(group).all_gather_single(output_tensor, input_tensor, async_op)


def all_gather_coalesced(
    output_tensor_lists: Sequence[Tensor],
    input_tensor_list: Sequence[Tensor],
    group: Any = None,
    async_op: bool = False,
) -> Work | None:
    """`all_gather_single` of each input into the output at the same position."""
    return resolve(group).all_gather_coalesced(output_tensor_lists, input_tensor_list, async_op)


def reduce_scatter(
    output: Tensor,
    input_list: Sequence[Tensor],
    op: Any = SUM,
    group: Any = None,
    async_op: bool = False,
) -> Work | None:
    """Fills rank r's `output` with the reduction of every rank's `input_list[r]`."""
    return resolve(group).reduce_scatter(output, input_list, op, async_op)


def reduce_scatter_single(
    output: Tensor, input: Tensor, op: Any = SUM, group: Any = None, async_op: bool = False
) -> Work | None:
    """Fills rank r's `output` with the r-th part of the reduction of `input`."""
    shortcut = process.shortcuts.reduce_scatter_single
    if group is None and not async_op and shortcut(output, input, op):
        return None
    return resolve(group).reduce_scatter_single(output, input, op, async_op)


def reduce_scatter_coalesced(
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    op: Any = SUM,
    group: Any = None,
    async_op: bool = False,
) -> Work | None:
    """`reduce_scatter_single` of each input into the output at the same position."""
    return resolve(group).reduce_scatter_coalesced(outputs, inputs, op, async_op)


def all_to_all(
    output_tensor_list: Sequence[Tensor],
    input_tensor_list: Sequence[Tensor],
    group: Any = None,
    async_op: bool = False,
) -> Work | None:
    """Sends `input_tensor_list[r]` to rank r, and fills `output_tensor_list[r]` from it."""
    return resolve(group).all_to_all(output_tensor_list, input_tensor_list, async_op)


def all_to_all_single(
    output: Tensor,
    input: Tensor,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    group: Any = None,
    async_op: bool = False,
) -> Work | None:
    """`all_to_all` between the rows of two tensors, split evenly unless sizes are given."""
    shortcut = process.shortcuts.all_to_all_single
    even = output_split_sizes is None and input_split_sizes is None
    if group is None and not async_op and even and shortcut(output, input):
        return None
    return resolve(group).all_to_all_single(
        output, input, output_split_sizes, input_split_sizes, async_op
    )


def barrier(
    group: Any = None,
    async_op: bool = False,
    device_ids: Sequence[int] | None = None,
    timeout: Timeout | None = None,
) -> Work | None:
    """Waits for every rank. `device_ids` is not needed: a rank is bound to its device."""
    return resolve(group).barrier(async_op, device_ids, timeout)


def monitored_barrier(
    group: Any = None, timeout: Timeout | None = None, wait_all_ranks: bool = False
) -> None:
    """A barrier with its own timeout, whose error always names every rank that is missing."""
    resolve(group).monitored_barrier(timeout, wait_all_ranks)


def send(
    tensor: Tensor,
    dst: int | None = None,
    group: Any = None,
    tag: int = 0,
    group_dst: int | None = None,
) -> None:
    """Sends `tensor`. It can block until the matching receive has been called."""
    resolve(group).send(tensor, dst, tag, group_dst)


def recv(
    tensor: Tensor,
    src: int | None = None,
    group: Any = None,
    tag: int = 0,
    group_src: int | None = None,
) -> int:
    """Fills `tensor` from `src`, or from any rank, and returns the sender's global rank."""
    return resolve(group).recv(tensor, src, tag, group_src)


def isend(
    tensor: Tensor,
    dst: int | None = None,
    group: Any = None,
    tag: int = 0,
    group_dst: int | None = None,
) -> Work:
    """Starts a `send`."""
    return resolve(group).isend(tensor, dst, tag, group_dst)


def irecv(
    tensor: Tensor,
    src: int | None = None,
    group: Any = None,
    tag: int = 0,
    group_src: int | None = None,
) -> Work:
    """Starts a `recv`. Once it is done, the handle's `source_rank()` is the sender."""
    return resolve(group).irecv(tensor, src, tag, group_src)


def broadcast_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: Any = None,
    device: torch.device | None = None,
    group_src: int | None = None,
) -> None:
    """Replaces the entries of `object_list` with the source's. `device` is not needed."""
    resolve(group).broadcast_object_list(object_list, src, device, group_src)


def all_gather_object(object_list: list[Any], obj: Any, group: Any = None) -> None:
    """Fills `object_list` with every rank's `obj`."""
    resolve(group).all_gather_object(object_list, obj)


def gather_object(
    obj: Any,
    object_gather_list: list[Any] | None = None,
    dst: int | None = None,
    group: Any = None,
    group_dst: int | None = None,
) -> None:
    """Fills the destination's `object_gather_list` with every rank's `obj`."""
    resolve(group).gather_object(obj, object_gather_list, dst, group_dst)


def scatter_object_list(
    scatter_object_output_list: list[Any],
    scatter_object_input_list: Sequence[Any] | None = None,
    src: int | None = None,
    group: Any = None,
    group_src: int | None = None,
) -> None:
    """Puts this rank's entry of the source's input list first in the output list."""
    resolve(group).scatter_object_list(
        scatter_object_output_list, scatter_object_input_list, src, group_src
    )


def coalescing_manager(group: Any = None, async_ops: bool = False) -> AbstractContextManager[Work]:
    """Queues this thread's calls on the group, and runs them fused when the block ends."""
    return resolve(group).coalescing_manager(async_ops)


def get_rank(group: Any = None) -> int:
    """This process's rank within the group."""
    return resolve(group).get_rank()


def get_world_size(group: Any = None) -> int:
    """The number of ranks in the group."""
    return resolve(group).get_world_size()


def get_backend(group: Any = None) -> str:
    """The backend's name, such as 'shm' or 'cpu:shm,cuda:nccl'."""
    return resolve(group).get_backend()


def get_global_rank(group: Any, group_rank: int) -> int:
    """The global rank of a member."""
    return resolve(group).get_global_rank(group_rank)


def get_group_rank(group: Any, global_rank: int) -> int:
    """The rank within the group of a global rank."""
    return resolve(group).get_group_rank(global_rank)


def destroy_process_group(group: Any = None) -> None:
    """Finishes this rank's async calls and frees the group. It does not wait for the peers."""
    resolve(group).destroy_process_group()


def batch_isend_irecv(p2p_op_list: Sequence[P2POp]) -> list[Work]:
    """Starts the sends and receives together, and returns a handle for each."""
    groups = {resolve(getattr(op, "group", None)) for op in p2p_op_list}
    if len(groups) > 1:
        raise ValueError("batch_isend_irecv: every entry must be on the same group")
    return groups.pop().batch_isend_irecv(p2p_op_list) if groups else []


def new_group(
    ranks: Sequence[int] | None = None,
    timeout: Timeout | None = None,
    backend: str | None = None,
    *,
    use_local_synchronization: bool = False,
    group_desc: str | None = None,
    sort_ranks: bool = True,
) -> Backend:
    """A group of these global ranks. Only they need call; others get a group that sits out."""
    return resolve(None).new_group(
        ranks, timeout, backend, group_desc=group_desc, sort_ranks=sort_ranks
    )


def abort(group: Any = None) -> None:
    """Fails the group on every rank, waking blocked threads. With no group, all of this rank's."""
    target = resolve(group)
    for each in list(current.session.groups) if group is None else [target]:
        each.abort()


def shrink(group: Any = None, timeout: Timeout | None = None) -> Backend:
    """After a failure, replaces the group with one of its survivors, who all call this."""
    return resolve(group).shrink(timeout)


def is_initialized() -> bool:
    """Whether there is a default world."""
    return current.session.world is not None


def get_world_group() -> Backend:
    """The default world."""
    return resolve(None)


def get_local_rank() -> int:
    """This process's rank among those on its host."""
    return resolve(None).get_local_rank()


all_gather_into_tensor = all_gather_single
reduce_scatter_tensor = reduce_scatter_single

_switches = ProcessSwitches()
comm_off = _switches.comm_off
all_reduce_comm_off = _switches.all_reduce_comm_off
all_gather_comm_off = _switches.all_gather_comm_off
reduce_scatter_comm_off = _switches.reduce_scatter_comm_off
broadcast_comm_off = _switches.broadcast_comm_off
reduce_comm_off = _switches.reduce_comm_off
backward_comm_off = _switches.backward_comm_off
