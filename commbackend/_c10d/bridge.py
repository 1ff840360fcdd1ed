"""`Bridge`: c10d's methods, with c10d's arguments, as calls on one of our groups."""

import functools
import itertools
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._base.arithmetic import ReduceOp
from .._base.errors import CommTimeoutError
from .._base.torch_internals import uncompiled
from .._base.values import parse_duration
from .._group.backend import Backend
from .._group.state import state_of
from .._ops.call import Tensors
from .._ops.primitives import Primitives
from .._runtime.work import Deferred, Handle, all_of, finished
from .._setup.subgroups import new_group
from . import gloo_forms
from .callers import in_object_collective
from .work import BridgeWork, FinishedWork

NAME = "commbackend"

#: The methods that communicate, each with the other names that torch has had for it.
METHODS = {
    "allreduce": ["allreduce_sparse"],
    "allreduce_coalesced": [],
    "reduce": [],
    "reduce_scatter": [],
    "reduce_scatter_single": ["_reduce_scatter_base"],
    "reduce_scatter_single_coalesced": ["reduce_scatter_tensor_coalesced"],
    "broadcast": [],
    "allgather": [],
    "all_gather_single": ["_allgather_base"],
    "all_gather_single_coalesced": ["allgather_into_tensor_coalesced"],
    "allgather_coalesced": [],
    "gather": [],
    "gather_single": ["gather_into_tensor"],
    "scatter": [],
    "alltoall": [],
    "all_to_all_single": ["alltoall_base"],
    "barrier": [],
    "send": [],
    "recv": [],
    "recv_anysource": [],
}

# The hash is the cheapest way to tell torch's ops apart: a third of what reading `.op.value` costs.
_OPS = {hash(dist.ReduceOp(getattr(dist.ReduceOp, op.name))): op for op in ReduceOp}
_NO_TIME = timedelta()  # an option's timeout is negative unless it was set


class Entries:
    """A gate whose every entry is `call(op, *arguments)`."""

    def __init__(self, call: Callable[..., Any]) -> None:
        self._call = call

    def __getattr__(self, op: str) -> Callable[..., Any]:
        return functools.partial(self._call, op)


