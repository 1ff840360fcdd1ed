"""Collectives on picklable objects. They unpickle what the peers send, and are never off."""

import ctypes
import pickle
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ._calls import AllGatherList, AllGatherSingle, AllToAllList, Broadcast, Call
from ._checks import Checks
from ._errors import PeerError, mismatch
from ._group import Group

T = TypeVar("T")

# Each call opens with one frame from every rank, so that all of them learn of a failure or a
# difference, and so that a small object needs no second exchange.
_FRAME_BYTES = 512
_HEADER = struct.Struct("<24s?iqq")  # op, failed, root, list length, payload length
_INLINE_BYTES = _FRAME_BYTES - _HEADER.size


class _Frame(NamedTuple):
    call: str
    failed: bool
    length: int
    inline: bytes


class ObjectCollectives(Group):
    def broadcast_object_list(
        self,
        object_list: list[Any],
        src: int | None = None,
        device: torch.device | None = None,
        group_src: int | None = None,
    ) -> None:
        """Replaces the entries of `object_list` with the source's. `device` is not needed."""
        exchange = Exchange(self, "broadcast_object_list")
        root = exchange.checks.peer("src", src, group_src, default=0)
        count = len(exchange.checks.sequence(object_list, "object_list"))
        exchange.open(lambda: _dumps(object_list) if self.rank == root else b"", root, count)
        payload = exchange.broadcast(root)
        if self.rank != root:
            object_list[:] = pickle.loads(payload)

    def all_gather_object(self, object_list: list[Any], obj: Any) -> None:
        """Fills `object_list` with every rank's `obj`."""
        exchange = Exchange(self, "all_gather_object")
        exchange.checks.per_rank(object_list, "object_list")
        exchange.open(lambda: _dumps(obj))
        object_list[:] = map(pickle.loads, exchange.all_gather())

    def gather_object(
        self,
        obj: Any,
        object_gather_list: list[Any] | None = None,
        dst: int | None = None,
        group_dst: int | None = None,
    ) -> None:
        """Fills the destination's `object_gather_list` with every rank's `obj`."""
        exchange = Exchange(self, "gather_object")
        root = exchange.checks.peer("dst", dst, group_dst, default=0)
        exchange.checks.root_list(object_gather_list, "object_gather_list", root)
        exchange.open(lambda: _dumps(obj), root)
        payloads = exchange.gather(root)
        if object_gather_list:
            object_gather_list[:] = map(pickle.loads, payloads)

    def scatter_object_list(
        self,
        scatter_object_output_list: list[Any],
        scatter_object_input_list: Sequence[Any] | None = None,
        src: int | None = None,
        group_src: int | None = None,
    ) -> None:
        """Puts this rank's entry of the source's input list first in the output list."""
        exchange = Exchange(self, "scatter_object_list")
        checks = exchange.checks
        root = checks.peer("src", src, group_src, default=0)
        if not checks.sequence(scatter_object_output_list, "scatter_object_output_list"):
            raise ValueError(checks.problem("scatter_object_output_list needs room for one object"))
        objects = scatter_object_input_list if self.rank == root else None
        objects = checks.root_list(objects, "scatter_object_input_list", root)
        payloads: list[bytes] = []

        def lengths() -> bytes:
            payloads.extend(map(_dumps, objects))
            return _dumps([len(payload) for payload in payloads])

        exchange.open(lengths, root)
        length = pickle.loads(exchange.broadcast(root))[self.rank]
        scatter_object_output_list[0] = pickle.loads(exchange.scatter(payloads, length, root))


def from_each_rank(group: ObjectCollectives, value: T) -> list[T]:
    values = [value] * group.size
    group.all_gather_object(values, value)
    return values


def require_same_call(group: Group, calls: Sequence[str]) -> None:
    """`calls` describes each member's."""
    if len(set(calls)) > 1:
        heading = f"a call on group {group.group_name!r} differs between ranks"
        raise mismatch(heading, group.ranks, calls)


