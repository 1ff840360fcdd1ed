"""One NCCL or XCCL communicator, with a deadline on each step where the library has none."""

import contextlib
import ctypes
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from torch.distributed import Store

_STORE_POLL_SECONDS = 0.1


class Communicator:
    """The library may never learn that a peer has failed, so the members leave word in a store."""

    def __init__(self, store: Store, rank: int, size: int) -> None:
        self.store, self.rank, self.size = store, rank, size
        #: torch's process group, once it is connected.
        self.group: Any = None
        self.aborted = False
        #: Whether a CUDA graph has recorded one of its calls.
        self.captured = False

    def connect(self, create: Callable[[Store, int, int], Any], seconds: float) -> None:
        """The library's own set-up would wait for ever for a member that does not come."""
        self.store.set(f"arrived/{self.rank}", "")
        self.wait_until(lambda: self._everyone_has("arrived"), seconds)
        self.group = create(self.store, self.rank, self.size)
        if self.aborted:  # by another thread, which found no group yet
            self.group.abort()
        self.raise_if_aborted()

    def wait_until(self, done: Callable[[], bool], seconds: float) -> None:
        """Blocks the host. It raises when the time is up, or when any member aborts."""
        start, pause = time.monotonic(), 1e-5
        next_look = start + _STORE_POLL_SECONDS
        while not self.aborted and not done():
            now = time.monotonic()
            if now > next_look:
                next_look = now + _STORE_POLL_SECONDS
                if self._peer_has_aborted() and not done():
                    raise ConnectionError("a peer aborted the communicator")
            if now > start + seconds:
                raise TimeoutError(f"timed out after {seconds:g} s")
            time.sleep(pause)
            pause = min(pause * 1.2, 1e-3)
        self.raise_if_aborted()

    def raise_if_aborted(self) -> None:
        """An abort ends the kernels, whose events then look like those of calls that went well."""
        if self.aborted:
            raise ConnectionError("the communicator was aborted")

    def shutdown(self) -> None:
        self.leak_if_a_graph_may_outlive_it()
        if self.group is not None and not self.aborted:
            self.group.shutdown()
        self.group, self.aborted = None, True

    def leak_if_a_graph_may_outlive_it(self) -> None:
        """NCCL ends no communicator while such a graph lives, and exit handlers precede its end."""
        if self.captured and self.group is not None and is_exiting():
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.group))
            self.group = None

    def announce(self, event: str) -> None:
        with contextlib.suppress(RuntimeError):  # the store's host may have left
            self.store.set(event, "")

    def announce_leaving(self) -> None:
        self.announce(f"left/{self.rank}")

    def everyone_is_leaving(self) -> bool:
        return self._everyone_has("left")

    def _everyone_has(self, event: str) -> bool:
        return self.store.check([f"{event}/{rank}" for rank in range(self.size)])

    def _peer_has_aborted(self) -> bool:
        try:
            return self.store.check(["aborted"])
        except RuntimeError:
            return False


def is_exiting() -> bool:
    return not threading.main_thread().is_alive()


def abort_together(communicators: Sequence[Communicator]) -> None:
    """Each abort waits for the device, so one by one they would wait for each other's kernels."""
    live = [communicator for communicator in communicators if not communicator.aborted]
    for communicator in live:
        communicator.aborted = True
        communicator.leak_if_a_graph_may_outlive_it()
    aborts = [communicator.group.abort for communicator in live if communicator.group is not None]
    threads = []
    for abort in aborts[1:]:
        thread = threading.Thread(target=abort, name="commbackend-abort")
        try:
            thread.start()
            threads.append(thread)
        except RuntimeError:  # some releases of Python start no thread at exit
            abort()
    for communicator in live:
        communicator.announce("aborted")
    for abort in aborts[:1]:
        abort()
    for thread in threads:
        thread.join()
