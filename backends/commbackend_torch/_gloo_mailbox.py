"""Sends and receives over Gloo. They are matched here, since Gloo compares no sizes or dtypes.

Each peer sends this rank a stream of frames, which one thread reads. A small message is one frame:
its envelope and its data. A large one's frame names a Gloo tag instead, under which its body waits
with the sender until a receive wants it. Bodies are wanted in any order, so each needs a thread to
wait for it; past a few, the sender asks for receipts instead. So the threads grow with the peers,
and not with the transfers.
"""

import enum
import itertools
import struct
import threading
from typing import Any

import torch

from commbackend.plugin import Envelope, Matcher, Message

from ._gloo_links import BODY_TAGS, FRAMES_TAG, GlooTransfer, Links, lost, memory
from ._gloo_threads import WaitQueue


class _Kind(enum.IntEnum):
    DATA = enum.auto()
    OFFER = enum.auto()
    OFFER_FOR_RECEIPT = enum.auto()
    RECEIPT = enum.auto()


_HEADER = struct.Struct("<ii")  # a frame's kind, and the tag of the body that it is about
_DATA_OFFSET = _HEADER.size + Envelope.BYTES
_EAGER_BYTES = 256 << 10
_BODY_THREADS = 2  # for each peer
# With this many of a peer's messages unasked for, its sends wait until this rank needs more.
_BACKLOG = 16


class _Peer:
    def __init__(self, rank: int, links: Links) -> None:
        self.rank = rank
        self.outgoing_frames = WaitQueue(links.waiters)
        self.incoming_bodies = WaitQueue(links.waiters)
        self.body_threads = 0
        #: The sends that wait for a receipt, by the tags of their bodies, with Gloo's works.
        self.unconfirmed: dict[int, tuple[GlooTransfer, Any]] = {}
        self.backlog = 0
        self.has_listener = False


