"""NCCL and XCCL, as torch's classes for them differ."""

import copy
import importlib
import importlib.metadata
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d

from commbackend import BackendUnavailableError, ReduceOp
from commbackend._base import torch_internals as internals

from ._streamed import EXACT_OPS, AcceleratorBackend

_IPEX = "intel_extension_for_pytorch"


class TorchNCCLBackend(AcceleratorBackend):
    """NVIDIA's GPUs, and AMD's through RCCL."""

    device_types = ("cuda",)
    _float_ops = (*EXACT_OPS, ReduceOp.AVG)

    @classmethod
    def unavailable_reason(cls) -> str | None:
        if not dist.is_nccl_available():
            return f"torch {torch.__version__} was built without NCCL; install a CUDA or ROCm build"
        if not torch.cuda.device_count():
            return "no GPU is visible; check the driver and CUDA_VISIBLE_DEVICES"
        return None

    @classmethod
    def details(cls) -> Mapping[str, str]:
        if not dist.is_nccl_available():
            return {}
        version = ".".join(map(str, torch.cuda.nccl.version()))
        return {"nccl": version, "devices": str(torch.cuda.device_count())}

    def do_connect(self) -> None:
        self._groups_collectives = not _is_nccl2()  # which groups only sends and receives
        super().do_connect()

    def do_empty(self, count: int, dtype: torch.dtype) -> Tensor:
        """Memory that is registered with the communicator, where the GPUs can multicast to it."""
        if not count or not self._group.supports_tensor_alloc(self.device):
            return super().do_empty(count, dtype)
        tensor: Tensor = self._group.allocate_tensor(count, dtype=dtype, device=self.device)
        return tensor

    def _create_group(
        self, store: dist.Store, rank: int, size: int, timeout: timedelta, **settings: Any
    ) -> Any:
        kind: Any = dist.ProcessGroupNCCL
        arguments = [store, rank, size, _options(self, kind.Options, timeout, settings)]
        if _is_nccl2():
            arguments.append(self.device)
        group = kind(*arguments)
        group.eager_connect_single_device(self.device)
        return group


class TorchXCCLBackend(AcceleratorBackend):
    """Intel's GPUs, through oneCCL."""

    device_types = ("xpu",)

    @classmethod
    def unavailable_reason(cls) -> str | None:
        if not dist.is_xccl_available():
            return f"torch {torch.__version__} was built without XCCL; install an XPU build"
        if not torch.xpu.device_count():
            return "no Intel GPU is visible; check the driver and ZE_AFFINITY_MASK"
        return None

    @classmethod
    def details(cls) -> Mapping[str, str]:
        facts = {"devices": str(torch.xpu.device_count())} if dist.is_xccl_available() else {}
        return {**facts, "ipex": version} if (version := _ipex_version()) else facts

    def do_connect(self) -> None:
        if version := _ipex_version():
            try:  # before the device is first used, since it brings its own kernels for it
                importlib.import_module(_IPEX)
            except (ImportError, OSError) as error:
                text = f"{_IPEX} {version} failed to load ({error}); reinstall or remove it"
                raise BackendUnavailableError(f"xccl is unavailable: {text}") from error
        super().do_connect()

    def _create_group(
        self, store: dist.Store, rank: int, size: int, timeout: timedelta, **settings: Any
    ) -> Any:
        kind: Any = c10d.ProcessGroupXCCL
        if not hasattr(kind, "Options"):  # torch 2.8
            return kind(store, rank, size)
        return kind(store, rank, size, _options(self, kind.Options, timeout, settings))


def _is_nccl2() -> bool:
    """Whether torch's NCCL backend is the implementation that replaced the first one in 2.16."""
    return dist.ProcessGroupNCCL is getattr(c10d, "ProcessGroupNCCL2", None)


def _options(
    backend: AcceleratorBackend, kind: type, timeout: timedelta, settings: Mapping[str, Any]
) -> Any:
    """The program's `pg_options`, unless they are meant for another device's backend."""
    given = backend.options.get("pg_options")
    options: Any = copy.copy(given) if isinstance(given, kind) else kind()
    internals.set_timeout_option(options, timeout)
    for name, value in settings.items():
        if hasattr(options, name):  # XCCL's have gained their fields one release after another
            setattr(options, name, value)
    return options


def _ipex_version() -> str | None:
    """Of Intel's extension, if it is installed for this torch. Its last release is for 2.8."""
    try:
        version = importlib.metadata.version(_IPEX)
    except importlib.metadata.PackageNotFoundError:
        return None
    return version if version.split(".")[:2] == torch.__version__.split(".")[:2] else None
