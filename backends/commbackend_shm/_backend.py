"""`shm`: set-up in Python, and every primitive in the C++ core."""

import ctypes
from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor

from commbackend import BackendUnavailableError, UnsupportedError

from . import _tuning
from ._machine import own_placement
from ._native import NativeBackend

if not (_missing := NativeBackend.unavailable_reason()):
    from . import _core
    from ._memory import share_memory, whole_pages

_LEAST_HEAP_BYTES = 32 << 10  # a smaller tensor would be staged anyway


def simd_levels() -> list[str]:
    """The values that the `simd` option can take on this CPU, the fastest last."""
    return [] if _missing else _core.simd_levels()


class ShmBackend(NativeBackend):
    priority = 100
    option_parsers = _tuning.OPTION_PARSERS

    _native: "_core.Group"
    _commbackend_native_path = NativeBackend._commbackend_native_path

    @classmethod
    def details(cls) -> Mapping[str, str]:
        return {} if _missing else {"SIMD": simd_levels()[-1]}

    def do_connect(self) -> None:
        if self.size > _core.MAX_RANKS:
            raise BackendUnavailableError(
                f"shm serves up to {_core.MAX_RANKS} ranks, not {self.size}"
            )
        placement = own_placement(_core.cpu_quota())
        settings, crowded, cores = _tuning.agree(self, placement, simd_levels(), _core.MAX_LANES)
        tuning = _core.Tuning(route=_core.Route[settings.pop("route")], **settings)

        memory, heap = share_memory(
            self,
            self.share,
            tuning.region_bytes(self.size),
            reserved_bytes=_core.CONTROL_BYTES,
            needed_bytes=_core.CONTROL_BYTES + tuning.staging_bytes(self.size),
            with_heap=self.size > 1,
        )
        self._native = _core.Group(
            memory,
            self.rank,
            self.ranks,
            self.group_name,
            self.timeout,
            crowded,
            tuning,
            placement["all_cpus"],
            cores,
            heap,
        )

    def allocate(self, count: int, dtype: torch.dtype) -> Tensor:
        """A flat tensor that peers read where it lies, or an ordinary one if the heap cannot serve.

        It needs no peer. Its storage cannot be resized.
        """
        size = count * dtype.itemsize
        block = self._native.allocate(size) if size >= _LEAST_HEAP_BYTES else None
        if block is None:
            return torch.empty(count, dtype=dtype, device="cpu")
        tensor = torch.frombuffer(block, dtype=dtype)
        vars(tensor.untyped_storage())["resize_"] = _refuse_to_resize
        return tensor

    _commbackend_allocate = allocate

    def do_empty(self, count: int, dtype: torch.dtype) -> Tensor:
        region_bytes = whole_pages(count * dtype.itemsize)
        mapping, _ = share_memory(
            self,
            self._share_by_objects,
            region_bytes,
            reserved_bytes=region_bytes,
            needed_bytes=region_bytes,
        )
        self._native.add_symmetric(mapping)
        region = (ctypes.c_char * region_bytes).from_address(mapping.address(self.rank))
        region.mapping = mapping  # type: ignore[attr-defined]  # the tensor keeps it alive
        return torch.frombuffer(region, dtype=dtype)[:count]

    def _share_by_objects(self, value: Any) -> list[Any]:
        values: list[Any] = [None] * self.size
        self.all_gather_object(values, value)
        return values


def _refuse_to_resize(size: int) -> NoReturn:
    raise UnsupportedError(
        "this tensor lies in shm's shared heap, so its storage cannot be resized. Clone it, or "
        "leave DDP_DISABLE_COMM_MEM unset so that DDP does not take its buckets from the heap"
    )
