"""Starts ranks that have joined no world yet, and tells how each one ended."""

import contextlib
import functools
import socket
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any

from .._base.errors import CommError
from .._base.values import Timeout, parse_duration
from .._group.backend import Backend
from .._setup import registry
from ._job import Job, Outcome, deserialize, serialize

MAX_RANKS = 256


def launch(
    fn: Callable[..., Any],
    world_size: int,
    args: Sequence[Any] = (),
    *,
    timeout: Timeout = 60,
    env: Mapping[str, str] | None = None,
    wait_for: Collection[int] | None = None,
    stop_on_failure: bool = False,
    finalize: bool = False,
) -> list[Outcome]:
    """Calls `fn(*args)` in new processes, with the variables and the store that torchrun gives.

    `env` overrides those variables. The job ends when the ranks in `wait_for` (all, by default)
    have exited, or at the timeout; the others are killed. With `finalize`, a rank goes through the
    interpreter's whole shutdown, as a script does, rather than only its atexit handlers.
    """
    from ._fork_server import open_job  # it needs POSIX, which the conformance suite does not

    if not callable(fn):
        raise TypeError(f"fn must be a function, not {fn!r}")
    if isinstance(world_size, bool) or not isinstance(world_size, int):
        raise TypeError(f"world_size must be an integer, not {world_size!r}")
    if not 1 <= world_size <= MAX_RANKS:
        raise ValueError(f"world_size must be from 1 to {MAX_RANKS}, not {world_size}")
    try:
        call = serialize(functools.partial(_call, dict(registry.registered), fn, tuple(args)))
    except Exception as error:
        text = f"the function, its arguments and what it refers to must be picklable: {error}"
        raise TypeError(text) from error
    awaited = range(world_size) if wait_for is None else set(wait_for)
    seconds = parse_duration(timeout)
    job = Job(call, world_size, seconds, awaited, stop_on_failure, finalize, dict(env or {}))
    sys.stdout.flush()
    remains = _run(job, open_job())
    if len(remains) != world_size:
        raise CommError("the process that starts the ranks failed; its error output says why")
    return [_outcome(rank, *left) for rank, left in enumerate(remains)]


def _call(backends: dict[str, type[Backend]], fn: Callable[..., Any], args: Sequence[Any]) -> Any:
    for name, cls in backends.items():
        registry.register_backend(name, cls)
    return fn(*args)


def _run(job: Job, link: socket.socket) -> Sequence[tuple[int | None, bytes, str]]:
    with link, Connection(link.dup().detach()) as supervisor:
        try:
            supervisor.send(job)
            return list(supervisor.recv())
        except (EOFError, ConnectionError):
            return []
        finally:
            # Hanging up ends the job, and the supervisor hangs up once its ranks are gone.
            with contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_WR)
                while link.recv(1 << 20):
                    pass


def _outcome(rank: int, exit_code: int | None, report: bytes, stacks: str) -> Outcome:
    try:
        outcome: Outcome = deserialize(report) if report else Outcome(rank)
    except Exception as error:  # cut short by the rank's death, or of a class unknown here
        outcome = Outcome(rank)
        if exit_code == 0:
            outcome.error, outcome.traceback = error, f"its result cannot be loaded: {error!r}"
    outcome.exit_code, outcome.stacks = exit_code, stacks
    return outcome
