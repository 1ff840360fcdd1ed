"""The traffic of the object collectives. It unpickles what the peers send, and is never off."""

import contextlib
import ctypes
import functools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.agreement import require_same_call
from .._base.dense import bytes_of
from .._base.errors import CommError, MismatchError, PeerError
from .._base.pickling import PICKLE, WEIGHTS_ONLY
from .._base.torch_internals import count_dispatch_modes, suspend_dispatch_modes
from .._runtime.dispatcher import Dispatcher

Payload = bytes | memoryview
Serializer = Callable[[Any, int], bytes]
#: A frame, its whole payload, and what kept the value from being serialized.
_Framed = tuple[bytes, bytes, Exception | None]

# Each call opens with one frame from every rank, so that all of them learn of a failure or a
# difference, and so that a small object needs no second exchange.
_FRAME_BYTES = 512
# The header comes last, so that pickle reads a frame as it is. What torch.save writes never fits.
_HEADER = struct.Struct("<q24siq???")
_INLINE_BYTES = _FRAME_BYTES - _HEADER.size
_ENDING_START = _INLINE_BYTES + 8  # what follows the length
_pack = struct.Struct(f"<{_INLINE_BYTES}sq{_FRAME_BYTES - _ENDING_START}s").pack
_PROTOCOL = 5


class _Header(NamedTuple):
    length: int
    op: bytes
    root: int
    objects: int
    weights_only: bool
    failed: bool
    spills: bool


def _header(frame: bytes) -> _Header:
    return _Header._make(_HEADER.unpack_from(frame, _INLINE_BYTES))


@functools.lru_cache(maxsize=256)
def _usual_ending(op: str, root: int, count: int, weights_only: bool) -> bytes:
    """What follows the length in each rank's frame, if all goes well and every payload fits."""
    header = _HEADER.pack(0, op.encode(), root, count, weights_only, False, False)
    return header[_ENDING_START - _INLINE_BYTES :]


def _frame(value: Any, ending: bytes, serialize: Serializer) -> _Framed:
    failure = None
    try:
        payload = serialize(value, _PROTOCOL)
    except Exception as error:
        failure, payload = error, repr(error).encode(errors="replace")[:_INLINE_BYTES]
    length = len(payload)
    if failure is not None or length > _INLINE_BYTES:
        ending = ending[:-2] + bytes([failure is not None, length > _INLINE_BYTES])
    return _pack(payload, length, ending), payload, failure


_ALL_GATHER_ENDING = _usual_ending("all_gather_object", -1, -1, False)


def all_gather_pickles(dispatcher: Dispatcher, value: Any) -> Sequence[Payload]:
    """A small call makes no `Exchange`, which can cost more than its traffic."""
    own = _frame(value, _ALL_GATHER_ENDING, PICKLE.dumps)
    frames: list[bytes] = dispatcher.gate.all_gather_bytes(own[0], "all_gather_object")
    for frame in frames:
        if frame[_ENDING_START:] != _ALL_GATHER_ENDING:
            break
    else:
        return frames
    exchange = Exchange(dispatcher, "all_gather_object")
    return exchange.compare(own, frames, _ALL_GATHER_ENDING) or exchange.all_gather()


