"""Under `--wrap`, shows the calls on torch's groups to their companions.

Every call passes torch's dispatcher, whether it comes from Python, from DDP's C++ or from a
compiled graph. So once a switch or an observer is first on, a kernel of ours stands there, just
before the backend's.
"""

import contextlib
import functools
import logging
import sys
import threading
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from .._base import torch_internals as internals
from .._base.arithmetic import ReduceOp
from .._base.errors import CommError
from .._base.torch_internals import uncompiled
from .._group.backend import Backend
from .._ops.call import Call, Watcher
from .._ops.checks import Checks
from .._ops.table import OPS
from .._runtime.work import finished
from .bridge import NAME, Bridge, Entries
from .callers import in_object_collective, is_counting_for_join
from .companion import Companion, companions
from .sharing import bridge_of
from .watched_work import WatchedWork
from .work import BridgeWork

# The bridge's method for each of c10d's operators.
_METHODS = {
    "allreduce_": "allreduce",
    "allreduce_coalesced_": "allreduce_coalesced",
    "reduce_": "reduce",
    "reduce_scatter_": "reduce_scatter",
    "_reduce_scatter_base_": "reduce_scatter_single",
    "reduce_scatter_tensor_coalesced_": "reduce_scatter_single_coalesced",
    "broadcast_": "broadcast",
    "allgather_": "allgather",
    "_allgather_base_": "all_gather_single",
    "allgather_into_tensor_coalesced_": "all_gather_single_coalesced",
    "gather_": "gather",
    "gather_into_tensor_": "gather_single",
    "scatter_": "scatter",
    "alltoall_": "alltoall",
    "alltoall_base_": "all_to_all_single",
    "barrier": "barrier",
    "send": "send",
    "recv_": "recv",
    "recv_any_source_": "recv_anysource",
}
# The arguments that the bridge takes after the tensors, and not as options.
_PLAIN_ARGUMENTS = ("output_split_sizes", "input_split_sizes", "dst", "src", "tag")
_REDUCE_OPS = {op.value: op for op in ReduceOp}
# The last of the dispatcher's keys before a device's own, so tensor subclasses and modes are past.
_KEY = torch.DispatchKey.BackendSelect

_latest = threading.local()


