"""The operations as functions: each is the `Backend` method of its name, on `group` or the world.

Most go straight to the world's gate: for a small tensor, two more Python calls would cost as much
as the exchange.
"""

# The gate's entries are looked up by name, and have no types.
# mypy: disable-error-code="no-any-return"

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from .._base.arithmetic import AnyReduceOp
from .._base.buffers import Buffer
from .._base.torch_internals import uncompiled
from .._base.values import Timeout
from .._group.backend import OPERATIONS, SUM
from .._ops.transfers import P2POp
from .._runtime.session import process
from .._runtime.work import Work
from .world import GroupLike, resolve


def all_reduce(
    tensor: Buffer, op: AnyReduceOp = SUM, group: GroupLike = None, async_op: bool = False
) -> Work | None:
    """Reduces `tensor` across the ranks, in place."""
    if group is None and (gate := process.gate) is not None:
        return gate.all_reduce(tensor, op, async_op)
    return resolve(group).all_reduce(tensor, op, async_op)


def inference_all_reduce(tensor: Buffer, op: AnyReduceOp = SUM, group: GroupLike = None) -> None:
    """The blocking, lowest-latency form of `all_reduce`."""
    if group is None and (gate := process.gate) is not None:
        gate.all_reduce(tensor, op, False)
    else:
        resolve(group).inference_all_reduce(tensor, op)


def all_reduce_coalesced(
    tensors: Sequence[Buffer],
    op: AnyReduceOp = SUM,
    group: GroupLike = None,
    async_op: bool = False,
) -> Work | None:
    """`all_reduce` of each tensor, in as few exchanges as their dtypes and sizes allow."""
    if group is None and (gate := process.gate) is not None:
        return gate.all_reduce_coalesced(tensors, op, async_op)
    return resolve(group).all_reduce_coalesced(tensors, op, async_op)


