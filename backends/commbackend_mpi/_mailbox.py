"""Sends and receives. They are matched here, since MPI's tags can have as few as 15 bits.

A send is an envelope, then its data in one or more MPI messages, all with one MPI tag and so in
order. The receiver claims the data with a matched probe, which leaves it with the sender until a
receive wants it. A thread polls while transfers are open: MPI moves nothing alone.
"""

import threading
import time
from typing import Any

import torch

from commbackend.plugin import Envelope, Matcher, Message, Transfer

from ._library import MESSAGE_BYTES, load, messages
from ._link import Link, keep_forever, pause

_POLL_SECONDS = 0.0002


class _Transfer(Transfer):
    def __init__(self, mailbox: "Mailbox", message: Message) -> None:
        self._mailbox, self._timeout = mailbox, mailbox.link.timeout
        self.tensor, self.peer = message.tensor, message.peer
        self.requests: list[Any] = []
        self.error: Exception | None = None
        self.done = False

    def wait(self) -> int | None:
        self._mailbox.link.wait_until(self._has_ended, self._timeout)
        if self.error:
            raise self.error
        return self.peer

    def poll(self) -> bool:
        return self._has_ended() or self._mailbox.link.is_broken()

    def _has_ended(self) -> bool:
        if not self.done:
            self._mailbox.advance()
        return self.done


class Mailbox:
    """Any thread may use it."""

    def __init__(self, link: Link, matcher: Matcher[_Transfer]) -> None:
        self.link, self._matcher = link, matcher
        self._arriving: dict[int, Envelope] = {}  # by sender, until every piece is claimed
        self._in_flight: list[_Transfer] = []
        self._has_work = threading.Event()
        self._poller: threading.Thread | None = None

    def send(self, message: Message) -> Transfer:
        transfer, link = _Transfer(self, message), self.link
        with link.lock:
            self._wake_poller()
            transfer.requests = [
                link.comm.Isend([piece, load().BYTE], message.peer, link.transfer_tag)
                for piece in (Envelope.pack(message), *messages(message.tensor))
            ]
            self._in_flight.append(transfer)
        return transfer

    def receive(self, message: Message) -> Transfer:
        transfer = _Transfer(self, message)
        with self.link.lock:
            self._wake_poller()
            if envelope := self._matcher.post(message, transfer):
                self._accept(envelope, message, transfer)
        return transfer

    def advance(self) -> None:
        mpi, link = load(), self.link
        with link.lock:
            if link.broken:
                return
            status = mpi.Status()
            try:
                while message := link.comm.Improbe(mpi.ANY_SOURCE, link.transfer_tag, status):
                    self._take(message, status.source)
                for transfer in self._in_flight:
                    transfer.done = mpi.Request.Testall(transfer.requests)
            except mpi.Exception as error:
                link.raise_alarm()
                link.broken = f"MPI failed: {error}"
            self._in_flight = [transfer for transfer in self._in_flight if not transfer.done]

    def close(self) -> None:
        """Also closes the link."""
        with self.link.lock:
            idle = not (self._in_flight or self._arriving or any(self._matcher.envelopes()))
            if not idle:
                keep_forever(self)
            self.link.close(idle)
        self._has_work.set()
        if self._poller:
            self._poller.join()

    def _wake_poller(self) -> None:
        if self.link.broken:
            raise ConnectionError(self.link.broken)
        self._has_work.set()
        if self._poller is None:
            self._poller = threading.Thread(target=self._poll, name="commbackend-mpi", daemon=True)
            self._poller.start()

    def _poll(self) -> None:
        while not self.link.broken:
            self._has_work.wait()
            self._has_work.clear()
            started = time.monotonic()
            time.sleep(_POLL_SECONDS)  # a caller that waits at once polls faster without us
            self.advance()
            while self._has_transfers() and not self.link.broken:
                time.sleep(_POLL_SECONDS)
                pause(time.monotonic() - started)
                self.advance()

    def _has_transfers(self) -> bool:
        with self.link.lock:
            return bool(self._in_flight) or any(self._matcher.receives())

    def _take(self, piece: Any, sender: int) -> None:
        if envelope := self._arriving.pop(sender, None):
            envelope.body.append(piece)
        else:
            packed = bytearray(Envelope.BYTES)
            piece.Recv([packed, load().BYTE])
            envelope = Envelope.unpack(sender, packed)
            envelope.body = []
        if len(envelope.body) * MESSAGE_BYTES < envelope.nbytes:
            self._arriving[sender] = envelope
        elif posted := self._matcher.arrive(envelope):
            self._accept(envelope, *posted)

    def _accept(self, envelope: Envelope, receive: Message, transfer: _Transfer) -> None:
        transfer.peer, transfer.error = envelope.sender, self._matcher.mismatch(envelope, receive)
        if transfer.error:  # the sender must not hang if nobody waits for the receive
            transfer.tensor = torch.empty(envelope.nbytes, dtype=torch.uint8, device="cpu")
        transfer.requests = [
            piece.Irecv([room, load().BYTE])
            for piece, room in zip(envelope.body, messages(transfer.tensor), strict=False)
        ]
        self._in_flight.append(transfer)
