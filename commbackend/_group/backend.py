"""`Backend`: a group of ranks and its operations. Each hands its arguments to the gate."""

# The gate's entries are looked up by name, and have no types.
# mypy: disable-error-code="no-any-return"

import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from .._base.agreement import require_same_call
from .._base.arithmetic import AnyReduceOp, ReduceOp, dtype_name
from .._base.buffers import Buffer, like
from .._base.torch_internals import uncompiled
from .._base.values import Timeout, parse_duration
from .._ops.primitives import Primitives
from .._ops.transfers import P2POp
from .._runtime.session import current
from .._runtime.work import Work
from .barrier import barrier_within
from .objects import ObjectCollectives, from_each_rank

SUM = ReduceOp.SUM


class Backend(ObjectCollectives):
    """A group of ranks on one transport. Plugins subclass it and write the `do_` methods.

    The operations take torch.distributed's arguments, less `group`. `src` and `dst` are global
    ranks; `group_src` and `group_dst` are relative to the group. `async_op` gives a `Work`.
    """

    #: The group that this one was made from, if any.
    parent: "Backend | None"

    def all_reduce(
        self, tensor: Buffer, op: AnyReduceOp = SUM, async_op: bool = False
    ) -> Work | None:
        """Reduces `tensor` across the ranks, in place."""
        return self._commbackend.gate.all_reduce(tensor, op, async_op)

    def inference_all_reduce(self, tensor: Buffer, op: AnyReduceOp = SUM) -> None:
        """The blocking, lowest-latency form of `all_reduce`."""
        self._commbackend.gate.all_reduce(tensor, op, False)

    def all_reduce_coalesced(
        self, tensors: Sequence[Buffer], op: AnyReduceOp = SUM, async_op: bool = False
    ) -> Work | None:
        """`all_reduce` of each tensor, in as few exchanges as their dtypes and sizes allow."""
        return self._commbackend.gate.all_reduce_coalesced(tensors, op, async_op)

    def reduce(
        self,
        tensor: Buffer,
        dst: int | None = None,
        op: AnyReduceOp = SUM,
        async_op: bool = False,
        group_dst: int | None = None,
    ) -> Work | None:
        """Reduces into the destination's `tensor`, and leaves the other ranks' alone."""
        return self._commbackend.gate.reduce(tensor, op, dst, group_dst, async_op)

    def broadcast(
        self,
        tensor: Buffer,
        src: int | None = None,
        async_op: bool = False,
        group_src: int | None = None,
    ) -> Work | None:
        """Fills `tensor` with the source's."""
        return self._commbackend.gate.broadcast(tensor, src, group_src, async_op)

    def gather(
        self,
        tensor: Buffer,
        gather_list: Sequence[Buffer] | None = None,
        dst: int | None = None,
        async_op: bool = False,
        group_dst: int | None = None,
    ) -> Work | None:
        """Fills the destination's `gather_list` with every rank's `tensor`."""
        return self._commbackend.gate.gather(tensor, gather_list, dst, group_dst, async_op)

    def scatter(
        self,
        tensor: Buffer,
        scatter_list: Sequence[Buffer] | None = None,
        src: int | None = None,
        async_op: bool = False,
        group_src: int | None = None,
    ) -> Work | None:
        """Fills `tensor` with this rank's entry of the source's `scatter_list`."""
        return self._commbackend.gate.scatter(tensor, scatter_list, src, group_src, async_op)

    def all_gather(
        self, tensor_list: Sequence[Buffer], tensor: Buffer, async_op: bool = False
    ) -> Work | None:
        """Fills `tensor_list` with every rank's `tensor`. Their sizes can differ."""
        return self._commbackend.gate.all_gather(tensor_list, tensor, async_op)

    def all_gather_single(
        self, output_tensor: Buffer, input_tensor: Buffer, async_op: bool = False
    ) -> Work | None:
        """Fills `output_tensor` with every rank's input, joined on dim 0 or stacked."""
        return self._commbackend.gate.all_gather_single(output_tensor, input_tensor, async_op)

    all_gather_into_tensor = all_gather_single

    def all_gather_uneven(self, tensor: Buffer) -> list[Any]:
        """Every rank's `tensor`, in new tensors. No rank needs to know the others' shapes."""
        own = self._commbackend.checks["all_gather_uneven"].tensor(tensor, "tensor")
        call = f"all_gather_uneven({dtype_name(own.dtype)})"
        calls, shapes = zip(*from_each_rank(self, (call, [*own.shape])), strict=True)
        require_same_call(self.group_name, self.ranks, calls)
        outputs = [own.new_empty(shape) for shape in shapes]
        self.all_gather(outputs, own)
        return [like(tensor, output) for output in outputs]

    def all_gather_coalesced(
        self,
        output_tensor_lists: Sequence[Buffer],
        input_tensor_list: Sequence[Buffer],
        async_op: bool = False,
    ) -> Work | None:
        """`all_gather_single` of each input into the output at the same position."""
        return self._commbackend.gate.all_gather_coalesced(
            output_tensor_lists, input_tensor_list, async_op
        )

    def reduce_scatter(
        self,
        output: Buffer,
        input_list: Sequence[Buffer],
        op: AnyReduceOp = SUM,
        async_op: bool = False,
    ) -> Work | None:
        """Fills rank r's `output` with the reduction of every rank's `input_list[r]`."""
        return self._commbackend.gate.reduce_scatter(output, input_list, op, async_op)

    def reduce_scatter_single(
        self, output: Buffer, input: Buffer, op: AnyReduceOp = SUM, async_op: bool = False
    ) -> Work | None:
        """Fills rank r's `output` with the r-th part of the reduction of `input`."""
        return self._commbackend.gate.reduce_scatter_single(output, input, op, async_op)

    reduce_scatter_tensor = reduce_scatter_single

    def reduce_scatter_coalesced(
        self,
        outputs: Sequence[Buffer],
        inputs: Sequence[Buffer],
        op: AnyReduceOp = SUM,
        async_op: bool = False,
    ) -> Work | None:
        """`reduce_scatter_single` of each input into the output at the same position."""
        return self._commbackend.gate.reduce_scatter_coalesced(outputs, inputs, op, async_op)

    def all_to_all(
        self,
        output_tensor_list: Sequence[Buffer],
        input_tensor_list: Sequence[Buffer],
        async_op: bool = False,
    ) -> Work | None:
        """Sends `input_tensor_list[r]` to rank r, and fills `output_tensor_list[r]` from it."""
        return self._commbackend.gate.all_to_all(output_tensor_list, input_tensor_list, async_op)

    def all_to_all_single(
        self,
        output: Buffer,
        input: Buffer,
        output_split_sizes: Sequence[int] | None = None,
        input_split_sizes: Sequence[int] | None = None,
        async_op: bool = False,
    ) -> Work | None:
        """`all_to_all` between the rows of two tensors, split evenly unless sizes are given."""
        return self._commbackend.gate.all_to_all_single(
            output, input, output_split_sizes, input_split_sizes, async_op
        )

    def barrier(
        self,
        async_op: bool = False,
        device_ids: Sequence[int] | None = None,
        timeout: Timeout | None = None,
    ) -> Work | None:
        """Waits for every rank. `timeout` replaces the group's, and `device_ids` is not needed."""
        state = self._commbackend
        if timeout is None:
            return state.gate.barrier(async_op)
        if async_op:
            call = state.check("barrier", True)
            call.timeout = state.checks["barrier"].seconds(timeout)
            return state.submit(call, async_op=True)
        barrier_within(state, "barrier", timeout)
        return None

    def monitored_barrier(
        self, timeout: Timeout | None = None, wait_all_ranks: bool = False
    ) -> None:
        """A barrier with its own timeout, whose error always names every rank that is missing."""
        barrier_within(self._commbackend, "monitored_barrier", timeout or self.timeout)

    def send(
        self, tensor: Buffer, dst: int | None = None, tag: int = 0, group_dst: int | None = None
    ) -> None:
        """Sends `tensor`. It can block until the matching receive has been called."""
        self._commbackend.gate.send(tensor, tag, dst, group_dst, False)

    def recv(
        self, tensor: Buffer, src: int | None = None, tag: int = 0, group_src: int | None = None
    ) -> int:
        """Fills `tensor` from `src`, or from any rank, and returns the sender's global rank."""
        return self._commbackend.gate.recv(tensor, tag, src, group_src, False)

    def isend(
        self, tensor: Buffer, dst: int | None = None, tag: int = 0, group_dst: int | None = None
    ) -> Work:
        """Starts a `send`."""
        return self._commbackend.gate.send(tensor, tag, dst, group_dst, True)

    def irecv(
        self, tensor: Buffer, src: int | None = None, tag: int = 0, group_src: int | None = None
    ) -> Work:
        """Starts a `recv`. Once it is done, the handle's `source_rank()` is the sender."""
        return self._commbackend.gate.recv(tensor, tag, src, group_src, True)

    def batch_isend_irecv(self, p2p_op_list: Sequence[P2POp]) -> list[Work]:
        """Starts the sends and receives together, and returns a handle for each."""
        return self._commbackend.gate.batch_isend_irecv(p2p_op_list, self)

    def coalescing_manager(self, async_ops: bool = False) -> AbstractContextManager[Work]:
        """Queues this thread's calls on the group, and runs them fused when the block ends.

        With `async_ops` the block does not wait for them: `wait()` on its handle does.
        """
        return self._commbackend.blocks[bool(async_ops)]

    def new_group(
        self,
        ranks: Sequence[int] | None = None,
        timeout: Timeout | None = None,
        backend: str | None = None,
        *,
        use_local_synchronization: bool = False,
        group_desc: str | None = None,
        sort_ranks: bool = True,
    ) -> "Backend":
        """A group of these global ranks. Only they need call; others get a group that sits out."""
        return factory.new_group(self, ranks, timeout, backend, group_desc, sort_ranks)

    def shrink(self, timeout: Timeout | None = None) -> "Backend":
        """After a failure, replaces the group with one of its survivors, who all call this.

        The ranks that the error blames are left out, and so is any that does not come in time.
        A shrunk default world numbers its ranks afresh, and ends the groups made from the old one.
        """
        return factory.shrink(self, self.timeout if timeout is None else parse_duration(timeout))

    def symmetric_empty(
        self,
        shape: int | Sequence[int],
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> Tensor:
        """An uninitialised tensor that collectives need not stage. Every rank calls this together.

        It and its views are ordinary tensors in every other way, and outlive the group.
        """
        check = self._commbackend.checks["symmetric_empty"]
        form = torch.empty(shape, dtype=dtype, device="meta")
        transport = check.transport([] if device is None else [torch.empty(0, device=device)])
        call = f"symmetric_empty({tuple(form.shape)}, {dtype_name(form.dtype)})"
        require_same_call(self.group_name, self.ranks, from_each_rank(self, call))
        return transport.do_empty(form.numel(), form.dtype).view(form.shape)

    def new_inner(self, backend: str, group_ranks: Sequence[int], role: str) -> "Backend":
        """For `do_connect`: a backend on some members, for this one to build on and close."""
        inner = factory.new_inner(self, backend, group_ranks, role)
        if inner.size == self.size:  # or `can_move` and `can_reduce` could differ between ranks
            self._commbackend.built_on.append(inner)
        return inner

    def can_move(self, dtype: torch.dtype) -> bool:
        """Whether it carries this dtype. If not, it is given the same memory as uint8.

        By default, this and `can_reduce` ask its inner backends that have all the members.
        """
        inners = self._commbackend.built_on
        return not inners or all(inner.can_move(dtype) for inner in inners)

    def can_reduce(self, dtype: torch.dtype, op: ReduceOp) -> bool:
        """Whether its reductions give the documented result. If not, they are not asked."""
        inners = self._commbackend.built_on
        return not inners or all(inner.can_reduce(dtype, op) for inner in inners)


def default_world() -> Backend | None:
    return current.session.world  # type: ignore[return-value]


class Factory:
    """What builds groups. The layers above, which know config strings, fill it in."""

    new_group: Callable[..., Backend]
    new_inner: Callable[..., Backend]
    shrink: Callable[..., Backend]


factory = Factory()

#: The methods of `Backend` that communicate.
OPERATIONS = tuple(
    name
    for cls in (Backend, ObjectCollectives)
    for name, member in vars(cls).items()
    if inspect.isfunction(member)
    and name not in ("coalescing_manager", "shrink", "symmetric_empty", "new_group", "new_inner")
    and not hasattr(Primitives, name)
)
for _name in OPERATIONS:
    uncompiled(getattr(Backend, _name))
