"""This process's place in the job, and letting one process go first. None of it needs `init`."""

import contextlib
import dataclasses
import json
import os
import threading
import warnings
import weakref
from collections.abc import Iterator, Sequence

import torch.distributed as dist

from .._base.errors import CommError, CommTimeoutError, PeerError, name_ranks
from .._base.store import read_present
from .._base.values import Timeout, parse_duration
from .._group.backend import Backend
from .._group.objects import from_each_rank
from .._group.state import state_of
from .._setup.launchers import find_launcher
from .._setup.rendezvous import find_local_rank
from .groups import get_world_group, is_initialized
from .world import init


@dataclasses.dataclass
class _Block:
    """The outermost `zero_first` of a thread."""

    local: bool
    number: int
    #: Those who run its body at the same time as this rank, and go first in the other kind.
    inner_firsts: Sequence[int]
    inner_blocks: int = 0
    in_inner: bool = False


class _Thread(threading.local):
    block: _Block | None = None


_block_counts: weakref.WeakKeyDictionary[Backend, int] = weakref.WeakKeyDictionary()
_thread = _Thread()


def is_distributed() -> bool:
    """Whether commbackend or torch.distributed has joined this process with others."""
    if is_initialized():
        return get_world_group().size > 1
    return dist.is_initialized() and dist.get_world_size() > 1


def is_main_process() -> bool:
    """Whether this is rank 0, or the only process."""
    if is_initialized():
        return get_world_group().rank == 0
    return dist.get_rank() == 0 if _only_torch_is_initialized() else True


def is_local_main_process() -> bool:
    """Whether this is the first rank on its host, or the only process."""
    if is_initialized():
        return get_world_group().local_rank == 0
    if not _only_torch_is_initialized():
        return True
    return find_local_rank(dist.get_rank(), dist.get_world_size()) == 0


@contextlib.contextmanager
def zero_first(local: bool = False, timeout: Timeout | None = None) -> Iterator[None]:
    """Runs the body on rank 0, or with `local` on each host's first rank, and then on the others.

    They wait for up to `timeout`, which can exceed the group's. If the body raises on a rank that
    goes first, they raise PeerError and skip it. Within another block, it orders only the ranks
    that run that one's body together.
    """
    seconds = None if timeout is None else parse_duration(timeout)
    world, outer = joined_world(), _thread.block
    if world is None or (outer and (outer.in_inner or outer.local == local)):
        yield
    elif outer:
        yield from _inner_block(world, outer, seconds or world.timeout)
    else:
        yield from _outer_block(world, local, seconds)


def _outer_block(world: Backend, local: bool, seconds: float | None) -> Iterator[None]:
    first = is_local_main_process() if local else is_main_process()
    _block_counts[world] = number = _block_counts.get(world, 0) + 1
    inner_firsts = [0] if local and first else []
    if not first:
        local_firsts = _meet(world, seconds, None)
        inner_firsts = [] if local else [rank for rank in local_firsts if rank]
    _thread.block, failure = _Block(local, number, inner_firsts), ""
    try:
        yield
    except BaseException as error:
        failure = repr(error)
        raise
    finally:
        _thread.block = None
        if world.rank in inner_firsts:  # for ranks in an inner block that this one never reached
            _note(world, f"{number}/end", failure)
        if first:
            try:
                _meet(world, seconds, failure)
            except CommError:
                if not failure:  # or the body's own error says more
                    raise


def _inner_block(world: Backend, outer: _Block, seconds: float) -> Iterator[None]:
    """Not every rank is here, so these speak through the store."""
    outer.inner_blocks += 1
    topic, first = f"{outer.number}/{outer.inner_blocks}", world.rank in outer.inner_firsts
    if not first:
        _await_notes(world, outer.inner_firsts, [topic, f"{outer.number}/end"], seconds)
    outer.in_inner, failure = True, ""
    try:
        yield
    except BaseException as error:
        failure = repr(error)
        raise
    finally:
        outer.in_inner = False
        if first:
            _note(world, topic, failure)


def joined_world() -> Backend | None:
    """The default world, started now if only torch.distributed has one. None for a lone process."""
    if is_initialized():
        return get_world_group()
    return init() if _only_torch_is_initialized() and dist.get_world_size() > 1 else None


def _only_torch_is_initialized() -> bool:
    if dist.is_initialized():
        return True
    variable = find_launcher().size
    if os.environ.get(variable, "").strip() not in ("", "1"):
        text = f"{variable} is {os.environ[variable]}, but this process acts as the only one"
        warnings.warn(f"{text}: call commbackend.init() first", RuntimeWarning, stacklevel=1)
    return False


def _meet(world: Backend, seconds: float | None, failure: str | None) -> list[int]:
    """It returns each host's first rank."""
    world.monitored_barrier(seconds)
    answers = from_each_rank(world, (failure, is_local_main_process()))
    _raise_failures({rank: text for rank, (text, _) in enumerate(answers)})
    return [rank for rank, (_, is_first) in enumerate(answers) if is_first]


def _note(world: Backend, topic: str, failure: str) -> None:
    with contextlib.suppress(RuntimeError):  # whoever waits for it has lost the store too
        world.store.set(f"zero_first/{topic}/{world.rank}", json.dumps(failure))


def _await_notes(world: Backend, ranks: Sequence[int], topics: list[str], seconds: float) -> None:
    """Waits until each of `ranks` has left a note on one of `topics`."""

    def note_of(rank: int) -> str | None:
        notes = read_present(world.store, [f"zero_first/{topic}/{rank}" for topic in topics])
        return next((note for note in notes if note is not None), None)

    def is_absent(rank: int) -> bool:
        return note_of(rank) is None

    state = state_of(world)
    liveness = state.origin.liveness.asking(state)
    try:
        liveness.wait(
            "zero_first", lambda: not any(map(is_absent, ranks)), seconds, ranks, is_absent
        )
        notes = {rank: note_of(rank) for rank in ranks}
    except CommError:
        raise
    except RuntimeError as error:
        raise PeerError(f"a zero_first within another lost the store: {error}") from error
    if late := [rank for rank, note in notes.items() if note is None]:
        raise CommTimeoutError(f"{name_ranks(late)} spent over {seconds:g} s in zero_first", late)
    _raise_failures(notes)


def _raise_failures(failures: dict[int, str | None]) -> None:
    if failed := {rank: text for rank, text in failures.items() if text}:
        causes = "; ".join(f"rank {rank} raised {text}" for rank, text in failed.items())
        raise PeerError(f"inside zero_first, {causes}", failed)
