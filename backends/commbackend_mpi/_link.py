"""A group's communicator, and waiting on it.

MPI's blocking calls have no timeout, ignore Ctrl-C and cannot be aborted. So only nonblocking ones
are made, and polled. A rank that gives up sends its peers an alarm, which their polling finds.
"""

import ctypes
import os
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from commbackend import Backend, BackendUnavailableError

from ._library import load

# Data moves only while it is polled, so sleeping starts late and stays short.
_SPIN_SECONDS = 0.005
_LONGEST_SLEEP_SECONDS = 0.001
_TAGS = 32767  # every MPI has these


class Link:
    def __init__(self, group: Backend) -> None:
        mpi = load()
        world = mpi.COMM_WORLD
        answers = group.share([world.rank, world.size, secrets.randbelow(_TAGS - 2)])
        members = [rank for rank, _, _ in answers]
        if len(set(members)) < group.size or any(size != world.size for _, size, _ in answers):
            library = mpi.get_vendor()[0]
            raise BackendUnavailableError(
                f"the {group.size} ranks are not in one MPI job; start them with the mpirun of "
                f"the library that mpi4py loaded ({library})"
            )
        # MPI reuses a freed communicator's number. With random tags, a message that was never
        # received does not reach its successor.
        first = answers[0][2]
        self.collective_tag, self.transfer_tag, self._alarm_tag = range(first, first + 3)
        everyone = world.Get_group()
        chosen = everyone.Incl(members)
        self.comm = world.Create_group(chosen, first)  # unlike Split, it needs only the members
        self.comm.Set_errhandler(mpi.ERRORS_RETURN)
        chosen.Free()
        everyone.Free()
        self.timeout = group.timeout
        #: Why the link can no longer be used.
        self.broken: str | None = None
        #: Held around polling that can come from any thread, so that `close` does not cut in.
        self.lock = threading.RLock()

    def complete(self, requests: Sequence[Any], buffers: object) -> None:
        """Waits for a collective's requests, which use the memory of `buffers`."""
        test_all = load().Request.Testall
        try:
            self.wait_until(lambda: test_all(requests), self.timeout)
        except BaseException:
            keep_forever((requests, buffers))
            raise

    def wait_until(self, done: Callable[[], bool], timeout: float) -> None:
        started = time.monotonic()
        try:
            while not done():
                waited = time.monotonic() - started
                if waited > _SPIN_SECONDS and self.is_broken():
                    raise ConnectionError(self.broken)
                if waited > timeout:
                    raise TimeoutError(f"no answer within {timeout:g} s")
                pause(waited)
        except load().Exception as error:
            raise ConnectionError(f"MPI failed: {error}") from error

    def is_broken(self) -> bool:
        with self.lock:
            if not self.broken and self.comm.Iprobe(tag=self._alarm_tag):
                self.broken = "a peer has given up"
            return self.broken is not None

    def raise_alarm(self) -> None:
        with self.lock:
            if not self.is_broken():  # otherwise the peers have been told
                self.broken = "this rank has given up"
                for peer in range(self.comm.size):
                    if peer != self.comm.rank:
                        self.comm.Isend(b"", peer, self._alarm_tag).Free()

    def close(self, idle: bool) -> None:
        with self.lock:
            # Requests that will never end still refer to the communicator.
            if idle and not self.broken and not load().Is_finalized():
                self.comm.Free()
            self.broken = self.broken or "the group has been closed"


def pause(waited: float) -> None:
    """Passes the time between two polls."""
    if waited < _SPIN_SECONDS:
        os.sched_yield()
    else:
        time.sleep(min(waited / 200, _LONGEST_SLEEP_SECONDS))


def keep_forever(buffers: object) -> None:
    """A request that was given up cannot be cancelled, so MPI may yet use its memory."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(buffers))


def end_job_at_exit() -> None:
    """Replaces MPI_Finalize by MPI_Abort. It would wait for ever for a rank that is stuck."""
    from mpi4py.run import set_abort_status

    set_abort_status(1)