class _Reader(Bridge):
    """Gives the `Call` that c10d's arguments make, where the bridge would run it."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def _gate(self, opts: Any) -> Any:
        return Entries(self._check)

    def _check(self, op: str, *arguments: Any) -> Call:
        transports = dict.fromkeys(("cpu", "cuda", "xpu"), self.backend)
        return OPS[op].check(
            OPS[op], Checks(self.backend, op, transports, "--wrap"), *arguments[:-1]
        )

    def _wrap(self, work: Any) -> Any:
        return work

    def _transfer(self, op: str, tensors: Sequence[Any], tag: int, peer: int | None) -> Any:
        (tensor,) = tensors
        return self._check(op, tensor, tag, None, peer, True)

    def _in_steps(self, name: str, result: Any, steps: Callable[..., Any], *arguments: Any) -> Any:
        raise ValueError(f"this form of {name} is no single call")

    def barrier(self, *tensor_and_options: Any) -> Any:
        return self._check("barrier", True)


@functools.cache
def intercept_calls() -> object:
    """Returns what must stay alive. It stays, since other threads may be inside the dispatcher."""
    library = torch.library.Library("c10d", "IMPL")
    for name, method in _METHODS.items():
        if hasattr(torch.ops.c10d, name):
            operator = getattr(torch.ops.c10d, name).default
            library.impl(name, _kernel(operator, method), _KEY.name, with_keyset=True)
    return library


def _kernel(operator: Any, method: str) -> Callable[..., Any]:
    schema = internals.operator_schema(operator.name(), "")
    names = [argument.name for argument in schema.arguments]
    place, returns_tensors = names.index("process_group"), len(schema.returns) == 2

    def kernel(keys: Any, *arguments: Any) -> Any:
        keys, group = keys.remove(_KEY), dist.ProcessGroup.unbox(arguments[place])
        call = None
        if (companion := companions.get(group)) is None:
            _say_if_missed(group)
        elif companion.wants_calls:
            given = dict(zip(names, arguments, strict=False))  # torch leaves out the defaults
            call = _admit(companion, method, arguments[:place], given)
        if call and call.off:
            work = _boxed(_skip(companion, call))  # type: ignore[arg-type]
            return (arguments[0], work) if returns_tensors else work
        if not (call and call.watch):
            return operator.redispatch(keys, *arguments)
        try:
            result = operator.redispatch(keys, *arguments)
        except BaseException as error:
            call.watch.end(error)
            raise
        is_on_host = keys.has(torch.DispatchKey.CPU)
        work = result[1] if returns_tensors else result
        needs_outputs = call.needs_outputs and call.outputs
        work = dist.Work.unbox(work) if is_on_host or needs_outputs else None
        if needs_outputs and work is not None:
            work = _boxed(WatchedWork(work, call))
            return (result[0], work) if returns_tensors else work
        _end_with(work, call.watch)
        return result

    return uncompiled(kernel)


def _admit(
    companion: Companion, method: str, tensors: Sequence[Any], given: dict[str, Any]
) -> Call | None:
    """None for what only torch understands, such as a sparse tensor."""
    state, is_async = companion.state, given.get("async_op", True)
    arguments = [*tensors, *(given[name] for name in given if name in _PLAIN_ARGUMENTS)]
    # The dispatcher hides PREMUL_SUM's factor, so that op is seen as the sum. In torch 2.9 it
    # hides the op too.
    op_number = getattr(given.get("reduce_op"), "op", None)
    if "tag" not in given:
        op = _REDUCE_OPS.get(op_number(), ReduceOp.SUM) if op_number else ReduceOp.SUM
        root = given.get("root_rank")
        arguments.append(SimpleNamespace(reduceOp=op, rootRank=root, asyncOp=is_async))
    try:
        call: Call = getattr(_Reader(companion.backend), method)(*arguments)
    except (TypeError, ValueError, AttributeError, CommError):
        return None
    call.reduce_op = call.reduce_op if op_number else None
    call.internal, call.is_wrapped = in_object_collective(), True
    state.admit(call, is_async)
    state.health.collectives += call.family != "p2p"
    if watch := call.watch:
        state.health.guard(call, lambda: watch.begin(call))
    return call


def _skip(companion: Companion, call: Call) -> dist.Work:
    with call.watch or contextlib.nullcontext():
        call.run()
    return BridgeWork.of(finished(call.name, call.result), companion.backend)


def _boxed(work: dist.Work) -> Any:
    """A handle of ours, in the form in which a kernel returns it."""
    is_for_python = sys._getframe(2).f_globals is vars(dist.distributed_c10d)
    if internals.HAS_WHOLE_BACKENDS or not is_for_python or is_counting_for_join():
        return work.boxed()
    # Before torch 2.16, the form that C++ can keep has only `wait` and the future. A caller in
    # Python gets the handle itself, if that is still alive when the dispatcher returns.
    _latest.work = work
    return dist.Work.boxed(work)


def _end_with(work: Any, watch: Watcher) -> None:
    """A call counts as ended once it has started if it is on a device, or has no future."""

    def end(future: Any) -> None:
        try:
            future.value()
        except Exception as error:
            watch.end(error)
        watch.end(None)

    try:
        future = work.get_future()
    except (RuntimeError, AttributeError):
        watch.end(None)
    else:
        future.add_done_callback(end)


def _say_if_missed(group: dist.ProcessGroup) -> None:
    """`commbackend run` has spoken already of those that torch.distributed made."""
    if group not in internals.c10d_world.pg_map and not bridge_of(group):
        _say_missed(group.name(), group.size())


@functools.cache
def _say_missed(backend: str, size: int) -> None:
    logging.getLogger(NAME).warning(
        "commbackend run: --wrap cannot reach a group of %d on %s, which the script built by hand",
        size,
        backend,
    )
