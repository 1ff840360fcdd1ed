"""Every private name, symbol and layout of torch that the Python code uses.

None is needed to import the package. A name that this torch lacks is replaced by its fallback, or
raises an error that names the torch when it is used. Those that serve only speed are used only on a
release that has been tested, and never under COMMBACKEND_PLAIN_TORCH. The C++ has its own list, in
`torch_abi.cpp`.
"""

import contextlib
import ctypes
import inspect
import operator
import os
import pkgutil
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch

from .errors import ConfigError, UnsupportedError
from .values import parse_bool

F = TypeVar("F", bound=Callable[..., Any])

NEWEST_TESTED = (2, 16)
_RELEASE = tuple(map(int, torch.__version__.split(".")[:2]))
#: Whether a c10d backend can be written in Python.
HAS_PYTHON_BACKENDS = _RELEASE >= (2, 14)
#: Whether torch also reaches such a backend's allocator, and more of a handle than `wait`.
HAS_WHOLE_BACKENDS = _RELEASE >= (2, 16)


def _wants_plain_torch() -> bool:
    try:
        return parse_bool(os.environ.get("COMMBACKEND_PLAIN_TORCH", "").strip() or "0")
    except ValueError as error:
        raise ConfigError(f"COMMBACKEND_PLAIN_TORCH: {error}") from None


#: Whether the internals that serve only speed may be used.
MAY_USE_FOR_SPEED = not _wants_plain_torch() and _RELEASE <= NEWEST_TESTED


class Use(NamedTuple):
    in_use: bool
    only_for_speed: bool


#: For `commbackend info`, by name. The native core adds its own as it loads.
USES: dict[str, Use] = {}


def choose_native_uses(torch_abi: Callable[[bool], dict[str, bool]]) -> None:
    """`torch_abi` turns those for speed on or off, and says of each of its uses if it is made."""
    needed = torch_abi(False)
    for name, in_use in torch_abi(MAY_USE_FOR_SPEED).items():
        USES[f"C++: {name}"] = Use(in_use, only_for_speed=not needed[name])


class _Missing:
    def __init__(self, name: str) -> None:
        self.__name = name

    def __bool__(self) -> bool:
        return False

    def __call__(self, *arguments: Any, **keywords: Any) -> NoReturn:
        newest = ".".join(map(str, NEWEST_TESTED))
        raise UnsupportedError(
            f"torch {torch.__version__} lacks {self.__name}, which commbackend uses. The newest "
            f"torch that it was tested on is {newest}: upgrade commbackend, or install that"
        )

    __getattr__ = __mro_entries__ = __call__


def _find(path: str, fallback: Any = None, only_for_speed: bool = False) -> Any:
    name, found = path.replace(":", "."), None
    if MAY_USE_FOR_SPEED or not only_for_speed:
        with contextlib.suppress(ImportError, AttributeError):
            found = pkgutil.resolve_name(path)
    USES[name] = Use(found is not None, only_for_speed)
    return found if found is not None else fallback or _Missing(name)


def _getter(path: str) -> Callable[[Any], Any]:
    """Reads an instance's private attribute or method. The path leads to its class's."""
    found = _find(path)
    return found if isinstance(found, _Missing) else operator.attrgetter(path.rpartition(".")[2])


def _setter(path: str) -> Callable[[Any, Any], None]:
    found, name = _find(path), path.rpartition(".")[2]
    return found if isinstance(found, _Missing) else lambda owner, new: setattr(owner, name, new)


# What watches a program's operators.


def _count_graph_tracers() -> int:
    tracing = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return int(tracing is not None and tracing.get_proxy_mode() is not None)


count_dispatch_modes = _find("torch._C:_len_torch_dispatch_stack", _count_graph_tracers)
get_dispatch_mode = _find("torch._C:_get_dispatch_mode")
DispatchModeKey = _find("torch._C:_TorchDispatchModeKey")
suspend_dispatch_modes = _find("torch.utils._python_dispatch:_disable_current_modes")
operator_schema = _find("torch._C:_get_schema")
is_jit_tracing = _find("torch._C:_is_tracing", lambda: torch.jit.is_tracing(), True)
is_profiling = _find("torch.autograd:_profiler_enabled", lambda: False)

