"""Sends and receives. They are matched here, since MPI's tags can have as few as 15 bits.

A send is an envelope with its tag and size, then its data in one or more MPI messages, all with one
MPI tag and so in order. The receiver claims the data with a matched probe, which leaves it with the
sender until a receive wants it. A thread polls while transfers are open: MPI moves nothing alone.
"""

import array
import threading
import time
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from commbackend import MismatchError
from commbackend.plugin import Transfer

from ._library import load, messages
from ._link import Link, keep_forever, pause

_POLL_SECONDS = 0.0002


@dataclass(eq=False)
class _Offer:
    sender: int
    tag: int
    nbytes: int
    pieces: int
    claimed: list[Any] = field(default_factory=list)


class _Transfer(Transfer):
    def __init__(self, mailbox: "Mailbox", tensor: Tensor, peer: int | None, tag: int) -> None:
        self._mailbox, self.tensor, self.peer, self.tag = mailbox, tensor, peer, tag
        self.requests: list[Any] = []
        self.error: Exception | None = None
        self.done = False

    def accepts(self, offer: _Offer) -> bool:
        return self.tag == offer.tag and self.peer in (None, offer.sender)

    def wait(self) -> int | None:
        self._mailbox.link.wait_until(self._has_ended)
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

    def __init__(self, link: Link, global_ranks: tuple[int, ...]) -> None:
        self.link, self._global_ranks = link, global_ranks
        self._arriving: dict[int, _Offer] = {}  # by sender, until every piece is claimed
        self._offers: list[_Offer] = []
        self._receives: list[_Transfer] = []
        self._moving: list[_Transfer] = []
        self._news = threading.Event()
        self._poller: threading.Thread | None = None

    def send(self, tensor: Tensor, dst: int, tag: int) -> Transfer:
        transfer, pieces, link = _Transfer(self, tensor, dst, tag), messages(tensor), self.link
        envelope = array.array("q", [tag, tensor.nbytes, len(pieces)])
        with link.lock:
            self._open()
            transfer.requests = [
                link.comm.Isend([piece, load().BYTE], dst, link.transfer_tag)
                for piece in (envelope, *pieces)
            ]
            self._moving.append(transfer)
        return transfer

    def receive(self, tensor: Tensor, src: int | None, tag: int) -> Transfer:
        transfer = _Transfer(self, tensor, src, tag)
        with self.link.lock:
            self._open()
            if offer := next(filter(transfer.accepts, self._offers), None):
                self._offers.remove(offer)
                self._accept(transfer, offer)
            else:
                self._receives.append(transfer)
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
                for transfer in self._moving:
                    transfer.done = mpi.Request.Testall(transfer.requests)
            except mpi.Exception as error:
                link.raise_alarm()
                link.broken = f"MPI failed: {error}"
            self._moving = [transfer for transfer in self._moving if not transfer.done]

    def close(self) -> None:
        """Also closes the link."""
        with self.link.lock:
            idle = not (self._moving or self._offers or self._arriving)
            if not idle:
                keep_forever(self)
            self.link.close(idle)
        self._news.set()
        if self._poller:
            self._poller.join()

    def _open(self) -> None:
        if self.link.broken:
            raise ConnectionError(self.link.broken)
        self._news.set()
        if self._poller is None:
            self._poller = threading.Thread(target=self._poll, name="commbackend-mpi", daemon=True)
            self._poller.start()

    def _poll(self) -> None:
        while not self.link.broken:
            self._news.wait()
            self._news.clear()
            started = time.monotonic()
            time.sleep(_POLL_SECONDS)  # a caller that waits at once does better alone
            self.advance()
            while (self._moving or self._receives) and not self.link.broken:
                time.sleep(_POLL_SECONDS)
                pause(time.monotonic() - started)
                self.advance()

    def _take(self, message: Any, sender: int) -> None:
        if offer := self._arriving.pop(sender, None):
            offer.claimed.append(message)
        else:
            envelope = array.array("q", [0, 0, 0])
            message.Recv([envelope, load().BYTE])
            offer = _Offer(sender, envelope[0], envelope[1], envelope[2])
        if len(offer.claimed) < offer.pieces:
            self._arriving[sender] = offer
        elif receive := next((each for each in self._receives if each.accepts(offer)), None):
            self._receives.remove(receive)
            self._accept(receive, offer)
        else:
            self._offers.append(offer)

    def _accept(self, receive: _Transfer, offer: _Offer) -> None:
        receive.peer = offer.sender
        if offer.nbytes != receive.tensor.nbytes:
            sender, me = (self._global_ranks[r] for r in (offer.sender, self.link.comm.rank))
            receive.done, receive.error = (
                True,
                MismatchError(
                    f"a message with tag {offer.tag} does not fit its receive\n"
                    f"  rank {sender}: sends {offer.nbytes} bytes\n"
                    f"  rank {me}: receives {receive.tensor.nbytes} bytes",
                    [sender, me],
                ),
            )
            return
        receive.requests = [
            message.Irecv([piece, load().BYTE])
            for message, piece in zip(offer.claimed, messages(receive.tensor), strict=True)
        ]
        self._moving.append(receive)
