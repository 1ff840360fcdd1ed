"""The life of a rank's process, from the fork to its exit."""

import atexit
import contextlib
import faulthandler
import gc
import os
import signal
import socket
import sys
import time
import traceback
import unittest
import weakref
from typing import IO, Any, NoReturn

import torch

from ._job import Job, Outcome, deserialize, serialize

DUMP_SIGNAL = signal.SIGUSR2

_inherited_finalizers: "list[weakref.finalize[Any, Any]]" = []


def note_inherited_finalizers() -> None:
    """For the fork server. Those of its imports only unregister torch's operators, in 50 ms."""
    callbacks = (each.__callback__ for each in gc.get_objects() if type(each) is weakref.ref)
    _inherited_finalizers.extend(each for each in callbacks if isinstance(each, weakref.finalize))


def live(
    job: Job, rank: int, store: tuple[str, int], report: IO[bytes], stacks: IO[bytes]
) -> NoReturn:
    os.setpgid(0, 0)  # so that its own children end with it
    pid = os.getpid()
    faulthandler.enable(stacks)
    faulthandler.register(DUMP_SIGNAL, stacks)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ.update(_launcher_variables(rank, job.size, store) | job.environment)
    _reseed()
    try:
        outcome = Outcome(rank, returned=True, value=deserialize(job.call)())
        encoded = serialize(outcome)
    except BaseException as error:
        if os.getpid() != pid:  # a child that the function forked
            raise
        outcome = _failure(rank, error)
        encoded = serialize(outcome)
    if os.getpid() == pid:
        report.write(encoded)
        report.flush()
    code = 0 if outcome.returned else 1
    if job.finalize:
        sys.exit(code)
    for finalizer in _inherited_finalizers:
        finalizer.atexit = False
    atexit._run_exitfuncs()  # the rest of the interpreter's shutdown takes long, with torch loaded
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(code)


def _launcher_variables(rank: int, size: int, store: tuple[str, int]) -> dict[str, str]:
    """What torchrun would set, with all traffic kept on the loopback interface."""
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    return {
        **dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(size)),
        **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), loopback),
        "MASTER_ADDR": store[0],
        "MASTER_PORT": str(store[1]),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "OMP_NUM_THREADS": "1",
    }


def _reseed() -> None:
    """Forked ranks would all draw the same numbers, which hides a missing broadcast."""
    torch.default_generator.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()


def _failure(rank: int, error: BaseException) -> Outcome:
    raised_at = time.monotonic()
    frames = error.__traceback__.tb_next if error.__traceback__ else None
    text = "".join(traceback.format_exception(type(error), error, frames))
    # pytest's own exceptions cannot be pickled. It takes unittest's for a skip too.
    if (pytest := sys.modules.get("pytest")) and isinstance(error, pytest.skip.Exception):
        error = unittest.SkipTest(str(error))
    elif pytest and isinstance(error, pytest.fail.Exception):
        error = AssertionError(str(error))
    try:
        deserialize(serialize(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    return Outcome(rank, error=error, traceback=text, raised_at=raised_at)