class Mailbox:
    """Any thread may use it."""

    def __init__(self, links: Links, matcher: Matcher[GlooTransfer]) -> None:
        self._links, self._matcher = links, matcher
        self._peers = {rank: _Peer(rank, links) for rank in links.peers}
        self._gone: dict[int, bool] = {}  # whether each died or gave up
        self._bodies = itertools.count()
        self._lock = threading.Lock()

    def send(self, message: Message) -> GlooTransfer:
        assert message.peer is not None
        peer, transfer = self._peers[message.peer], GlooTransfer(self._links, message.peer)
        with self._lock:
            if message.tensor.nbytes > _EAGER_BYTES:
                self._offer(peer, message, transfer)
            else:
                contents = Envelope.pack(message), memory(message.tensor)
                work = self._send_frame(peer, _Kind.DATA, 0, *contents)
                peer.outgoing_frames.add(work, transfer.end_with_work)
        return transfer

    def receive(self, message: Message) -> GlooTransfer:
        transfer = GlooTransfer(self._links, message.peer)
        with self._lock:
            if envelope := self._matcher.post(message, transfer):
                self._peers[envelope.sender].backlog -= 1
                self._deliver(envelope, message, transfer)
            else:
                self._end_if_hopeless(message, transfer)
                for rank in self._peers if message.peer is None else [message.peer]:
                    self._listen_to(self._peers[rank])
        return transfer

    def _offer(self, peer: _Peer, message: Message, transfer: GlooTransfer) -> None:
        tag = BODY_TAGS[next(self._bodies) % len(BODY_TAGS)]
        body = self._links.send(message.tensor, peer.rank, tag)
        kind = _Kind.OFFER if peer.body_threads < _BODY_THREADS else _Kind.OFFER_FOR_RECEIPT
        frame = self._send_frame(peer, kind, tag, Envelope.pack(message))
        peer.outgoing_frames.add(frame, lambda _: None)

        def wait_for_body() -> None:
            completed = self._links.waiters.completes(body)
            with self._lock:
                peer.body_threads -= 1
            transfer.end_with_work(completed)

        if kind is _Kind.OFFER:
            peer.body_threads += 1
            self._links.waiters.run(wait_for_body)
        else:
            peer.unconfirmed[tag] = transfer, body
            self._listen_to(peer)

    def _send_frame(self, peer: _Peer, kind: _Kind, tag: int, *contents: bytes | memoryview) -> Any:
        frame = bytearray().join([_HEADER.pack(kind, tag), *contents])
        return self._links.send(torch.frombuffer(frame, dtype=torch.uint8), peer.rank, FRAMES_TAG)

    def _listen_to(self, peer: _Peer) -> None:
        if not peer.has_listener:
            self._links.waiters.run(lambda: self._listen(peer))
            peer.has_listener = True

    def _listen(self, peer: _Peer) -> None:
        # Only one frame is asked for at a time. Asking can reset the connection of a peer that has
        # exited, which would lose a frame that is still on its way.
        room = torch.empty(_DATA_OFFSET + _EAGER_BYTES, dtype=torch.uint8, device="cpu")
        frame = memory(room)
        try:
            while self._links.waiters.completes(self._links.recv(room, peer.rank, FRAMES_TAG)):
                with self._lock:
                    self._read(peer, frame)
                    if peer.backlog >= _BACKLOG and not self._is_awaited(peer):
                        peer.has_listener = False
                        return
        except ConnectionError:
            pass
        self._lose(peer)

    def _is_awaited(self, peer: _Peer) -> bool:
        sources = (receive.peer for receive, _ in self._matcher.receives())
        return bool(peer.unconfirmed) or any(source in (None, peer.rank) for source in sources)

    def _read(self, peer: _Peer, frame: memoryview) -> None:
        kind, tag = _HEADER.unpack_from(frame)
        if kind == _Kind.RECEIPT:
            peer.unconfirmed.pop(tag)[0].end()
            return
        envelope = Envelope.unpack(peer.rank, frame[_HEADER.size :])
        data = frame[_DATA_OFFSET:][: envelope.nbytes if kind == _Kind.DATA else 0]
        envelope.body = kind, tag, data
        if posted := self._matcher.arrive(envelope):
            self._deliver(envelope, *posted)
        else:
            envelope.body = kind, tag, bytes(data)  # the next frame takes the same room
            peer.backlog += 1

    def _deliver(self, envelope: Envelope, receive: Message, transfer: GlooTransfer) -> None:
        peer, (kind, tag, data) = self._peers[envelope.sender], envelope.body
        transfer.peer, tensor = peer.rank, receive.tensor
        if self._links.broken:  # the caller has been told, and may have reused the memory
            return
        if error := self._matcher.mismatch(envelope, receive):
            transfer.end(error)
            # The message is taken all the same, or its sender would hang until somebody waits here.
            tensor = torch.empty(envelope.nbytes, dtype=torch.uint8, device="cpu")
        if kind == _Kind.DATA:
            memory(tensor)[: len(data)] = data
            transfer.end()
            return

        def confirm(completed: bool) -> None:
            if not completed or kind == _Kind.OFFER:
                transfer.end_with_work(completed)
                return
            try:  # the receive ends once the receipt is out, since this rank may then exit
                with self._lock:
                    receipt = self._send_frame(peer, _Kind.RECEIPT, tag)
                    peer.outgoing_frames.add(receipt, lambda _: transfer.end())
            except ConnectionError:
                transfer.end()

        try:
            peer.incoming_bodies.add(self._links.recv(tensor, peer.rank, tag), confirm)
        except ConnectionError as closed:
            transfer.end(closed)

    def _lose(self, peer: _Peer) -> None:
        """Ends the transfers that needed more of a peer whose last frame has been read."""
        died = not self._links.has_left(peer.rank)
        with self._lock:
            self._gone[peer.rank] = died
            for send, _ in peer.unconfirmed.values():
                send.end(lost([peer.rank]))
            for posted in self._matcher.receives():
                self._end_if_hopeless(*posted)

    def _end_if_hopeless(self, receive: Message, transfer: GlooTransfer) -> None:
        if receive.peer in self._gone:
            transfer.end(lost([receive.peer]))
        elif receive.peer is None and self._gone:
            # A rank that died could have been the sender. One that left had finished sending.
            dead = [rank for rank, died in self._gone.items() if died]
            if dead or len(self._gone) == len(self._peers):
                transfer.end(lost(dead or list(self._gone)))
