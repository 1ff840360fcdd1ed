"""All that torch 2.8 to 2.13 need, where a c10d backend cannot be written in Python.

There the bridge stands in for the whole process group, and the few parts of torch.distributed that
go around such a group are wrapped. For every other group they do what they did before.
"""

# mypy: disable-error-code="override"

import functools
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d

from .._base import torch_internals as internals
from .._base.errors import UnsupportedError
from .bridge import NAME, Bridge, define_methods
from .native import add_native_methods
from .redirect import redirect

# Each method's options; how deep in lists each argument before them lies, where its other overloads
# take it bare; and the options that those overloads take as arguments.
_REDUCES, _ROOTED = {"op": "reduceOp"}, {"root": "rootRank"}
_FORMS: dict[str, tuple[Any, tuple[int, ...], dict[str, str]]] = {
    "allreduce": (c10d.AllreduceOptions, (1,), _REDUCES),
    "allreduce_coalesced": (c10d.AllreduceCoalescedOptions, (0,), {}),
    "reduce": (c10d.ReduceOptions, (1,), _ROOTED | _REDUCES),
    "reduce_scatter": (c10d.ReduceScatterOptions, (1, 2), _REDUCES),
    "reduce_scatter_single": (c10d.ReduceScatterOptions, (0, 0), {}),
    "reduce_scatter_single_coalesced": (c10d.ReduceScatterOptions, (0, 0), {}),
    "broadcast": (c10d.BroadcastOptions, (1,), _ROOTED),
    "allgather": (c10d.AllgatherOptions, (2, 1), {}),
    "all_gather_single": (c10d.AllgatherOptions, (0, 0), {}),
    "all_gather_single_coalesced": (c10d.AllgatherOptions, (0, 0), {}),
    "allgather_coalesced": (c10d.AllgatherOptions, (0, 0), {}),
    "gather": (c10d.GatherOptions, (2, 1), _ROOTED),
    "scatter": (c10d.ScatterOptions, (1, 2), _ROOTED),
    "alltoall": (c10d.AllToAllOptions, (0, 0), {}),
    "all_to_all_single": (c10d.AllToAllOptions, (0, 0, 0, 0), {}),
    "barrier": (c10d.BarrierOptions, (), {}),
}


class LegacyGroup(dist.ProcessGroup):
    def __init__(self, bridge: Bridge, store: dist.Store) -> None:
        self.bridge, self.backend, self._store = bridge, bridge.backend, store
        super().__init__(self.backend.rank, self.backend.size)
        self._name = self._description = ""
        # A mesh splits its groups from a bound world, which torch 2.8 can do only on its own NCCL.
        if hasattr(dist.ProcessGroup, "split_group"):
            self.bound_device_id = bridge.bound_device()
        _wrap_torch()
        add_native_methods(self, bridge)

    def __repr__(self) -> str:
        return f"<torch process group on {self.backend!r}>"

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        self.backend.monitored_barrier(timeout)

    def _start_coalescing(self, device: torch.device) -> None:
        self.bridge.start_coalescing()

    def _end_coalescing(self, device: torch.device) -> dist.Work:
        return self.bridge.end_coalescing()

    def set_timeout(self, timeout: timedelta) -> None:
        self.bridge.set_timeout(timeout)

    def abort(self) -> None:
        self.backend.abort()

    def shutdown(self) -> None:
        self.bridge.shutdown()

    # ProcessGroup leaves these to its C++ backends, and this one has none.

    def size(self) -> int:
        """In Python, as the compiler of torch 2.8 takes a subclass for an ordinary object."""
        return self.backend.size

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> dist.Store:
        return self._store

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device(kind) for kind in self.backend.device_types]

    def _get_backend(self, device: torch.device) -> Any:
        """torch asks only what its C++ backend can do besides the ops."""
        return SimpleNamespace(
            name=self.getBackendName,
            supports_splitting=True,
            eager_connect_single_device=lambda device: None,  # it has connected already
            _set_sequence_number_for_group=lambda: None,
            supports_shrinking=True,
            supports_coalescing=False,
            supports_tensor_alloc=lambda device: False,
            options=None,
            shrink=functools.partial(_refuse, "shrink_group"),
        )

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: Any = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: Any = None,
    ) -> "LegacyGroup | None":
        name = group_name or f"{self._name}:split:{list(ranks)}"
        if not (bridge := self.bridge.split(ranks, timeout, opts, name)):
            return None
        group = LegacyGroup(bridge, dist.PrefixStore(f"{name}/", self._store))
        group._name, group._description = name, group_desc or f"{self._description}:split"
        return group


