"""`Backend`: a group of ranks and its operations. Each method checks a call and dispatches it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from . import _calls as calls
from ._arithmetic import ReduceOp, dtype_name
from ._checks import Checks
from ._coalescing import coalescing_block
from ._errors import CommTimeoutError, name_ranks
from ._objects import ObjectCollectives, from_each_rank, require_same_call
from ._store import poll
from ._transfers import P2POp, PointToPoint
from ._values import Timeout, parse_duration
from ._work import Work

SUM = ReduceOp.SUM


class Backend(ObjectCollectives):
    """A group of ranks on one transport. Plugins subclass it and write the `do_` methods.

    The operations take torch.distributed's arguments, less `group`. `src` and `dst` are global
    ranks; `group_src` and `group_dst` are relative to the group. `async_op` gives a `Work`.
    """

    _monitored_barriers = 0

    def all_reduce(self, tensor: Tensor, op: Any = SUM, async_op: bool = False) -> Work | None:
        """Reduces `tensor` across the ranks, in place."""
        if not async_op and self._shortcuts.all_reduce(tensor, op):
            return None
        check = Checks(self, "all_reduce")
        call = calls.AllReduce(check, [check.tensor(tensor, "tensor")], op)
        return self._dispatcher.submit(call, async_op)

    def inference_all_reduce(self, tensor: Tensor, op: Any = SUM) -> None:
        """The blocking, lowest-latency form of `all_reduce`."""
        if not self._shortcuts.all_reduce(tensor, op):
            self.all_reduce(tensor, op)

    def all_reduce_coalesced(
        self, tensors: Sequence[Tensor], op: Any = SUM, async_op: bool = False
    ) -> Work | None:
        """`all_reduce` of each tensor, in as few exchanges as their dtypes and sizes allow."""
        if not async_op and self._shortcuts.all_reduce_coalesced(tensors, op):
            return None
        check = Checks(self, "all_reduce_coalesced")
        listed = check.tensors([tensors] if isinstance(tensors, Tensor) else tensors, "tensors")
        return self._submit_coalesced(calls.AllReduce(check, listed, op), async_op)

    def reduce(
        self,
        tensor: Tensor,
        dst: int | None = None,
        op: Any = SUM,
        async_op: bool = False,
        group_dst: int | None = None,
    ) -> Work | None:
        """Reduces into the destination's `tensor`, and leaves the other ranks' alone."""
        check = Checks(self, "reduce")
        root = check.peer("dst", dst, group_dst)
        call = calls.Reduce(check, check.tensor(tensor, "tensor"), op, root)
        return self._dispatcher.submit(call, async_op)

    def broadcast(
        self,
        tensor: Tensor,
        src: int | None = None,
        async_op: bool = False,
        group_src: int | None = None,
    ) -> Work | None:
        """Fills `tensor` with the source's."""
        if not async_op and group_src is None and self._shortcuts.broadcast(tensor, src):
            return None
        check = Checks(self, "broadcast")
        root = check.peer("src", src, group_src)
        call = calls.Broadcast(check, check.tensor(tensor, "tensor"), root)
        return self._dispatcher.submit(call, async_op)

    def gather(
        self,
        tensor: Tensor,
        gather_list: Sequence[Tensor] | None = None,
        dst: int | None = None,
        async_op: bool = False,
        group_dst: int | None = None,
    ) -> Work | None:
        """Fills the destination's `gather_list` with every rank's `tensor`."""
        check = Checks(self, "gather")
        root = check.peer("dst", dst, group_dst, default=0)
        outputs = check.root_tensors(
            gather_list, "gather_list", root, check.tensor(tensor, "tensor")
        )
        return self._dispatcher.submit(calls.Gather(check, outputs, tensor, root), async_op)

    def scatter(
        self,
        tensor: Tensor,
        scatter_list: Sequence[Tensor] | None = None,
        src: int | None = None,
        async_op: bool = False,
        group_src: int | None = None,
    ) -> Work | None:
        """Fills `tensor` with this rank's entry of the source's `scatter_list`."""
        check = Checks(self, "scatter")
        root = check.peer("src", src, group_src, default=0)
        inputs = check.root_tensors(
            scatter_list, "scatter_list", root, check.tensor(tensor, "tensor")
        )
        return self._dispatcher.submit(calls.Scatter(check, tensor, inputs, root), async_op)

    def all_gather(
        self, tensor_list: Sequence[Tensor], tensor: Tensor, async_op: bool = False
    ) -> Work | None:
        """Fills `tensor_list` with every rank's `tensor`. Their sizes can differ."""
        check = Checks(self, "all_gather")
        outputs = check.rank_tensors(tensor_list, "tensor_list", check.tensor(tensor, "tensor"))
        return self._dispatcher.submit(calls.AllGatherList(check, outputs, [tensor]), async_op)

    def all_gather_single(
        self, output_tensor: Tensor, input_tensor: Tensor, async_op: bool = False
    ) -> Work | None:
        """Fills `output_tensor` with every rank's input, joined on dim 0 or stacked."""
        if not async_op and self._shortcuts.all_gather_single(output_tensor, input_tensor):
            return None
        check = Checks(self, "all_gather_single")
        check.whole_of(output_tensor, "output_tensor", input_tensor, "input_tensor")
        call = calls.AllGatherSingle(check, [output_tensor], [input_tensor])
        return self._dispatcher.submit(call, async_op)

    all_gather_into_tensor = all_gather_single

    def all_gather_coalesced(
        self,
        output_tensor_lists: Sequence[Tensor],
        input_tensor_list: Sequence[Tensor],
        async_op: bool = False,
    ) -> Work | None:
        """`all_gather_single` of each input into the output at the same position."""
        check = Checks(self, "all_gather_coalesced")
        check.wholes_of(
            output_tensor_lists, "output_tensor_lists", input_tensor_list, "input_tensor_list"
        )
        call = calls.AllGatherSingle(check, list(output_tensor_lists), list(input_tensor_list))
        return self._submit_coalesced(call, async_op)

    def reduce_scatter(
        self, output: Tensor, input_list: Sequence[Tensor], op: Any = SUM, async_op: bool = False
    ) -> Work | None:
        """Fills rank r's `output` with the reduction of every rank's `input_list[r]`."""
        check = Checks(self, "reduce_scatter")
        inputs = check.rank_tensors(input_list, "input_list", check.tensor(output, "output"))
        return self._dispatcher.submit(calls.ReduceScatterList(check, output, inputs, op), async_op)

    def reduce_scatter_single(
        self, output: Tensor, input: Tensor, op: Any = SUM, async_op: bool = False
    ) -> Work | None:
        """Fills rank r's `output` with the r-th part of the reduction of `input`."""
        if not async_op and self._shortcuts.reduce_scatter_single(output, input, op):
            return None
        check = Checks(self, "reduce_scatter_single")
        check.whole_of(input, "input", output, "output")
        call = calls.ReduceScatterSingle(check, [output], [input], op)
        return self._dispatcher.submit(call, async_op)

    reduce_scatter_tensor = reduce_scatter_single

    def reduce_scatter_coalesced(
        self,
        outputs: Sequence[Tensor],
        inputs: Sequence[Tensor],
        op: Any = SUM,
        async_op: bool = False,
    ) -> Work | None:
        """`reduce_scatter_single` of each input into the output at the same position."""
        check = Checks(self, "reduce_scatter_coalesced")
        check.wholes_of(inputs, "inputs", outputs, "outputs")
        call = calls.ReduceScatterSingle(check, list(outputs), list(inputs), op)
        return self._submit_coalesced(call, async_op)

    def all_to_all(
        self,
        output_tensor_list: Sequence[Tensor],
        input_tensor_list: Sequence[Tensor],
        async_op: bool = False,
    ) -> Work | None:
        """Sends `input_tensor_list[r]` to rank r, and fills `output_tensor_list[r]` from it."""
        check = Checks(self, "all_to_all")
        inputs = check.tensors(
            check.per_rank(input_tensor_list, "input_tensor_list"), "input_tensor_list"
        )
        outputs = check.rank_tensors(output_tensor_list, "output_tensor_list", inputs[self.rank])
        check.same_dtype(inputs)
        return self._dispatcher.submit(calls.AllToAllList(check, outputs, inputs), async_op)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: Sequence[int] | None = None,
        input_split_sizes: Sequence[int] | None = None,
        async_op: bool = False,
    ) -> Work | None:
        """`all_to_all` between the rows of two tensors, split evenly unless sizes are given."""
        even = output_split_sizes is None and input_split_sizes is None
        if not async_op and even and self._shortcuts.all_to_all_single(output, input):
            return None
        check = Checks(self, "all_to_all_single")
        check.same_dtype([check.tensor(output, "output"), check.tensor(input, "input")])
        splits = check.all_to_all_splits(output, output_split_sizes, input, input_split_sizes)
        return self._dispatcher.submit(calls.AllToAllSingle(check, output, input, splits), async_op)

    def barrier(
        self,
        async_op: bool = False,
        device_ids: Sequence[int] | None = None,
        timeout: Timeout | None = None,
    ) -> Work | None:
        """Waits for every rank. `device_ids` is not needed: a rank is bound to its device."""
        if timeout is None or async_op:
            # Within a block, the handle is the block's, which holds back only a stream.
            background = async_op and not self._dispatcher.open_queue()
            call = calls.Barrier(Checks(self, "barrier"), background)
            return self._dispatcher.submit(call, async_op)
        self._barrier_within("barrier", timeout)
        return None

    def monitored_barrier(
        self, timeout: Timeout | None = None, wait_all_ranks: bool = False
    ) -> None:
        """A barrier with its own timeout, whose error always names every rank that is missing."""
        self._barrier_within("monitored_barrier", timeout or self.timeout)

    def send(
        self, tensor: Tensor, dst: int | None = None, tag: int = 0, group_dst: int | None = None
    ) -> None:
        """Sends `tensor`. It can block until the matching receive has been called."""
        call = PointToPoint(Checks(self, "send"), True, tensor, dst, group_dst, tag)
        self._dispatcher.courier.submit([call], blocking=True)

    def recv(
        self, tensor: Tensor, src: int | None = None, tag: int = 0, group_src: int | None = None
    ) -> int:
        """Fills `tensor` from `src`, or from any rank, and returns the sender's global rank."""
        call = PointToPoint(Checks(self, "recv"), False, tensor, src, group_src, tag)
        works = self._dispatcher.courier.submit([call], blocking=True)
        sender = works[0].source_rank() if call.root is None else self.ranks[call.root]
        return self.ranks[self.rank] if sender is None else sender  # None: it is switched off

    def isend(
        self, tensor: Tensor, dst: int | None = None, tag: int = 0, group_dst: int | None = None
    ) -> Work:
        """Starts a `send`."""
        call = PointToPoint(Checks(self, "isend"), True, tensor, dst, group_dst, tag)
        return self._dispatcher.courier.submit([call], blocking=False)[0]

    def irecv(
        self, tensor: Tensor, src: int | None = None, tag: int = 0, group_src: int | None = None
    ) -> Work:
        """Starts a `recv`. Once it is done, the handle's `source_rank()` is the sender."""
        call = PointToPoint(Checks(self, "irecv"), False, tensor, src, group_src, tag)
        return self._dispatcher.courier.submit([call], blocking=False)[0]

    def batch_isend_irecv(self, p2p_op_list: Sequence[P2POp]) -> list[Work]:
        """Starts the sends and receives together, and returns a handle for each."""
        check = Checks(self, "batch_isend_irecv")
        batch = [
            PointToPoint.from_op(check, op) for op in check.sequence(p2p_op_list, "p2p_op_list")
        ]
        return list(self._dispatcher.courier.submit(batch, blocking=False)) if batch else []

    def coalescing_manager(self, async_ops: bool = False) -> AbstractContextManager[Work]:
        """Queues this thread's calls on the group, and runs them fused when the block ends.

        With `async_ops` the block does not wait for them: `wait()` on its handle does.
        """
        return coalescing_block(self._dispatcher, async_ops)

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
        from ._subgroups import new_group  # it builds backends, so it imports this module

        return new_group(self, ranks, timeout, backend, group_desc, sort_ranks)

    def shrink(self, timeout: Timeout | None = None) -> "Backend":
        """After a failure, replaces the group with one of its survivors, who all call this.

        The ranks that the error blames are left out, and so is any that does not come in time.
        A shrunk default world numbers its ranks afresh, and ends the groups made from the old one.
        """
        from ._recovery import shrink  # it builds backends, so it imports this module

        return shrink(self, self.timeout if timeout is None else parse_duration(timeout))

    def symmetric_empty(
        self,
        shape: int | Sequence[int],
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> Tensor:
        """An uninitialised tensor that collectives need not stage. Every rank calls this together.

        It and its views are ordinary tensors in every other way, and outlive the group.
        """
        check = Checks(self, "symmetric_empty")
        form = torch.empty(shape, dtype=dtype, device="meta")
        engine = check.engine([] if device is None else [torch.empty(0, device=device)])
        call = f"symmetric_empty({tuple(form.shape)}, {dtype_name(form.dtype)})"
        require_same_call(self, from_each_rank(self, call))
        return engine.do_empty(form.numel(), form.dtype).view(form.shape)

    def new_inner(self, backend: str, group_ranks: Sequence[int], role: str) -> "Backend":
        """For `do_connect`: a backend on some members, for this one to build on and close."""
        from ._subgroups import new_inner

        return new_inner(self, backend, group_ranks, role)

    def _submit_coalesced(self, call: calls.Fusable, async_op: bool) -> Work | None:
        call.coalesced = True
        return self._dispatcher.submit(call, async_op)

    def _barrier_within(self, name: str, timeout: Timeout) -> None:
        call = calls.Barrier(Checks(self, name), async_op=True)
        seconds, dispatcher = parse_duration(timeout), self._dispatcher
        dispatcher.flush_block()
        self._monitored_barriers += 1

        def missing() -> list[int]:
            reached = dispatcher.inquiry.notes("barrier") or {0: None}
            return [rank for rank, count in reached.items() if count != self._monitored_barriers]

        # The transport gives up after the group's timeout, so any time beyond it passes here.
        spare = seconds - 0.9 * self.timeout if seconds > self.timeout else 0.0
        if not dispatcher.is_off(call.family):
            dispatcher.inquiry.note("barrier", self._monitored_barriers)
            if spare:
                poll(lambda: dispatcher.has_failed_anywhere() or not missing(), spare)
        work = dispatcher.submit(call, async_op=True, may_queue=False)
        if work and not work._wait(seconds - spare):
            absent = missing()
            who = name_ranks(absent) or "a rank"
            text = f"{who} did not reach {call.name} on group {self.group_name!r}"
            dispatcher.condemn(CommTimeoutError(f"{text} within {seconds:g} s", absent))
            dispatcher.raise_if_failed()
