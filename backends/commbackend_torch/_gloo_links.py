"""A Gloo group's connections: waiting on them, noticing that a peer has died, and cutting them.

Gloo has no abort. A wait for a transfer that times out closes every connection, and serves as one.
"""

import contextlib
import ctypes
import queue
import sys
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from commbackend.plugin import Transfer

from ._adapter import translate
from ._gloo_threads import Waiters

# Gloo's own tags. Those of users travel in envelopes.
COLLECTIVES_TAG, FRAMES_TAG, _GOODBYE_TAG, _FIRST_UNANSWERED_TAG = range(4)
BODY_TAGS = range(1024, 2**31)

_SLICE_SECONDS = 0.1
_SLICE = timedelta(seconds=_SLICE_SECONDS)
# A wait this long is worth a thread that looks out for a death.
_WATCH_SECONDS = 1.0
# A peer that has died may have sent all that the call needs, which is then still being copied.
_GRACE_SECONDS = 3.0

# Each costs a thread. Whoever sees a death tells the rest.
_WATCHED_PEERS = 16
# What a rank says last. One that dies says nothing.
_DIED, _LEFT, _GAVE_UP = range(3)

_ALL_MEMORY = ctypes.c_char * sys.maxsize  # ctypes would make a type for every length


class Links:
    def __init__(self, group: Any, rank: int, size: int, timeout: float) -> None:
        self._group, self.timeout = group, timeout
        self.peers = [peer for peer in range(size) if peer != rank]
        self._nearest = sorted(
            self.peers, key=lambda peer: min((peer - rank) % size, (rank - peer) % size)
        )
        self.waiters = Waiters()
        self._is_cut = False
        #: A collective that was given up. Gloo's destructor would wait for it.
        self.abandoned: Any = None
        # Posted later, a receive could reset the connection of a peer that has just exited, and
        # lose its last bytes.
        self._lifelines = {peer: _Lifeline(self, peer) for peer in self.peers}

    @property
    def broken(self) -> str | None:
        """Why no call can end well any more."""
        return "this rank has closed its connections" if self._is_cut else self.waiters.failure

    def send(self, tensor: Tensor, peer: int, tag: int) -> Any:
        return self._post(self._group.send, tensor, peer, tag)

    def recv(self, tensor: Tensor, peer: int, tag: int) -> Any:
        """Gloo lets the message be shorter than the tensor, and aborts the process on a longer."""
        return self._post(self._group.recv, tensor, peer, tag)

    def wait_for_collective(self, work: Any) -> None:
        started = time.monotonic()
        try:
            while not _ends_within_slice(work):
                # Gloo applies the timeout itself, to each step: a long transfer is not late.
                # Two neighbours are enough to watch: each that gives up is lost to its own.
                self.raise_if_hopeless(self._nearest[:2], started)
        except BaseException:
            self.abandoned = work
            raise

    def raise_if_hopeless(self, peers: Sequence[int], started: float) -> None:
        """For a caller that waits: a closed connection wakes no transfer that is half done."""
        if self.broken:
            raise ConnectionError(self.broken)
        now = time.monotonic()
        if now - started < _WATCH_SECONDS:
            return
        for lifeline in map(self._watch, peers):
            if lifeline.broke_at and now - max(lifeline.broke_at, started) > _GRACE_SECONDS:
                raise lost(self._closed_peers())

    def has_left(self, peer: int) -> bool:
        """Of a peer whose connection has closed: whether it had finished."""
        return self._lifelines[peer].await_end() == _LEFT

    def dead_peers(self) -> list[int]:
        """Some of them. Gloo's own timeout closes without a word, hence the grace."""
        if self.broken:
            return []
        settled = time.monotonic() - _GRACE_SECONDS
        lifelines = {peer: self._watch(peer) for peer in self._nearest[:_WATCHED_PEERS]}
        return [
            peer
            for peer, lifeline in lifelines.items()
            if lifeline.broke_at and lifeline.broke_at < settled and lifeline.await_end() == _DIED
        ]

    def explain(self, error: RuntimeError) -> Exception:
        explained = translate(error)
        if isinstance(explained, ConnectionError):
            return lost(self._closed_peers(), str(explained))
        return explained

    def cut(self) -> None:
        """Closes every connection, which fails the calls on both of its ends."""
        if not self._is_cut:
            self._is_cut = True
            self._say_goodbye(_GAVE_UP, timedelta(milliseconds=1))
        if self.peers:
            # There is a context for each network interface, and the tag picks one.
            for context in range(len(self._group.options._devices)):
                tag = _FIRST_UNANSWERED_TAG + context
                with contextlib.suppress(RuntimeError):
                    self._group.recv_anysource([_byte()], tag).wait(timedelta(milliseconds=1))

    def close(self) -> None:
        if not self.broken:
            self._is_cut = True
            self._say_goodbye(_LEFT, _SLICE)
        self.cut()
        self.waiters.close()

    def _say_goodbye(self, word: int, patience: timedelta) -> None:
        works = []
        for peer in self.peers:
            with contextlib.suppress(RuntimeError):
                works.append(self._group.send([_byte(word)], peer, _GOODBYE_TAG))
        for work in works:
            with contextlib.suppress(RuntimeError):
                work.wait(patience)

    def _watch(self, peer: int) -> "_Lifeline":
        lifeline = self._lifelines[peer]
        if not lifeline.watched:
            with contextlib.suppress(RuntimeError):  # without a thread, the timeout must do
                self.waiters.run(lifeline.await_end)
                lifeline.watched = True
        return lifeline

    def _post(self, post: Callable[..., Any], tensor: Tensor, peer: int, tag: int) -> Any:
        try:
            return post([tensor], peer, tag)
        except RuntimeError as error:
            raise lost([peer], str(translate(error))) from error

    def _closed_peers(self) -> list[int]:
        closed = []
        for peer in self.peers:
            try:
                self._group.recv([_byte()], peer, _FIRST_UNANSWERED_TAG)
            except RuntimeError:
                closed.append(peer)
        # One that gave up has only passed on a failure.
        return [peer for peer in closed if self._lifelines[peer].word != _GAVE_UP] or closed


