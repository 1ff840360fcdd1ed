"""The private names of torch that the framework uses.

A name that is missing raises only when it is used, so that a new torch breaks as little as it must.
"""

import pkgutil
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import torch

from .errors import UnsupportedError

F = TypeVar("F", bound=Callable[..., Any])

NEWEST_TESTED = "2.16"
_RELEASE = tuple(map(int, torch.__version__.split(".")[:2]))
#: Whether a c10d backend can be written in Python.
HAS_PYTHON_BACKENDS = _RELEASE >= (2, 14)
#: Whether torch also reaches such a backend's allocator, and more of a handle than `wait`.
HAS_WHOLE_BACKENDS = _RELEASE >= (2, 16)


class _Missing:
    def __init__(self, path: str) -> None:
        self._path = path

    def __call__(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise UnsupportedError(
            f"torch {torch.__version__} lacks {self._path}, which commbackend uses. The newest "
            f"torch that it was tested on is {NEWEST_TESTED}: upgrade commbackend, or install that"
        )

    __getattr__ = __call__


def find(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return _Missing(path.replace(":", "."))


# What watches a program's operators.
count_dispatch_modes = find("torch._C:_len_torch_dispatch_stack")
get_dispatch_mode = find("torch._C:_get_dispatch_mode")
DispatchModeKey = find("torch._C:_TorchDispatchModeKey")
suspend_dispatch_modes = find("torch.utils._python_dispatch:_disable_current_modes")
is_jit_tracing = find("torch._C:_is_tracing")
is_profiling = find("torch.autograd:_profiler_enabled")
_TensorGuards = find("torch._C:_dynamo.guards.TensorGuards")
register_effect = find("torch._higher_order_ops.effects:_register_effectful_op")
EffectType = find("torch._higher_order_ops.effects:_EffectType")
_eval_frame = find("torch._C:_dynamo.eval_frame")

storage_at = find("torch._C:_construct_storage_from_data_pointer")

# The backward pass.
current_autograd_node = find("torch._C:_current_autograd_node")
current_graph_task = find("torch._C:_current_graph_task_id")
run_backward_code = find("torch.autograd.graph:_engine_run_backward.__code__")
AccumulateGrad = find("torch._C:_functions.AccumulateGrad")
typed_future = find("torch._C:fork")
autograd_engine = find("torch.autograd:Variable._execution_engine")

# torch.distributed.
C10dBackend = find("torch._C:_distributed_c10d.Backend")
c10d_world = find("torch.distributed.distributed_c10d:_world")
default_store = find("torch.distributed.distributed_c10d:_get_default_store")
group_named = find("torch._C:_distributed_c10d._resolve_process_group")
graphs_take_pending_work = find(
    "torch._C:_distributed_c10d._allow_inflight_collective_as_graph_input"
)
register_work = find("torch._C:_distributed_c10d._register_work")
backend_name_of = find("torch.distributed:ProcessGroup._get_backend_name")
backend_on = find("torch.distributed:ProcessGroup._get_backend")
devices_of = find("torch.distributed:ProcessGroup._device_types.fget")
register_backend_on = find("torch.distributed:ProcessGroup._register_backend")
set_default_backend = find("torch.distributed:ProcessGroup._set_default_backend")
set_group_name = find("torch.distributed:ProcessGroup._set_group_name")
set_group_description = find("torch.distributed:ProcessGroup._set_group_desc")


def uncompiled(function: F) -> F:
    """As `torch.compiler.disable`, but with no wrapper to slow a call, and no compiler to load."""
    skip = _eval_frame._FrameAction.SKIP
    _eval_frame.set_code_exec_strategy(
        function.__code__, _eval_frame._FrameExecStrategy(skip, skip)
    )
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


def compile_as(function: Callable[..., Any], stand_in: Callable[..., Any]) -> None:
    """Makes the compiler trace `stand_in`, so that eager calls need not ask whether it is on."""
    vars(function).pop("_torchdynamo_disable", None)
    function._torchdynamo_inline = stand_in  # type: ignore[attr-defined]


def as_override(function: F, name: str) -> F:
    """pybind11 runs the base's method, and not the override again, for a caller of its name."""
    function.__code__ = function.__code__.replace(co_name=name)
    return function


def guard_for(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """The compiler's test of whether other tensors are like these in all but their values."""
    guards = _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return guards.check  # type: ignore[no-any-return]
