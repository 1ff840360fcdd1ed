"""Waiting on Gloo's connections, and cutting them.

Gloo has no abort, and its waits ignore Ctrl-C. A transfer cannot be polled, and a wait for one that
times out closes every connection of its context. So callers never block inside Gloo for long:
helper threads wait for transfers without a timeout, and that closing serves as the abort.
"""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch

from commbackend.plugin import Transfer

from ._adapter import translate

# Gloo's tags are 31 bits. These two lie above the users'.
COLLECTIVES_TAG = 2**31 - 1
_UNANSWERED_TAG = 2**31 - 2

_SLICE = timedelta(seconds=0.1)
_FOREVER = timedelta(days=3650)
# With every peer gone, a collective may still be copying its result.
_COPY_SECONDS = 5.0


class Links:
    """The connections of one Gloo group."""

    def __init__(self, group: Any, peers: Sequence[int], timeout: float) -> None:
        self._group, self._peers, self._timeout = group, peers, timeout
        self._waiters = _Waiters()
        self.is_cut = self._watching = False
        self._alone_since: float | None = None
        #: A collective that was given up. Gloo's destructor would wait for it.
        self.abandoned: Any = None
        # Receives that end only when their connection does. Posted later, one could reset the
        # connection of a peer that has just exited, and lose its last bytes.
        self._lifelines = [group.recv([spare_byte()], peer, _UNANSWERED_TAG) for peer in peers]

    def wait_for_collective(self, work: Any) -> None:
        started = time.monotonic()
        try:
            while not _ends_within_slice(work):
                # Gloo applies the timeout itself, to each step: a long transfer is not late.
                self._raise_if_hopeless(started, _COPY_SECONDS)
        except BaseException:
            self.abandoned = work
            raise

    def wait_for_transfer(self, ended: threading.Lock) -> None:
        started = time.monotonic()
        while not ended.acquire(timeout=_SLICE.total_seconds()):
            self._raise_if_hopeless(started, _SLICE.total_seconds())
            if time.monotonic() - started > self._timeout:
                raise TimeoutError(f"no answer within {self._timeout:g} s")

    def watch(self, work: Any, any_source: bool) -> Transfer:
        transfer = _GlooTransfer(self, work, any_source)
        self._waiters.run(transfer.follow)
        return transfer

    def explain(self, error: RuntimeError) -> Exception:
        explained = translate(error)
        if isinstance(explained, ConnectionError):
            explained.suspects = list(filter(self._is_closed, self._peers))  # type: ignore[attr-defined]
        return explained

    def cut(self) -> None:
        """Closes every connection, which fails the calls on both of its ends."""
        self.is_cut = True
        if self._peers:
            # There is a context for each network interface, and the tag picks one.
            for context in range(len(self._group.options._devices)):
                with contextlib.suppress(RuntimeError):
                    probe = self._group.recv_anysource([spare_byte()], _UNANSWERED_TAG - context)
                    probe.wait(timedelta(milliseconds=1))

    def close(self) -> None:
        if self._waiters.busy or self._watching:
            self.cut()
        self._waiters.close()

    def _is_closed(self, peer: int) -> bool:
        try:
            self._group.recv([spare_byte()], peer, _UNANSWERED_TAG)
        except RuntimeError:
            return True
        return False

    def _raise_if_hopeless(self, started: float, grace: float) -> None:
        if self.is_cut:
            raise ConnectionError("this rank has closed its connections")
        if not self._watching and self._peers:
            self._watching = True
            self._waiters.run(self._outlive_peers)
        alone_since = self._alone_since
        if alone_since and time.monotonic() - max(alone_since, started) > grace:
            raise ConnectionError("every peer has closed its connection")

    def _outlive_peers(self) -> None:
        """A closed connection wakes neither a receive from any source nor one that is half done."""
        for lifeline in self._lifelines:
            with contextlib.suppress(RuntimeError):
                lifeline.wait(_FOREVER)
        self._alone_since = time.monotonic()


def spare_byte() -> torch.Tensor:
    return torch.zeros(1, dtype=torch.uint8, device="cpu")


def _ends_within_slice(work: Any) -> bool:
    try:
        work.wait(_SLICE)
    except RuntimeError:
        if not work.is_completed():
            return False
        work.wait()  # its own error, or none if it ended just now
    return True


class _GlooTransfer(Transfer):
    def __init__(self, links: Links, work: Any, any_source: bool) -> None:
        self._links, self._work, self._any_source = links, work, any_source
        self._sender: int | None = None
        self._error: RuntimeError | None = None
        self._done = False
        self._ended = threading.Lock()
        self._ended.acquire()

    def follow(self) -> None:
        try:
            self._work.wait(_FOREVER)
            self._sender = self._work._source_rank() if self._any_source else None
        except RuntimeError as error:
            self._error = error
        self._work, self._done = None, True
        self._ended.release()

    def poll(self) -> bool:
        return self._done or self._links.is_cut

    def wait(self) -> int | None:
        self._links.wait_for_transfer(self._ended)
        if self._error:
            raise self._links.explain(self._error) from self._error
        return self._sender


class _Waiters:
    """As many threads as there are waits. An executor's threads would hold up the exit."""

    def __init__(self) -> None:
        self.busy = 0
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()

    def run(self, job: Callable[[], None]) -> None:
        with self._lock:
            self.busy += 1
            if self.busy > len(self._threads):
                thread = threading.Thread(target=self._serve, name="commbackend-gloo", daemon=True)
                self._threads.append(thread)
                thread.start()
        self._jobs.put(job)

    def close(self) -> None:
        # A thread that returns from Gloo while Python shuts down aborts the process. One that the
        # cut has not woken by the deadline never returns.
        deadline = time.monotonic() + 0.5
        for _ in self._threads:
            self._jobs.put(None)
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0.0))

    def _serve(self) -> None:
        while job := self._jobs.get():
            job()
            del job
            with self._lock:
                self.busy -= 1
