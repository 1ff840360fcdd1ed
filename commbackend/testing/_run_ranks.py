"""`run_ranks`: a function's result on each rank of a new world, or the first cause of failure."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar
from unittest import SkipTest

from .. import init
from .._base.errors import ERROR_TYPES, CommError, CommTimeoutError, PeerError, name_ranks
from .._base.values import Timeout, parse_duration
from .._group.backend import default_world
from .._setup.selection import check_spec
from ._job import Outcome
from ._launch import launch

T = TypeVar("T")


def run_ranks(
    fn: Callable[..., T],
    world_size: int,
    backend: str = "auto",
    *,
    args: Sequence[Any] = (),
    timeout: Timeout = 300,
) -> list[T]:
    """Calls `fn(*args)` in `world_size` new processes, and returns the results by rank.

    Each process has joined the default world on `backend`, a config string. If a rank raises or
    dies, or `timeout` passes, every rank is ended and a CommError gives the first cause.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, not {fn!r}")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple, not {type(args).__name__}; write args=(value,)")
    check_spec(backend)
    outcomes = launch(
        _in_world, world_size, (backend, fn, args), timeout=timeout, stop_on_failure=True
    )
    _raise_first_cause(outcomes, parse_duration(timeout))
    return [outcome.value for outcome in outcomes]


def _in_world(backend: str, fn: Callable[..., T], args: Sequence[Any]) -> T:
    init(backend)
    result = fn(*args)
    if world := default_world():
        world.destroy_process_group()
    return result


def _raise_first_cause(outcomes: Sequence[Outcome], timeout: float) -> None:
    for outcome in outcomes:
        ended_well = outcome.returned and outcome.exit_code == 0
        if outcome.error is None and outcome.exit_code is not None and not ended_well:
            how = f"exited with code {outcome.exit_code}"
            how = f"was killed by {outcome.signal.name}" if outcome.signal else how
            when = "after" if outcome.returned else "before"
            text = f"rank {outcome.rank} {how} {when} it returned\n\n{outcome.stacks}"
            raise PeerError(text.strip(), [outcome.rank])
    if failed := [outcome for outcome in outcomes if outcome.error is not None]:
        first = min(failed, key=lambda each: (_blames_a_peer(each), _skips(each), each.raised_at))
        error = first.error
        if isinstance(error, SkipTest):
            raise error
        kind = ERROR_TYPES.get(type(error).__name__) if isinstance(error, CommError) else None
        ranks = error.ranks if isinstance(error, CommError) and error.ranks else [first.rank]
        text = f"rank {first.rank} raised {type(error).__name__}\n\n{first.traceback}"
        raise (kind or PeerError)(text.strip(), ranks) from error
    if late := [outcome for outcome in outcomes if outcome.exit_code is None]:
        ranks = [outcome.rank for outcome in late]
        stacks = "".join(f"\n\nrank {each.rank}: {each.stacks.strip()}" for each in late[:8])
        text = f"{name_ranks(ranks)} did not finish within {timeout:g} s{stacks}"
        raise CommTimeoutError(text, ranks)


def _blames_a_peer(outcome: Outcome) -> bool:
    error = outcome.error
    return isinstance(error, PeerError | CommTimeoutError) and outcome.rank not in error.ranks


def _skips(outcome: Outcome) -> bool:
    return isinstance(outcome.error, SkipTest)