# The compiler.

_register_effect = _find("torch._higher_order_ops.effects:_register_effectful_op")
_EffectType = _find("torch._higher_order_ops.effects:_EffectType")
_set_strategy = _find("torch._C:_dynamo.eval_frame.set_code_exec_strategy")
_Strategy = _find("torch._C:_dynamo.eval_frame._FrameExecStrategy")
_FrameAction = _find("torch._C:_dynamo.eval_frame._FrameAction")


def keep_in_order(operator: Any, fake: F) -> F:
    """Makes the compiler neither reorder nor drop an operator's calls, and returns `fake`.

    Where torch cannot be told that, the result raises, so that only compiling the operator fails.
    """
    if not (_register_effect and _EffectType):
        return _EffectType and _register_effect  # type: ignore[no-any-return]
    _register_effect(operator, _EffectType.ORDERED)
    return fake


def uncompiled(function: F) -> F:
    """As `torch.compiler.disable`, but with no wrapper to slow a call, and no compiler to load."""
    if _set_strategy and _Strategy and _FrameAction:
        _set_strategy(function.__code__, _Strategy(_FrameAction.SKIP, _FrameAction.SKIP))
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


def compile_as(function: Callable[..., Any], stand_in: Callable[..., Any]) -> None:
    """Makes the compiler trace `stand_in`, so that eager calls need not ask whether it is on."""
    vars(function).pop("_torchdynamo_disable", None)
    function._torchdynamo_inline = stand_in  # type: ignore[attr-defined]


# Tensors, storages and futures.


def _storage_from_buffer(address: int, device: torch.device, size: int) -> torch.UntypedStorage:
    memory = (ctypes.c_char * size).from_address(address)
    return torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()


storage_at = _find("torch._C:_construct_storage_from_data_pointer", _storage_from_buffer, True)
storage_identity = _getter("torch:UntypedStorage._cdata")
version_of = _getter("torch:Tensor._version")
lazy_clone = _find("torch:_lazy_clone")
make_subclass = _find("torch:Tensor._make_subclass")
swap_tensor_impl = _find("torch._C:_swap_tensor_impl")
no_torch_function = _find("torch._C:_disabled_torch_function_impl", torch.Tensor.__torch_function__)
flatten_tensors = _find("torch._utils:_flatten_dense_tensors")
unflatten_tensors = _find("torch._utils:_unflatten_dense_tensors")
copy_each = _find("torch:_foreach_copy_")
below_autograd = _find("torch._C:_AutoDispatchBelowADInplaceOrView")
_set_unwrap_function = _find("torch._C:Future._set_unwrap_func")


def fail_future(future: Any, error: Exception, raise_error: Callable[[Exception], None]) -> None:
    """As `set_exception`, but it is `raise_error` that raises in each of the future's readers."""
    if not _set_unwrap_function:
        return future.set_exception(error)  # type: ignore[no-any-return]
    _set_unwrap_function(future, raise_error)
    future.set_result(error)


# The backward pass.

current_autograd_node = _find("torch._C:_current_autograd_node")
current_graph_task = _find("torch._C:_current_graph_task_id")
autograd_engine = _find("torch.autograd:Variable._execution_engine")
typed_future = _find("torch._C:fork")
run_backward_code = _find("torch.autograd.graph:_engine_run_backward.__code__", None, True)
AccumulateGrad = _find("torch._C:_functions.AccumulateGrad", None, True)

# torch.distributed.

