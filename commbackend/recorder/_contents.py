"""The digests of a call's tensors, and the bytes of its outputs.

An accelerator's tensors are read without making the host wait. They are copied to the host on the
call's own stream, and their fields in the log are filled in by a later call, once the copy is done.
"""

import collections
import ctypes
import math
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.dense import ABOVE_OFFSETS, Staging, is_dense, is_freed, is_lazy, view_as
from ._folder import RankWriter

#: An accelerator's tensor of more bytes than this is folded before it is copied to the host.
_WHOLE_BYTES = 64 << 10
_view_memory = ctypes.pythonapi["PyMemoryView_FromMemory"]
_view_memory.restype = ctypes.py_object
_view_memory.argtypes = [ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int]
_READ_ONLY = 0x100


is_on_host: Callable[[Tensor], bool] = operator.attrgetter("is_cpu")


def _memory_of(dense: Tensor) -> memoryview:
    """It does not keep the tensor alive. `bytes_of` does, but makes a class for each size."""
    address = dense.data_ptr()
    if address < ABOVE_OFFSETS and (not address or is_freed(dense)):
        return memoryview(b"")
    return _view_memory(address, dense.nbytes, _READ_ONLY)  # type: ignore[no-any-return]


def _dense(tensor: Tensor) -> Tensor:
    return tensor if is_dense(tensor) else Staging().input(tensor)


def _flat_bytes(tensor: Tensor) -> Tensor:
    return view_as(Staging().input(tensor), torch.uint8)


def fold(tensor: Tensor) -> Tensor:
    """The bytes that stand for an accelerator's tensor in its digest, made on its device.

    Its 32-bit words are laid out as a square, and each row and each column is summed. A change to
    up to three words changes some sum. The side is odd, so that negating every float does too.
    """
    flat = _flat_bytes(tensor)
    if flat.numel() <= _WHOLE_BYTES:
        return flat
    if flat.storage_offset() % 4:
        flat = flat.clone()
    width = math.isqrt(flat.numel() // 4) | 1
    end = flat.numel() // (4 * width) * (4 * width)
    square = flat[:end].view(torch.int32).view(-1, width)
    sums = [square.sum(side, dtype=torch.int32).view(torch.uint8) for side in (0, 1)]
    return torch.cat([*sums, flat[end:]])


class Digests:
    def __init__(self) -> None:
        import xxhash  # only a recording needs it

        self._of_one, self._hasher = xxhash.xxh3_64_intdigest, xxhash.xxh3_64

    def on_host(self, tensors: Sequence[Tensor]) -> int:
        """It is never 0, which stands for no digest."""
        if len(tensors) == 1:
            dense = _dense(tensors[0])
            return self._of_one(_memory_of(dense)) or 1
        hasher = self._hasher()
        for dense in map(_dense, tensors):
            hasher.update(_memory_of(dense))
        return hasher.intdigest() or 1

    def now(self, tensors: Sequence[Tensor]) -> int:
        """The digest that a recording would hold. It waits for an accelerator."""
        if not tensors or is_lazy(tensors[0]):
            return 0
        return self.on_host([each if is_on_host(each) else fold(each).cpu() for each in tensors])


class _Copy(NamedTuple):
    """Tensors on their way to the host, and the field of the log that waits for them."""

    serial: int
    field: str
    tensors: list[Tensor]
    arrived: Any


class Contents:
    """Gives the fields of the log that come from tensors."""

    def __init__(self, writer: RankWriter) -> None:
        self._writer, self.digests, self.keeps_data = writer, Digests(), writer.header.has_data
        self._copies: collections.deque[_Copy] = collections.deque()
        self._lock = threading.Lock()

    def keep(self, tensors: Sequence[Tensor]) -> int:
        """Where the host's tensors end in the data file, or 0 if it keeps none."""
        if not self._writer.keeps_data:
            return 0
        dense = [*map(_dense, tensors)]
        return self._writer.add_data([*map(_memory_of, dense)])

    def read_later(self, serial: int, tensors: Sequence[Tensor], are_outputs: bool) -> None:
        """For an accelerator's tensors. Reading a lazy one would change its graph."""
        if is_lazy(tensors[0]):
            return
        device = tensors[0].device
        runtime = torch.get_device_module(device)
        if getattr(runtime, "is_current_stream_capturing", bool)():
            return
        fields = {"output_digest" if are_outputs else "input_digest": fold}
        if are_outputs and self._writer.keeps_data:
            fields["data"] = _flat_bytes
        for field, prepare in fields.items():
            copies = [prepare(each).to("cpu", non_blocking=True, copy=True) for each in tensors]
            arrived = runtime.Event()
            arrived.record(runtime.current_stream(device))
            self._copies.append(_Copy(serial, field, copies, arrived))
        self.collect(wait=False)

    def collect(self, wait: bool) -> None:
        """Fills in the fields whose tensors have reached the host."""
        with self._lock:
            while self._copies and (wait or self._copies[0].arrived.query()):
                serial, field, tensors, arrived = self._copies.popleft()
                if wait:
                    arrived.synchronize()
                value = self.keep(tensors) if field == "data" else self.digests.on_host(tensors)
                self._writer.log.fill_in(serial, field, value)