class Bridge:
    def __init__(self, backend: Backend) -> None:
        self.backend, self.state = backend, state_of(backend)
        #: On torch's default group: the inits that the program has called, and not undone yet.
        self.holders: set[str] | None = None
        self.on_shutdown: Callable[[], None] = lambda: None
        #: The calls since torch's coalescing manager was entered, while it is open.
        self.batch: list[Handle] | None = None
        self._collected: list[tuple[tuple[Any, ...], Deferred]] = []

    # Reductions.

    def allreduce(self, tensors: Tensors, opts: Any) -> dist.Work:
        if len(tensors) != 1:
            several = gloo_forms.all_reduce_several
            return self._in_steps("all_reduce", tensors, several, tensors, _op(opts))
        if tensors[0].is_sparse:
            sparse = gloo_forms.all_reduce_sparse
            return self._in_steps("all_reduce", tensors, sparse, tensors[0], _op(opts))
        return self._wrap(self._gate(opts).all_reduce(tensors[0], _op(opts), opts.asyncOp))

    def allreduce_coalesced(self, tensors: Tensors, opts: Any) -> dist.Work:
        return self._wrap(self._gate(opts).all_reduce_coalesced(tensors, _op(opts), opts.asyncOp))

    def reduce(self, tensors: Tensors, opts: Any) -> dist.Work:
        return self._wrap(
            self._gate(opts).reduce(_only(tensors), _op(opts), None, opts.rootRank, opts.asyncOp)
        )

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> dist.Work:
        return self._wrap(
            self._gate(opts).reduce_scatter(_only(outputs), _only(inputs), _op(opts), opts.asyncOp)
        )

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any) -> dist.Work:
        return self._wrap(
            self._gate(opts).reduce_scatter_single(output, input, _op(opts), opts.asyncOp)
        )

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any
    ) -> dist.Work:
        if len(outputs) == len(inputs) == 1:  # as from functional collectives
            return self.reduce_scatter_single(outputs[0], inputs[0], opts)
        return self._wrap(
            self._gate(opts).reduce_scatter_coalesced(outputs, inputs, _op(opts), opts.asyncOp)
        )

    # Moving data.

    def broadcast(self, tensors: Tensors, opts: Any) -> dist.Work:
        root, ranks = opts.rootRank, self.backend.ranks
        if len(tensors) != 1:
            several = gloo_forms.broadcast_several
            return self._in_steps("broadcast", tensors, several, tensors, root, opts.rootTensor)
        if 0 <= root < len(ranks):  # a plugin's shortcut takes only a global rank
            return self._wrap(
                self._gate(opts).broadcast(tensors[0], ranks[root], None, opts.asyncOp)
            )
        return self._wrap(self._gate(opts).broadcast(tensors[0], None, root, opts.asyncOp))

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> dist.Work:
        if len(inputs) != 1:
            result, several = [*itertools.chain(*outputs)], gloo_forms.all_gather_several
            return self._in_steps("all_gather", result, several, outputs, inputs)
        return self._wrap(self._gate(opts).all_gather(_only(outputs), inputs[0], opts.asyncOp))

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any) -> dist.Work:
        return self._wrap(self._gate(opts).all_gather_single(output, input, opts.asyncOp))

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any
    ) -> dist.Work:
        if len(outputs) == len(inputs) == 1:
            return self.all_gather_single(outputs[0], inputs[0], opts)
        return self._wrap(self._gate(opts).all_gather_coalesced(outputs, inputs, opts.asyncOp))

    def allgather_coalesced(
        self, output_lists: Sequence[Tensors], inputs: Tensors, opts: Any
    ) -> dist.Work:
        """`output_lists[r][i]` gets rank r's `inputs[i]`."""
        if [len(outputs) for outputs in output_lists] != [len(inputs)] * self.backend.size:
            text = f"a list of {len(inputs)} outputs for each of the {self.backend.size} ranks"
            raise ValueError(f"all_gather_coalesced needs {text}")
        pairs = [(outputs, input) for input, *outputs in zip(inputs, *output_lists, strict=True)]
        for pair in pairs:  # none may start unless all can
            self.state.check("all_gather", *pair, False)
        works = [self.state.gate.all_gather(*pair, opts.asyncOp) for pair in pairs]
        whole = all_of("all_gather_coalesced", [*filter(None, works)])
        whole.result = [output for outputs in output_lists for output in outputs]
        return self._wrap(whole)

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> dist.Work:
        listed = _only(outputs) if outputs else None
        return self._wrap(
            self._gate(opts).gather(_only(inputs), listed, None, opts.rootRank, opts.asyncOp)
        )

    def gather_single(self, output: Tensor, input: Tensor, opts: Any) -> dist.Work:
        parts: Tensors = []
        if opts.rootRank == self.backend.rank:
            parts = output.view(self.backend.size, *input.shape).unbind()
        return self.gather([parts], [input], opts)

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> dist.Work:
        listed = _only(inputs) if inputs else None
        return self._wrap(
            self._gate(opts).scatter(_only(outputs), listed, None, opts.rootRank, opts.asyncOp)
        )

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any) -> dist.Work:
        return self._wrap(self._gate(opts).all_to_all(outputs, inputs, opts.asyncOp))

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_sizes: Any, input_sizes: Any, opts: Any
    ) -> dist.Work:
        output_sizes = output_sizes if len(output_sizes) else None
        input_sizes = input_sizes if len(input_sizes) else None
        return self._wrap(
            self._gate(opts).all_to_all_single(
                output, input, output_sizes, input_sizes, opts.asyncOp
            )
        )

    def barrier(self, opts: Any) -> dist.Work:
        state = self.state
        try:
            if state.routes and (accelerator := self._barriers_accelerator(opts)):
                call = state.check("barrier", opts.asyncOp)
                call.transport = accelerator
                call.timeout = parse_duration(opts.timeout) if opts.timeout > _NO_TIME else None
                return self._wrap(state.submit(call, opts.asyncOp))
            if opts.timeout > _NO_TIME and not opts.asyncOp:
                return self._wrap(self.backend.barrier(timeout=opts.timeout))
            return self._wrap(self._gate(opts).barrier(opts.asyncOp))
        except CommTimeoutError as error:  # at a barrier, the late rank is often only busy
            remedy = "To wait longer, pass a timeout to init_process_group or new_group."
            raise CommTimeoutError(f"{error}\n{remedy}", error.ranks) from None

    # Sends and receives.

    def send(self, tensors: Tensors, dstRank: int, tag: int) -> dist.Work:
        return self._transfer("send", tensors, tag, dstRank)

    def recv(self, tensors: Tensors, srcRank: int, tag: int) -> dist.Work:
        return self._transfer("recv_at_most", tensors, tag, srcRank)

    def recv_anysource(self, tensors: Tensors, tag: int) -> dist.Work:
        return self._transfer("recv_at_most", tensors, tag, None)

    # torch's coalescing manager fuses the collectives that it can by itself, and the others start
    # as they come. Its sends and receives start together, since NCCL's could deadlock one by one.

    def start_coalescing(self) -> None:
        self.batch = []

    def end_coalescing(self) -> dist.Work:
        works, self.batch = self.batch or [], None
        self._start_collected()
        return self._wrap(all_of("the coalescing block", works))

    # Lifetime.

    def set_timeout(self, timeout: timedelta) -> None:
        self.state.set_timeout(parse_duration(timeout))

    def split(
        self, group_ranks: Sequence[int], timeout: timedelta | None, pg_options: Any, name: str
    ) -> "Bridge | None":
        """As in torch, the part has its parent's device and, unless it is given any, options."""
        backend = self.backend
        if backend.rank not in group_ranks:
            return None
        members = [backend.get_global_rank(rank) for rank in group_ranks]
        options = {**self.state.origin.device_options, "group_name": name}
        options |= {} if pg_options is None else {"pg_options": pg_options}
        return Bridge(new_group(backend, members, timeout, None, None, False, options))

    def bound_device(self) -> torch.device | None:
        """The `device_id`, if it takes that device's tensors. torch gives any group the world's."""
        device = self.state.origin.device_options.get("device_id")
        return device if device is not None and device.type in self.backend.device_types else None

    def shutdown(self) -> None:
        self.on_shutdown()
        if self.holders is None:
            self.backend.destroy_process_group()
        elif len(self.holders) < 2:
            self.state.destroy()

    def _barriers_accelerator(self, opts: Any) -> Primitives | None:
        """A barrier that names a device, as each does under `device_id`, waits for its stream."""
        # torch's dispatcher passes on only the `device_ids`.
        device = opts.device or self.state.origin.device_options.get("device_id")
        kinds = [kind for kind in self.state.routes if kind != "cpu"]
        is_asked = opts.device_ids or (device is not None and device.type in kinds)
        return self.state.routes[kinds[0]] if is_asked and kinds else None

    def _gate(self, opts: Any) -> Any:
        """The group's gate, unless the call needs what that cannot be told."""
        state = self.state
        if (state.off and in_object_collective()) or opts.timeout > _NO_TIME:
            return Entries(functools.partial(self._call_specially, opts.timeout))
        return state.gate

    def _call_specially(self, timeout: timedelta, op: str, *arguments: Any) -> Any:
        state = self.state
        call = state.check(op, *arguments)
        if state.off and in_object_collective():
            return state.run_internal(call)
        call.timeout = parse_duration(timeout)
        return state.submit(call, arguments[-1])

    def _in_steps(
        self, name: str, result: Tensors, steps: Callable[..., Any], *arguments: Any
    ) -> dist.Work:
        """For the forms that are several of our calls. They block."""
        steps(self.backend, *arguments)
        return self._wrap(finished(name, [*result]))

    def _transfer(self, op: str, tensors: Tensors, tag: int, peer: int | None) -> dist.Work:
        state, tensor = self.state, tensors[0] if len(tensors) == 1 else _only(tensors)
        is_internal = "p2p" in state.off and in_object_collective()
        if self.batch is None and peer != self.backend.rank and not is_internal:
            return self._wrap(getattr(state.gate, op)(tensor, tag, None, peer, True))
        arguments = tensor, tag, None, peer
        call = state.check(op, *arguments, True)
        if is_internal:
            call.internal = True
            return self._wrap(state.transfer(call, True))
        self._collected.append(((op, *arguments), work := _Collected(call, self._start_collected)))
        sends = sum(entry[0] == "send" for entry, _ in self._collected)
        if self.batch is None and 2 * sends == len(self._collected):  # each has its other half
            self._start_collected()
        return self._wrap(work)

    def _start_collected(self) -> None:
        collected, self._collected = self._collected, []
        try:
            started = self.state.gate.start_transfers([entry for entry, _ in collected])
        except Exception as error:
            for _, work in collected:
                work.release(finished(work.name, [], error))
            raise
        for (_, work), transfer in zip(collected, started, strict=True):
            work.release(transfer)

    def _wrap(self, work: Any) -> dist.Work:
        if work is None:
            return FinishedWork()
        if self.batch is not None:
            self.batch.append(work)
        return BridgeWork.of(work, self.backend)


class _Collected(Deferred):
    """A wait starts it, since torch does not end its coalescing block on an exception."""

    def __init__(self, call: Any, start: Callable[[], None]) -> None:
        super().__init__(call.name, call.result)
        self._start = start

    def wait_for(self, seconds: float | None) -> bool:
        if not self.stages:
            self._start()
        return super().wait_for(seconds)


def define_methods(
    cls: type, make: Callable[[str, Callable[..., Any]], Callable[..., Any]]
) -> None:
    """Gives one of torch's classes each of the bridge's methods, as `make(name, method)`."""
    for name, aliases in METHODS.items():
        for spelling in (name, *aliases):
            setattr(cls, spelling, uncompiled(make(spelling, getattr(Bridge, name))))


def _op(opts: Any) -> Any:
    return _OPS.get(hash(op := opts.reduceOp), op)


def _only(values: Sequence[Any]) -> Any:
    if len(values) != 1:
        raise ValueError(f"this call takes one tensor from each rank, not {len(values)}")
    return values[0]