_C10D = "torch._C:_distributed_c10d"
C10dBackend = _find(f"{_C10D}.Backend")
c10d_world = _find("torch.distributed.distributed_c10d:_world")
default_store = _find("torch.distributed.distributed_c10d:_get_default_store")
check_p2p_ops = _find("torch.distributed.distributed_c10d:_check_p2p_op_list")
abort_process_group = _find("torch.distributed.distributed_c10d:_abort_process_group")
new_group_helper = _find("torch.distributed.distributed_c10d:_new_process_group_helper")
split_source = _find("torch.distributed.distributed_c10d:_get_split_source")
group_named = _find(f"{_C10D}._resolve_process_group")
graphs_take_pending_work = _find(
    f"{_C10D}._allow_inflight_collective_as_graph_input", lambda: False
)
register_work = _find(f"{_C10D}._register_work")
backend_name_of = _find(f"{_C10D}.ProcessGroup._get_backend_name")
backend_on = _find(f"{_C10D}.ProcessGroup._get_backend")
devices_of = _getter(f"{_C10D}.ProcessGroup._device_types")
register_backend_on = _find(f"{_C10D}.ProcessGroup._register_backend")
set_default_backend = _find(f"{_C10D}.ProcessGroup._set_default_backend")
set_group_name = _find(f"{_C10D}.ProcessGroup._set_group_name")
set_group_description = _find(f"{_C10D}.ProcessGroup._set_group_desc")
sequence_number_of = _getter(f"{_C10D}.Backend._get_sequence_number_for_group")
timeout_option = _getter(f"{_C10D}.Backend.Options._timeout")
set_timeout_option = _setter(f"{_C10D}.Backend.Options._timeout")
GlooOptions = _find(f"{_C10D}.ProcessGroupGloo._Options")
set_gloo_devices = _setter(f"{_C10D}.ProcessGroupGloo._Options._devices")
set_gloo_threads = _setter(f"{_C10D}.ProcessGroupGloo._Options._threads")
default_timeout_setter = _getter(f"{_C10D}.ProcessGroupGloo._set_default_timeout")
copy_of_buckets = _find(f"{_C10D}.Reducer._get_zeros_like_grad_buckets")
start_coalescing = operator.methodcaller("_start_coalescing")
end_coalescing = operator.methodcaller("_end_coalescing")


def send_all_groups_to(backend: str, place: tuple[Any, int, int]) -> None:
    """For a replay: torch's groups all get this backend, and meet at this store, rank and size."""
    c10d: Any = torch.distributed.distributed_c10d
    make = _find("torch.distributed.distributed_c10d:_new_process_group_helper")

    def make_ours(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(make).bind(*args, **kwargs).arguments
        return make(**given | {"backend": backend})

    c10d._new_process_group_helper = make_ours
    c10d.rendezvous = lambda *args, **kwargs: iter([place])


def as_override(function: F, name: str) -> F:
    """pybind11 runs the base's method, and not the override again, for a caller of its name."""
    function.__code__ = function.__code__.replace(co_name=name)
    return function


# torch's libraries.

_VTABLE_HEADER_BYTES = 2 * ctypes.sizeof(ctypes.c_void_p)
_library_path = _find("torch._C:__file__")


def library() -> ctypes.CDLL:
    """Finds the symbols of torch's libraries, and of those that they link to."""
    return ctypes.CDLL(_library_path or _library_path())


def _gloo_transfer_aborts() -> dict[int, Any]:
    """By the address of its class's vtable."""
    aborts = {}
    for kind in ("Send", "Recv"):
        name, label = f"N4c10d16ProcessGroupGloo8{kind}Work", f"ProcessGroupGloo::{kind}Work::abort"
        try:
            vtable = ctypes.addressof(ctypes.c_void_p.in_dll(library(), f"_ZTV{name}E"))
            aborts[vtable + _VTABLE_HEADER_BYTES] = library()[f"_Z{name}5abortEv"]
        except (ValueError, AttributeError, OSError, UnsupportedError):
            USES[label] = Use(False, False)
        else:
            USES[label] = Use(True, False)
    return aborts


_GLOO_ABORTS = _gloo_transfer_aborts()


def abort_gloo_transfer(work: Any) -> None:
    """Ends a wait for a send or receive. Where torch does not export that, the wait goes on.

    torch has the method in C++ only. The object's vtable proves its class before it is called.
    """
    pointer = ctypes.c_void_p.from_address
    transfer = pointer(id(work) + object.__basicsize__)  # a pybind11 instance's first field
    if transfer.value and (abort := _GLOO_ABORTS.get(pointer(transfer.value).value or 0)):
        abort(transfer)