def reduce(
    tensor: Buffer,
    dst: int | None = None,
    op: AnyReduceOp = SUM,
    group: GroupLike = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> Work | None:
    """Reduces into the destination's `tensor`, and leaves the other ranks' alone."""
    if group is None and (gate := process.gate) is not None:
        return gate.reduce(tensor, op, dst, group_dst, async_op)
    return resolve(group).reduce(tensor, dst, op, async_op, group_dst)


def broadcast(
    tensor: Buffer,
    src: int | None = None,
    group: GroupLike = None,
    async_op: bool = False,
    group_src: int | None = None,
) -> Work | None:
    """Fills `tensor` with the source's."""
    if group is None and (gate := process.gate) is not None:
        return gate.broadcast(tensor, src, group_src, async_op)
    return resolve(group).broadcast(tensor, src, async_op, group_src)


def gather(
    tensor: Buffer,
    gather_list: Sequence[Buffer] | None = None,
    dst: int | None = None,
    group: GroupLike = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> Work | None:
    """Fills the destination's `gather_list` with every rank's `tensor`."""
    if group is None and (gate := process.gate) is not None:
        return gate.gather(tensor, gather_list, dst, group_dst, async_op)
    return resolve(group).gather(tensor, gather_list, dst, async_op, group_dst)


def scatter(
    tensor: Buffer,
    scatter_list: Sequence[Buffer] | None = None,
    src: int | None = None,
    group: GroupLike = None,
    async_op: bool = False,
    group_src: int | None = None,
) -> Work | None:
    """Fills `tensor` with this rank's entry of the source's `scatter_list`."""
    if group is None and (gate := process.gate) is not None:
        return gate.scatter(tensor, scatter_list, src, group_src, async_op)
    return resolve(group).scatter(tensor, scatter_list, src, async_op, group_src)


def all_gather(
    tensor_list: Sequence[Buffer], tensor: Buffer, group: GroupLike = None, async_op: bool = False
) -> Work | None:
    """Fills `tensor_list` with every rank's `tensor`. Their sizes can differ."""
    if group is None and (gate := process.gate) is not None:
        return gate.all_gather(tensor_list, tensor, async_op)
    return resolve(group).all_gather(tensor_list, tensor, async_op)


def all_gather_single(
    output_tensor: Buffer, input_tensor: Buffer, group: GroupLike = None, async_op: bool = False
) -> Work | None:
    """Fills `output_tensor` with every rank's input, joined on dim 0 or stacked."""
    if group is None and (gate := process.gate) is not None:
        return gate.all_gather_single(output_tensor, input_tensor, async_op)
    return resolve(group).all_gather_single(output_tensor, input_tensor, async_op)


def all_gather_uneven(tensor: Buffer, group: GroupLike = None) -> list[Any]:
    """Every rank's `tensor`, in new tensors. No rank needs to know the others' shapes."""
    return resolve(group).all_gather_uneven(tensor)


def all_gather_coalesced(
    output_tensor_lists: Sequence[Buffer],
    input_tensor_list: Sequence[Buffer],
    group: GroupLike = None,
    async_op: bool = False,
) -> Work | None:
    """`all_gather_single` of each input into the output at the same position."""
    if group is None and (gate := process.gate) is not None:
        return gate.all_gather_coalesced(output_tensor_lists, input_tensor_list, async_op)
    return resolve(group).all_gather_coalesced(output_tensor_lists, input_tensor_list, async_op)


def reduce_scatter(
    output: Buffer,
    input_list: Sequence[Buffer],
    op: AnyReduceOp = SUM,
    group: GroupLike = None,
    async_op: bool = False,
) -> Work | None:
    """Fills rank r's `output` with the reduction of every rank's `input_list[r]`."""
    if group is None and (gate := process.gate) is not None:
        return gate.reduce_scatter(output, input_list, op, async_op)
    return resolve(group).reduce_scatter(output, input_list, op, async_op)


def reduce_scatter_single(
    output: Buffer,
    input: Buffer,
    op: AnyReduceOp = SUM,
    group: GroupLike = None,
    async_op: bool = False,
) -> Work | None:
    """Fills rank r's `output` with the r-th part of the reduction of `input`."""
    if group is None and (gate := process.gate) is not None:
        return gate.reduce_scatter_single(output, input, op, async_op)
    return resolve(group).reduce_scatter_single(output, input, op, async_op)


def reduce_scatter_coalesced(
    outputs: Sequence[Buffer],
    inputs: Sequence[Buffer],
    op: AnyReduceOp = SUM,
    group: GroupLike = None,
    async_op: bool = False,
) -> Work | None:
    """`reduce_scatter_single` of each input into the output at the same position."""
    if group is None and (gate := process.gate) is not None:
        return gate.reduce_scatter_coalesced(outputs, inputs, op, async_op)
    return resolve(group).reduce_scatter_coalesced(outputs, inputs, op, async_op)


def all_to_all(
    output_tensor_list: Sequence[Buffer],
    input_tensor_list: Sequence[Buffer],
    group: GroupLike = None,
    async_op: bool = False,
) -> Work | None:
    """Sends `input_tensor_list[r]` to rank r, and fills `output_tensor_list[r]` from it."""
    if group is None and (gate := process.gate) is not None:
        return gate.all_to_all(output_tensor_list, input_tensor_list, async_op)
    return resolve(group).all_to_all(output_tensor_list, input_tensor_list, async_op)


def all_to_all_single(
    output: Buffer,
    input: Buffer,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    group: GroupLike = None,
    async_op: bool = False,
) -> Work | None:
    """`all_to_all` between the rows of two tensors, split evenly unless sizes are given."""
    if group is None and (gate := process.gate) is not None:
        return gate.all_to_all_single(
            output, input, output_split_sizes, input_split_sizes, async_op
        )
    return resolve(group).all_to_all_single(
        output, input, output_split_sizes, input_split_sizes, async_op
    )


def barrier(
    group: GroupLike = None,
    async_op: bool = False,
    device_ids: Sequence[int] | None = None,
    timeout: Timeout | None = None,
) -> Work | None:
    """Waits for every rank. `timeout` replaces the group's, and `device_ids` is not needed."""
    if group is None is timeout and (gate := process.gate) is not None:
        return gate.barrier(async_op)
    return resolve(group).barrier(async_op, device_ids, timeout)


def monitored_barrier(
    group: GroupLike = None, timeout: Timeout | None = None, wait_all_ranks: bool = False
) -> None:
    """A barrier with its own timeout, whose error always names every rank that is missing."""
    resolve(group).monitored_barrier(timeout, wait_all_ranks)


def send(
    tensor: Buffer,
    dst: int | None = None,
    group: GroupLike = None,
    tag: int = 0,
    group_dst: int | None = None,
) -> None:
    """Sends `tensor`. It can block until the matching receive has been called."""
    if group is None and (gate := process.gate) is not None:
        gate.send(tensor, tag, dst, group_dst, False)
    else:
        resolve(group).send(tensor, dst, tag, group_dst)


def recv(
    tensor: Buffer,
    src: int | None = None,
    group: GroupLike = None,
    tag: int = 0,
    group_src: int | None = None,
) -> int:
    """Fills `tensor` from `src`, or from any rank, and returns the sender's global rank."""
    if group is None and (gate := process.gate) is not None:
        return gate.recv(tensor, tag, src, group_src, False)
    return resolve(group).recv(tensor, src, tag, group_src)


def isend(
    tensor: Buffer,
    dst: int | None = None,
    group: GroupLike = None,
    tag: int = 0,
    group_dst: int | None = None,
) -> Work:
    """Starts a `send`."""
    if group is None and (gate := process.gate) is not None:
        return gate.send(tensor, tag, dst, group_dst, True)
    return resolve(group).isend(tensor, dst, tag, group_dst)


def irecv(
    tensor: Buffer,
    src: int | None = None,
    group: GroupLike = None,
    tag: int = 0,
    group_src: int | None = None,
) -> Work:
    """Starts a `recv`. Once it is done, the handle's `source_rank()` is the sender."""
    if group is None and (gate := process.gate) is not None:
        return gate.recv(tensor, tag, src, group_src, True)
    return resolve(group).irecv(tensor, src, tag, group_src)


def broadcast_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: GroupLike = None,
    device: torch.device | None = None,
    group_src: int | None = None,
    weights_only: bool = False,
) -> None:
    """Replaces the entries of `object_list` with the source's. `device` is not needed."""
    resolve(group).broadcast_object_list(object_list, src, device, group_src, weights_only)


def all_gather_object(
    object_list: list[Any], obj: Any, group: GroupLike = None, weights_only: bool = False
) -> None:
    """Fills `object_list` with every rank's `obj`."""
    resolve(group).all_gather_object(object_list, obj, weights_only)


def gather_object(
    obj: Any,
    object_gather_list: list[Any] | None = None,
    dst: int | None = None,
    group: GroupLike = None,
    group_dst: int | None = None,
    weights_only: bool = False,
) -> None:
    """Fills the destination's `object_gather_list` with every rank's `obj`."""
    resolve(group).gather_object(obj, object_gather_list, dst, group_dst, weights_only)


def scatter_object_list(
    scatter_object_output_list: list[Any],
    scatter_object_input_list: Sequence[Any] | None = None,
    src: int | None = None,
    group: GroupLike = None,
    group_src: int | None = None,
    weights_only: bool = False,
) -> None:
    """Puts this rank's entry of the source's input list first in the output list."""
    resolve(group).scatter_object_list(
        scatter_object_output_list, scatter_object_input_list, src, group_src, weights_only
    )


def send_object_list(
    object_list: list[Any],
    dst: int | None = None,
    group: GroupLike = None,
    device: torch.device | None = None,
    group_dst: int | None = None,
    use_batch: bool = False,
    weights_only: bool = False,
) -> None:
    """Sends the objects, with tag 0. Neither `device` nor `use_batch` is needed."""
    resolve(group).send_object_list(object_list, dst, device, group_dst, use_batch, weights_only)


def recv_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: GroupLike = None,
    device: torch.device | None = None,
    group_src: int | None = None,
    use_batch: bool = False,
    weights_only: bool = False,
) -> int:
    """Fills `object_list` from `src`, or from any rank, and returns the sender's global rank."""
    return resolve(group).recv_object_list(
        object_list, src, device, group_src, use_batch, weights_only
    )


def coalescing_manager(
    group: GroupLike = None, async_ops: bool = False
) -> AbstractContextManager[Work]:
    """Queues this thread's calls on the group, and runs them fused when the block ends."""
    return resolve(group).coalescing_manager(async_ops)


def batch_isend_irecv(p2p_op_list: Sequence[P2POp]) -> list[Work]:
    """Starts the sends and receives together, and returns a handle for each."""
    group = None
    for op in p2p_op_list:
        own = resolve(getattr(op, "group", None))
        if group is not None and own is not group:
            raise ValueError("batch_isend_irecv: every entry must be on the same group")
        group = own
    return [] if group is None else group.batch_isend_irecv(p2p_op_list)


all_gather_into_tensor = all_gather_single
reduce_scatter_tensor = reduce_scatter_single

for _name in OPERATIONS:
    uncompiled(globals()[_name])
