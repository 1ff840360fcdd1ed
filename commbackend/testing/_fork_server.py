"""A process that has imported torch once, and forks a supervisor for each job of its caller.

multiprocessing's own fork server would run the caller's script again in every rank, and would give
the ranks the environment and the output streams of the first call for ever.
"""

import atexit
import contextlib
import gc
import importlib
import os
import select
import signal
import socket
import subprocess
import sys
import threading
from multiprocessing.connection import Connection
from typing import NoReturn

from .._setup import registry
from ._rank import note_inherited_finalizers
from ._supervisor import supervise

# What the ranks are likely to need if their caller has imported it. DDP and optimizers load the
# compiler, which takes each process seconds.
_SLOW_IMPORTS = ("pytest", "torch._dynamo")

_lock = threading.Lock()
_servers: dict[int, tuple[subprocess.Popen[bytes], socket.socket]] = {}  # by the caller's pid


def open_job() -> socket.socket:
    """A connection to a new supervisor, which writes to this process's current output."""
    ours, theirs = socket.socketpair()
    with _lock, theirs:
        pid = os.getpid()
        if pid not in _servers or _servers[pid][0].poll() is not None:
            _servers[pid] = _start()
        socket.send_fds(_servers[pid][1], [b"."], [theirs.fileno(), 1, 2])
    return ours


def _start() -> tuple[subprocess.Popen[bytes], socket.socket]:
    requests, theirs = socket.socketpair()
    preload = [name for name in _SLOW_IMPORTS if name in sys.modules]
    program = (
        f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; "
        f"serve({os.getpid()}, {preload})"
    )
    with theirs:
        server = subprocess.Popen(
            [sys.executable, "-c", program, *map(str, sys.path)],
            stdin=theirs.fileno(),
            stdout=subprocess.DEVNULL,
            env={**os.environ, "OMP_NUM_THREADS": "1"},  # a thread pool would not survive a fork
            start_new_session=True,  # Ctrl-C goes to the caller alone, which then ends the job
        )
    return server, requests


@atexit.register
def _stop() -> None:
    if os.getpid() in _servers:
        server, requests = _servers.pop(os.getpid())
        requests.close()
        server.kill()
        server.wait()


def serve(caller: int, preload: list[str]) -> NoReturn:
    for name in preload:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    # Work that every rank would repeat.
    registry.installed()
    note_inherited_finalizers()
    gc.freeze()
    requests = socket.socket(fileno=os.dup(0))
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    server = os.getpid()
    # End-of-file alone would miss the death of a caller whose forked children hold the socket.
    while os.getppid() == caller:
        if not select.select([requests], [], [], 0.2)[0]:
            continue
        _, descriptors, _, _ = socket.recv_fds(requests, 1, 3)
        if not descriptors:
            break
        if os.fork() == 0:
            requests.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for target, descriptor in enumerate(descriptors[1:], start=1):
                os.dup2(descriptor, target)
                os.close(descriptor)
            supervise(Connection(descriptors[0]), server)
        for descriptor in descriptors:
            os.close(descriptor)
    os._exit(0)