class Exchange:
    """The traffic of one object collective: `open`, then the payloads that did not fit a frame."""

    def __init__(self, group: Group, name: str) -> None:
        self.checks, self._group = Checks(group, name), group
        self._payload = b""
        self._frames: list[_Frame] = []

    def open(self, serialize: Callable[[], bytes], root: int = -1, count: int = -1) -> None:
        group, name = self._group, self.checks.name
        failure = None
        try:
            self._payload = serialize()
        except Exception as error:
            failure, self._payload = error, repr(error).encode(errors="replace")[:_INLINE_BYTES]
        header = _HEADER.pack(name.encode(), bool(failure), root, count, len(self._payload))
        frame = (header + self._payload[:_INLINE_BYTES]).ljust(_FRAME_BYTES, b"\0")
        frames = self._empty(_FRAME_BYTES * group.size)
        self._run(AllGatherSingle(self.checks, [frames], [self._tensor(frame)]))
        data = bytes(_memory(frames))
        self._frames = [self._parse(data, rank * _FRAME_BYTES) for rank in range(group.size)]
        members = dict(zip(group.ranks, self._frames, strict=True))
        require_same_call(group, [frame.call for frame in self._frames])
        if failed := [rank for rank, frame in members.items() if frame.failed]:
            causes = (f"rank {r}: {members[r].inline.decode(errors='replace')}" for r in failed)
            text = f"{name} could not pickle the object of {'; '.join(causes)}"
            raise PeerError(text, failed) from failure

    def broadcast(self, root: int) -> bytes | memoryview:
        frame = self._frames[root]
        if frame.length <= _INLINE_BYTES:
            return frame.inline
        is_root = self._group.rank == root
        tensor = self._tensor(self._payload) if is_root else self._empty(frame.length)
        self._run(Broadcast(self.checks, tensor, root))
        return self._payload if is_root else _memory(tensor)

    def all_gather(self) -> Sequence[bytes | memoryview]:
        if self._all_inline():
            return [frame.inline for frame in self._frames]
        outputs = [self._empty(frame.length) for frame in self._frames]
        self._run(AllGatherList(self.checks, outputs, [self._tensor(self._payload)]))
        return [_memory(output) for output in outputs]

    def gather(self, root: int) -> Sequence[bytes | memoryview]:
        if self._all_inline():
            return [frame.inline for frame in self._frames]
        rank, size = self._group.rank, self._group.size
        outputs = [self._empty(frame.length * (rank == root)) for frame in self._frames]
        inputs = [self._tensor(self._payload if peer == root else b"") for peer in range(size)]
        self._run(AllToAllList(self.checks, outputs, inputs))
        return [_memory(output) for output in outputs]

    def scatter(self, payloads: Sequence[bytes], length: int, root: int) -> memoryview:
        size = self._group.size
        outputs = [self._empty(length * (peer == root)) for peer in range(size)]
        inputs = [self._tensor(payload) for payload in payloads or [b""] * size]
        self._run(AllToAllList(self.checks, outputs, inputs))
        return _memory(outputs[root])

    def _parse(self, data: bytes, offset: int) -> _Frame:
        name, failed, root, count, length = _HEADER.unpack_from(data, offset)
        facts = [f"root {self._group.ranks[root]}"] if 0 <= root < self._group.size else []
        facts += [f"{count} objects"] if count >= 0 else []
        call = f"{name.rstrip(bytes(1)).decode(errors='replace')}({', '.join(facts)})"
        start = offset + _HEADER.size
        return _Frame(call, failed, length, data[start : start + min(length, _INLINE_BYTES)])

    def _all_inline(self) -> bool:
        return all(frame.length <= _INLINE_BYTES for frame in self._frames)

    def _run(self, call: Call) -> None:
        with call.engine.eager():
            self._group._dispatcher.submit_internal(call)

    def _empty(self, length: int) -> Tensor:
        return torch.empty(length, dtype=torch.uint8, device=self._group.device)

    def _tensor(self, data: bytes) -> Tensor:
        tensor = torch.empty(len(data), dtype=torch.uint8, device="cpu")
        ctypes.memmove(tensor.data_ptr(), data, len(data))
        return tensor.to(self._group.device)


def _dumps(value: Any) -> bytes:
    return pickle.dumps(value, protocol=5)


def _memory(tensor: Tensor) -> memoryview:
    """A byte tensor's contents without a copy, and without NumPy, which torch does not require."""
    tensor = tensor.cpu()
    array = (ctypes.c_char * tensor.numel()).from_address(tensor.data_ptr())
    array.owner = tensor  # type: ignore[attr-defined]
    return memoryview(array)
