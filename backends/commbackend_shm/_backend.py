"""`shm`: set-up in Python, and every primitive in the C++ core."""

import ctypes
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from commbackend import Backend, BackendUnavailableError, CommError, ReduceOp
from commbackend.plugin import Message, Shortcuts, Transfer

from . import _tuning
from ._machine import own_placement

try:
    from . import _core
    from ._memory import share_memory, whole_pages

    _missing = None
except ImportError as error:
    _missing = f"its C++ extension did not load ({error}); reinstall with a C++20 compiler"


_LEAST_HEAP_BYTES = 32 << 10  # a smaller tensor would be staged anyway


def simd_levels() -> list[str]:
    """The values that the `simd` option can take on this CPU, the fastest last."""
    return [] if _missing else _core.simd_levels()


class ShmBackend(Backend):
    priority = 100
    option_parsers = _tuning.OPTION_PARSERS

    _native: "_core.Group"

    @classmethod
    def unavailable_reason(cls) -> str | None:
        return _missing if sys.platform == "linux" else "it needs Linux; use 'gloo'"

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

    def do_abort(self, cause: CommError) -> None:
        self._native.abort(type(cause), str(cause).encode(errors="replace").decode(), cause.ranks)

    def do_close(self) -> None:
        if hasattr(self, "_native"):
            self._native.close()

    def do_set_timeout(self, seconds: float) -> None:
        self._native.set_timeout(seconds)

    def do_skip(self) -> None:
        self._native.skip()

    def do_enter_worker(self) -> None:
        _core.enter_worker()

    def dead_ranks(self) -> Sequence[int]:
        return self._native.dead_ranks()

    def can_move(self, dtype: torch.dtype) -> bool:
        return _core.carries(dtype)

    def can_reduce(self, dtype: torch.dtype, op: ReduceOp) -> bool:
        return _core.carries(dtype)

    def shortcuts(self) -> Shortcuts:
        native = self._native
        return Shortcuts(
            all_reduce=native.all_reduce,
            all_reduce_coalesced=native.all_reduce_coalesced,
            broadcast=native.broadcast,
            all_gather_single=native.all_gather_single,
            reduce_scatter_single=native.reduce_scatter_single,
            all_to_all_single=native.all_to_all_single,
        )

    def _commbackend_native_path(self) -> "_core.NativePath":
        return _core.NativePath(self._native)

    def do_all_reduce(self, tensor: Tensor, op: ReduceOp) -> None:
        self._native.run("all_reduce", tensor, op)

    def do_all_reduce_coalesced(self, tensors: Sequence[Tensor], op: ReduceOp) -> None:
        self._native.run("all_reduce_coalesced", tensors, op)

    def do_reduce(self, tensor: Tensor, op: ReduceOp, root: int) -> None:
        self._native.run("reduce", tensor, op, None, root)

    def do_broadcast(self, tensor: Tensor, root: int) -> None:
        self._native.run("broadcast", tensor, None, root)

    def do_broadcast_coalesced(self, tensors: Sequence[Tensor], root: int) -> None:
        self._native.run("broadcast_coalesced", tensors, None, root)

    def do_all_gather(self, output: Tensor, input: Tensor) -> None:
        self._native.run("all_gather_single", output, input)

    def do_all_gather_list(self, outputs: Sequence[Tensor], input: Tensor) -> None:
        self._native.run("all_gather", outputs, input)

    def do_all_gather_coalesced(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        self._native.run("all_gather_coalesced", outputs, inputs)

    def do_reduce_scatter(self, output: Tensor, input: Tensor, op: ReduceOp) -> None:
        self._native.run("reduce_scatter_single", output, input, op)

    def do_reduce_scatter_list(
        self, output: Tensor, inputs: Sequence[Tensor], op: ReduceOp
    ) -> None:
        self._native.run("reduce_scatter", output, inputs, op)

    def do_reduce_scatter_coalesced(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], op: ReduceOp
    ) -> None:
        self._native.run("reduce_scatter_coalesced", outputs, inputs, op)

    def do_gather(self, outputs: Sequence[Tensor], input: Tensor, root: int) -> None:
        self._native.run("gather", input, outputs, None, root)

    def do_scatter(self, output: Tensor, inputs: Sequence[Tensor], root: int) -> None:
        self._native.run("scatter", output, inputs, None, root)

    def do_all_to_all(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        self._native.run("all_to_all", outputs, inputs)

    def do_all_to_all_single(self, output: Tensor, input: Tensor) -> None:
        self._native.run("all_to_all_single", output, input, None, None)

    def do_barrier(self) -> None:
        self._native.run("barrier")

    def do_isend(self, tensor: Tensor, dst: int, tag: int) -> Transfer:
        return _ShmTransfer(self._native.start(True, tensor, dst, tag, False))

    def do_irecv(self, tensor: Tensor, src: int | None, tag: int) -> Transfer:
        return self._receive(tensor, src, tag, at_most=False)

    def do_batch(self, messages: Sequence[Message]) -> list[Transfer]:
        return [
            self._receive(message.tensor, message.peer, message.tag, at_most=True)
            if getattr(message, "at_most", False) and not message.is_send
            else super(ShmBackend, self).do_batch([message])[0]
            for message in messages
        ]

    def _receive(self, tensor: Tensor, src: int | None, tag: int, at_most: bool) -> Transfer:
        source = _core.ANY_SOURCE if src is None else src
        return _ShmTransfer(self._native.start(False, tensor, source, tag, at_most))

    def allocate(self, count: int, dtype: torch.dtype) -> Tensor:
        """A flat tensor that peers read where it lies, or an ordinary one if the heap cannot serve.

        It needs no peer. Its storage cannot be resized.
        """
        size = count * dtype.itemsize
        block = self._native.allocate(size) if size >= _LEAST_HEAP_BYTES else None
        if block is None:
            return torch.empty(count, dtype=dtype, device="cpu")
        return torch.frombuffer(block, dtype=dtype)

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


class _ShmTransfer(Transfer):
    def __init__(self, pending: "_core.Pending") -> None:
        self._pending = pending

    def wait(self) -> int | None:
        self._pending.wait()
        return self._pending.group_source

    def poll(self) -> bool:
        return self._pending.done()