class GlooTransfer(Transfer):
    """Ended by a thread that waits inside Gloo. Its first outcome counts."""

    def __init__(self, links: Links, peer: int | None) -> None:
        self.peer = peer
        self._links, self._timeout = links, links.timeout
        self._outcomes: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()
        self._ended = False

    def end(self, error: Exception | None = None) -> None:
        self._outcomes.put(error)
        self._ended = True

    def end_with_work(self, completed: bool) -> None:
        self.end(None if completed else lost(self._peers))

    def poll(self) -> bool:
        return self._ended or self._links.broken is not None

    def wait(self) -> int | None:
        started = time.monotonic()
        while True:
            with contextlib.suppress(queue.Empty):
                if error := self._outcomes.get(timeout=_SLICE_SECONDS):
                    raise error
                return self.peer
            self._links.raise_if_hopeless(self._peers, started)
            if time.monotonic() - started > self._timeout:
                raise TimeoutError(f"no answer within {self._timeout:g} s")

    @property
    def _peers(self) -> list[int]:
        return self._links.peers if self.peer is None else [self.peer]


class _Lifeline:
    """A receive for a peer's last word, which fails if the peer dies."""

    def __init__(self, links: Links, peer: int) -> None:
        self._word, self._lock = _byte(_DIED), threading.Lock()
        self._work = links.recv(self._word, peer, _GOODBYE_TAG)
        self._waiters, self.watched = links.waiters, False
        #: When it was seen that the peer had died or given up.
        self.broke_at: float | None = None

    @property
    def word(self) -> int:
        """_DIED until the peer has said anything."""
        return memory(self._word)[0]

    def await_end(self) -> int:
        """Blocks until the peer is gone, and returns its word."""
        with self._lock:
            if self._work is not None:
                self._waiters.completes(self._work)
                self._work = None
                self.broke_at = None if self.word == _LEFT else time.monotonic()
        return self.word


def lost(peers: Sequence[int], text: str = "the connection has closed") -> ConnectionError:
    error = ConnectionError(text)
    error.suspects = peers  # type: ignore[attr-defined]
    return error


def memory(tensor: Tensor) -> memoryview:
    """The tensor's bytes, which copy faster than through torch. It does not keep them alive."""
    return memoryview(_ALL_MEMORY.from_address(tensor.data_ptr())).cast("B")[: tensor.nbytes]


def _byte(value: int = 0) -> Tensor:
    return torch.full((1,), value, dtype=torch.uint8, device="cpu")


def _ends_within_slice(work: Any) -> bool:
    try:
        work.wait(_SLICE)
    except RuntimeError:
        if not work.is_completed():
            return False
        work.wait()  # its own error, or none if it ended just now
    return True
