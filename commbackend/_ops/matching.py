"""Pairs messages with receives, for a transport whose own matching would not notice a mismatch."""

import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from .._base.arithmetic import dtype_name
from .._base.errors import MismatchError
from .primitives import Primitives
from .transport import Message

T = TypeVar("T")

_WIRE = struct.Struct("<qqq24s")


@dataclass(eq=False, slots=True)
class Envelope:
    """A message's header, which travels ahead of its data."""

    sender: int
    tag: int
    nbytes: int
    count: int
    dtype: str
    #: The transport's own handle on the data.
    body: Any = None

    BYTES = _WIRE.size

    @staticmethod
    def pack(send: Message) -> bytes:
        tensor = send.tensor
        return _WIRE.pack(
            send.tag, tensor.nbytes, tensor.numel(), dtype_name(tensor.dtype).encode()
        )

    @classmethod
    def unpack(cls, sender: int, packed: bytearray | memoryview) -> "Envelope":
        tag, nbytes, count, dtype = _WIRE.unpack_from(packed)
        return cls(sender, tag, nbytes, count, dtype.rstrip(b"\0").decode())


class Matcher(Generic[T]):
    """The receives that have no message yet, and the messages that have no receive.

    Each is matched with the oldest that suits it. `T` is the transport's own handle on a receive.
    The transport does the locking.
    """

    def __init__(self, group: Primitives) -> None:
        self._ranks, self._rank, self._name = group.ranks, group.rank, group.group_name
        self._posted: dict[int, list[tuple[Message, T]]] = {}  # both by tag
        self._unexpected: dict[int, list[Envelope]] = {}

    def post(self, receive: Message, handle: T) -> Envelope | None:
        """The message for this receive, or None if the receive has been queued."""
        envelope = _pop_first(
            self._unexpected, receive.tag, lambda each: receive.peer in (None, each.sender)
        )
        if envelope is None:
            self._posted.setdefault(receive.tag, []).append((receive, handle))
        return envelope

    def arrive(self, envelope: Envelope) -> tuple[Message, T] | None:
        """The receive for this message, or None if the message has been queued."""
        posted = _pop_first(
            self._posted, envelope.tag, lambda each: each[0].peer in (None, envelope.sender)
        )
        if posted is None:
            self._unexpected.setdefault(envelope.tag, []).append(envelope)
        return posted

    def receives(self) -> Iterator[tuple[Message, T]]:
        return (posted for queue in self._posted.values() for posted in queue)

    def envelopes(self) -> Iterator[Envelope]:
        return (envelope for queue in self._unexpected.values() for envelope in queue)

    def mismatch(self, envelope: Envelope, receive: Message) -> MismatchError | None:
        """The error of a receive that must not take the message that it was matched with."""
        tensor, dtype = receive.tensor, dtype_name(receive.tensor.dtype)
        if receive.at_most:
            fits = envelope.nbytes <= tensor.nbytes
        else:
            fits = envelope.nbytes == tensor.nbytes and envelope.dtype == dtype
        if fits:
            return None
        sender, me = self._ranks[envelope.sender], self._ranks[self._rank]
        return MismatchError(
            f"a message on group {self._name!r} differs between ranks\n"
            f"  rank {sender}: send({envelope.dtype}, {envelope.count} elements, "
            f"tag {envelope.tag})\n"
            f"  rank {me}: recv({dtype}, {tensor.numel()} elements, tag {receive.tag})",
            [sender, me],
        )


def _pop_first(queues: dict[int, list[T]], tag: int, suits: Callable[[T], bool]) -> T | None:
    for index, entry in enumerate(queue := queues.get(tag, [])):
        if suits(entry):
            del queue[index]
            if not queue:
                del queues[tag]
            return entry
    return None
