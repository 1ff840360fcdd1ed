"""The parent of one job's ranks. It hosts their store, and outlives every one of them."""

import contextlib
import os
import signal
import tempfile
import time
import traceback
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import IO, NoReturn

from .._setup.secret import use_new_secret
from .._setup.tcp_store import LOOPBACK, listen_on_loopback, serve_on
from ._job import Job
from ._rank import DUMP_SIGNAL, live

_GRACE_SECONDS = 1.0  # after a failure, for the rank that caused it to finish failing
_DUMP_SECONDS = 0.2


@dataclass
class _Rank:
    report: IO[bytes] = field(default_factory=tempfile.TemporaryFile)
    stacks: IO[bytes] = field(default_factory=tempfile.TemporaryFile)
    pid: int = 0
    exit_code: int | None = None

    def running(self) -> bool:
        if self.exit_code is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            if pid:
                self.exit_code = os.waitstatus_to_exitcode(status)
                self._kill_group()
        return self.exit_code is None

    def end(self) -> None:
        if self.running():
            os.kill(self.pid, signal.SIGKILL)
            self._kill_group()
            os.waitpid(self.pid, 0)

    def remains(self) -> tuple[int | None, bytes, str]:
        self.report.seek(0)
        self.stacks.seek(0)
        return self.exit_code, self.report.read(), self.stacks.read().decode(errors="replace")

    def _kill_group(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)


def supervise(caller: Connection, server: int) -> NoReturn:
    """Runs the caller's job, and sends back what each rank left. A rank exits through here too."""
    ranks: list[_Rank] = []
    supervisor = os.getpid()
    try:
        job: Job = caller.recv()
        job.context.enter()
        use_new_secret()
        listener = listen_on_loopback()
        port = listener.getsockname()[1]
        for index in range(job.size):
            rank = _Rank()
            rank.pid = os.fork()
            if rank.pid == 0:
                caller.close()
                listener.close()
                live(job, index, (LOOPBACK, port), rank.report, rank.stacks)
            ranks.append(rank)
        # Only now, since it starts a thread. Early ranks wait in the listener's backlog.
        _store = serve_on(listener)
        _watch(job, ranks, caller, server)
    except Exception:
        traceback.print_exc()
    finally:
        if os.getpid() == supervisor:
            try:
                for rank in ranks:
                    rank.end()
                caller.send([rank.remains() for rank in ranks])
                caller.close()  # or the caller would wait while this process's memory is unmapped
            finally:
                os._exit(0)
    os._exit(1)


def _watch(job: Job, ranks: list[_Rank], caller: Connection, server: int) -> None:
    deadline = time.monotonic() + job.timeout
    while True:
        running = [index for index, rank in enumerate(ranks) if rank.running()]
        if not any(index in job.wait_for for index in running):
            return
        if caller.poll(0.002) or os.getppid() != server:  # it hung up, or died
            return
        if job.stop_on_failure and any(rank.exit_code for rank in ranks):
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        if time.monotonic() > deadline:
            for index in running:
                os.kill(ranks[index].pid, DUMP_SIGNAL)
            time.sleep(_DUMP_SECONDS)
            return