class Exchange:
    """One object collective: `open`, and then the payloads that did not fit a frame."""

    _failure: Exception | None = None

    def __init__(self, dispatcher: Dispatcher, name: str, weights_only: bool = False) -> None:
        self._dispatcher, self.checks = dispatcher, dispatcher.checks[name]
        self._weights_only = bool(weights_only)
        self.dumps, self.loads = WEIGHTS_ONLY if weights_only else PICKLE

    def open(
        self, value: Any, root: int = -1, count: int = -1, serialize: Serializer | None = None
    ) -> list[bytes] | None:
        """Returns every rank's payload, if each fits its frame."""
        plain = _usual_ending(self.checks.name, root, count, self._weights_only)
        own = _frame(value, plain, serialize or self.dumps)
        return self.compare(own, self.all_gather_bytes(own[0]), plain)

    def compare(self, own: _Framed, frames: list[bytes], plain: bytes) -> list[bytes] | None:
        """The rest of `open`, given every rank's frame."""
        _, self._payload, self._failure = own
        for frame in frames:
            if not frame.endswith(plain):
                if any(each[_ENDING_START:-1] != plain[:-1] for each in frames):
                    self._raise_for(dict(zip(self.checks.group.ranks, frames, strict=True)))
                self._lengths = [_header(each).length for each in frames]
                return None
        return frames

    def broadcast(self, root: int) -> Payload:
        is_root = self.checks.group.rank == root
        with self._abort_on_error():
            tensor = self._tensor(self._payload) if is_root else self._empty(self._lengths[root])
            self.run("broadcast", tensor, None, root)
            return self._payload if is_root else bytes_of(tensor)

    def all_gather(self) -> Sequence[Payload]:
        with self._abort_on_error():
            outputs = [*map(self._empty, self._lengths)]
            self.run("all_gather", outputs, self._tensor(self._payload))
            return [*map(bytes_of, outputs)]

    def gather(self, root: int) -> Sequence[Payload]:
        rank, size = self.checks.group.rank, self.checks.group.size
        payloads = [self._payload if peer == root else b"" for peer in range(size)]
        return self.all_to_all([length * (rank == root) for length in self._lengths], payloads)

    def all_to_all(self, lengths: Sequence[int], payloads: Sequence[bytes]) -> Sequence[Payload]:
        with self._abort_on_error():
            outputs = [*map(self._empty, lengths)]
            self.run("all_to_all", outputs, [*map(self._tensor, payloads)])
            return [*map(bytes_of, outputs)]

    def send(self, objects: Sequence[Any], peer: int) -> None:
        """The frame, and then what did not fit it."""
        ending = _usual_ending(self.checks.name, -1, len(objects), self._weights_only)
        frame, self._payload, self._failure = _frame(objects, ending, self.dumps)
        with self._abort_on_error():
            for part in filter(None, (frame, self._payload[_INLINE_BYTES:])):
                self.run("send", self._tensor(part), 0, None, peer)
        if self._failure is not None:
            group = self.checks.group
            self._raise_for({group.ranks[group.rank]: frame})

    def receive(self, count: int, peer: int | None) -> tuple[int, Payload]:
        """The sender's global rank, and its list of `count` objects."""
        with self._abort_on_error():
            sender = self.run("recv", first := self._empty(_FRAME_BYTES), 0, None, peer)
            frame, rest = bytes(bytes_of(first)), b""
            header = _header(frame)
            if header.length > _INLINE_BYTES:
                self.run(
                    "recv", more := self._empty(header.length - _INLINE_BYTES), 0, sender, None
                )
                rest = bytes(bytes_of(more))
        if header.failed:
            self._raise_for({sender: frame})
        if header.objects != count:
            text = (
                f"rank {sender} sent {header.objects} objects, but object_list has {count} places"
            )
            raise MismatchError(self.checks.problem(text), [sender])
        if header.weights_only != self._weights_only:
            text = f"rank {sender} passed weights_only={header.weights_only}, unlike this rank"
            raise MismatchError(self.checks.problem(text), [sender])
        return sender, frame[:_INLINE_BYTES] + rest

    def run(self, op: str, *arguments: Any) -> Any:
        call = self._dispatcher.check(op, *arguments, False, name=self.checks.name)
        with call.transport.eager():
            return self._dispatcher.run_internal(call)

    @contextlib.contextmanager
    def _abort_on_error(self) -> Iterator[None]:
        """The peers are waiting, so a local error such as a lack of memory must fail the group."""
        try:
            with _untraced():
                yield
        except (CommError, ValueError, TypeError, TimeoutError, ConnectionError):
            raise
        except BaseException as error:
            self._dispatcher.health.abort_local(f"left {self.checks.name} on {error!r}")
            raise

    def all_gather_bytes(self, frame: bytes) -> list[bytes]:
        """Every rank's frame. They all have one length."""
        return self._dispatcher.gate.all_gather_bytes(frame, self.checks.name)  # type: ignore[no-any-return]

    def gather_frames(self, frame: bytes) -> list[bytes]:
        """The general path of `all_gather_bytes`."""
        with self._abort_on_error():
            frames = self._empty(len(frame) * self.checks.group.size)
            self.run("all_gather_single", frames, self._tensor(frame))
            data = bytes(bytes_of(frames))
        return [data[start : start + len(frame)] for start in range(0, len(data), len(frame))]

    def _raise_for(self, frames: dict[int, bytes]) -> None:
        group = self.checks.group
        headers = {rank: _header(frame) for rank, frame in frames.items()}
        require_same_call(group.group_name, [*frames], [*map(self._describe, headers.values())])
        causes = {
            rank: frames[rank][: header.length].decode(errors="replace")
            for rank, header in headers.items()
            if header.failed
        }
        text = "; ".join(f"rank {rank}: {cause}" for rank, cause in causes.items())
        error = PeerError(f"{self.checks.name} could not pickle the object of {text}", causes)
        raise error from self._failure

    def _describe(self, header: _Header) -> str:
        ranks = self.checks.group.ranks
        facts = [f"root {ranks[header.root]}"] if 0 <= header.root < len(ranks) else []
        facts += [f"{header.objects} objects"] if header.objects >= 0 else []
        facts += ["weights_only"] if header.weights_only else []
        return f"{header.op.rstrip(bytes(1)).decode(errors='replace')}({', '.join(facts)})"

    def _empty(self, length: int) -> Tensor:
        return torch.empty(length, dtype=torch.uint8, device=self.checks.group.device)

    def _tensor(self, data: bytes) -> Tensor:
        tensor = torch.empty(len(data), dtype=torch.uint8, device="cpu")
        ctypes.memmove(tensor.data_ptr(), data, len(data))
        return tensor.to(self.checks.group.device)


def _untraced() -> contextlib.AbstractContextManager[object]:
    """The bytes are needed now, so no tracer may record their tensors, or make them fake."""
    return suspend_dispatch_modes() if count_dispatch_modes() else contextlib.nullcontext()
