"""The c10d backend, which torch's dispatcher reaches: from compiled graphs, tracers and modes."""

import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._base.errors import UnsupportedError
from .._base.torch_internals import HAS_WHOLE_BACKENDS, C10dBackend, timeout_option
from .._setup.subgroups import without_ranks
from .bridge import NAME, Bridge, define_methods
from .sharing import TORCH, as_default

#: A thread that sets `work` to None finds there the handle of its next call, unwrapped.
last_made = threading.local()


class TorchBackend(C10dBackend):  # type: ignore[misc]
    supports_splitting = supports_shrinking = True

    def __init__(self, bridge: Bridge, device_type: str) -> None:
        super().__init__(bridge.backend.rank, bridge.backend.size)
        self.bridge, self._device_type = bridge, device_type
        self._calls = 0

    def getBackendName(self) -> str:
        return NAME

    @property
    def supports_coalescing(self) -> bool:
        """With it `batch_isend_irecv` gives one handle, as on NCCL; else one each, as on Gloo."""
        return self._device_type != "cpu"

    @property
    def options(self) -> Any:
        return C10dBackend.Options(NAME, timedelta(seconds=self.bridge.backend.timeout))

    def _get_sequence_number_for_group(self) -> int:
        return self._calls

    def _set_sequence_number_for_group(self) -> None:
        """Every rank counts from 0."""

    def start_coalescing(self) -> None:
        self.bridge.start_coalescing()

    def end_coalescing(self) -> dist.Work:
        return self.bridge.end_coalescing()

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        timeout = getattr(opts, "timeout", opts)  # torch's C++ passes options, and Python a time
        self.bridge.backend.monitored_barrier(timeout if timeout > timedelta() else None)

    def set_timeout(self, timeout: timedelta) -> None:
        self.bridge.set_timeout(timeout)

    def supports_tensor_alloc(self, device: Any) -> bool:
        return HAS_WHOLE_BACKENDS and self._allocator() is not None

    def allocate_tensor(self, size: int, *, dtype: torch.dtype, device: torch.device) -> Tensor:
        """For DDP and FSDP2, if they are told to ask: memory that the peers read where it lies."""
        allocate = self._allocator() if torch.device(device).type == self._device_type else None
        if allocate is None:
            return torch.empty(size, dtype=dtype, device=device)
        if dtype.is_complex:  # DDP would go on to treat the bucket as one of real numbers
            raise UnsupportedError(
                "DDP cannot take a bucket of complex numbers from shm's shared heap; "
                "leave DDP_DISABLE_COMM_MEM unset"
            )
        return allocate(size, dtype)

    def _allocator(self) -> Callable[[int, torch.dtype], Tensor] | None:
        return self.bridge.state.main_engine.allocator() if self._device_type == "cpu" else None

    def eager_connect_single_device(self, device: torch.device) -> None:
        """It has connected already."""

    def perform_nocolor_split(self, device: torch.device) -> None:
        """Only a subgroup's members take part in making it."""

    def split(self, store: Any, ranks: Sequence[int], opts: Any) -> "TorchBackend | None":
        # Without `pg_options`, torch passes a copy of our own `options`.
        given = None if type(opts) is C10dBackend.Options else opts
        bridge = self.bridge.split(ranks, timeout_option(opts), given, opts.group_name)
        return TorchBackend(bridge, self._device_type) if bridge else None

    def shrink(self, ranks_to_exclude: Sequence[int], *flags_and_options: Any) -> "TorchBackend":
        bridge = Bridge(without_ranks(self.bridge.backend, ranks_to_exclude))
        if self.bridge.holders is not None:
            as_default(bridge, self.bridge.holders | {TORCH})
        return TorchBackend(bridge, self._device_type)

    def abort(self) -> None:
        self.bridge.backend.abort()

    def shutdown(self) -> None:
        self.bridge.shutdown()


def _forward(name: str, method: Callable[..., dist.Work]) -> Callable[..., dist.Work]:
    is_collective = not name.startswith(("send", "recv"))

    def forward(self: TorchBackend, *arguments: Any, **keywords: Any) -> dist.Work:
        self._calls += is_collective
        work = method(self.bridge, *arguments, **keywords)
        if getattr(last_made, "work", False) is None:
            last_made.work = work
        return work

    return forward


define_methods(TorchBackend, _forward)