def _refuse(what: str, *arguments: Any) -> NoReturn:
    raise UnsupportedError(
        f"{what} on commbackend needs torch 2.14 or later, not {torch.__version__}"
    )


def _with_overloads(name: str, method: Callable[..., dist.Work]) -> Callable[..., dist.Work]:
    kind, depths, fields = _FORMS.get(method.__name__, (None, (), {}))

    def call(self: LegacyGroup, *arguments: Any, **keywords: Any) -> dist.Work:
        if kind and not isinstance(arguments[-1] if arguments else keywords.get("opts"), kind):
            given = dict(zip(fields, arguments[len(depths) :], strict=False)) | keywords
            opts = given.pop("opts", None) or kind()
            for key, value in given.items():
                if value is not None:
                    setattr(opts, fields.get(key, key), value)
            arguments, keywords = (*map(_nested, arguments, depths), opts), {}
        try:
            return method(self.bridge, *arguments, **keywords)
        except (TypeError, ValueError) as error:
            if _needs_dispatcher(arguments):
                raise UnsupportedError(
                    f"{error}. torch.distributed takes it from torch 2.14"
                ) from None
            raise

    return call


def _nested(value: Any, depth: int) -> Any:
    if depth == 2:
        return [value] if value and isinstance(value[0], Tensor) else value
    return [value] if depth and isinstance(value, Tensor) else value


def _needs_dispatcher(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_needs_dispatcher, value))
    is_tensor = isinstance(value, Tensor)
    return is_tensor and (
        value.is_meta or type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__
    )


define_methods(LegacyGroup, _with_overloads)


@functools.cache
def _wrap_torch() -> object:
    """Returns what must stay alive."""
    redirect(dist.monitored_barrier, _monitored_barrier)
    redirect(dist.batch_isend_irecv, _batch_isend_irecv)
    _keep_join_handles()
    library = torch.library.Library("_c10d_functional", "IMPL")
    for device in ("CPU", "CUDA", "XPU"):
        library.impl("all_gather_into_tensor_out", _all_gather_into, device)
    return library


def _monitored_barrier(
    original: Any, group: Any = None, timeout: Any = None, wait_all_ranks: bool = False
) -> Any:
    """torch's insists on a backend named gloo."""
    if isinstance(ours := group or dist.group.WORLD, LegacyGroup):
        return ours.monitored_barrier(timeout, wait_all_ranks)
    return original(group, timeout, wait_all_ranks)


def _batch_isend_irecv(original: Any, p2p_op_list: Any) -> Any:
    """torch's would start the transfers one by one, on which NCCL can deadlock."""
    internals.check_p2p_ops(p2p_op_list)
    ours = p2p_op_list[0].group or dist.group.WORLD
    if not isinstance(ours, LegacyGroup) or torch.compiler.is_compiling():
        return original(p2p_op_list)
    ours.bridge.start_coalescing()
    try:
        return original(p2p_op_list)
    finally:
        ours.bridge.end_coalescing()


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
    group = internals.group_named(group_name) if named else group_name
    work = group._allgather_base(out, input.contiguous())
    if isinstance(group, LegacyGroup):
        work.wait()
    else:
        internals.register_work(out, work)
    return out
