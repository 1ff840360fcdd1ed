"""This process's place in the job, and letting one process go first. None of it needs `init`."""

import contextlib
import os
import threading
import warnings
from collections.abc import Iterator

import torch.distributed as dist

from .._base.errors import CommError, PeerError
from .._base.values import Timeout, parse_duration
from .._group.backend import Backend
from .._group.objects import from_each_rank
from .._setup.launchers import find_launcher
from .groups import get_world_group, is_initialized
from .world import init


class _Thread(threading.local):
    in_zero_first = False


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
    return int(os.environ.get(find_launcher().local_rank) or dist.get_rank()) == 0


@contextlib.contextmanager
def zero_first(local: bool = False, timeout: Timeout | None = None) -> Iterator[None]:
    """Runs the body on rank 0, or with `local` on each host's first rank, and then on the others.

    They wait for up to `timeout`, which can exceed the group's. If the body raises on a rank that
    goes first, they raise PeerError and skip it. A block within a block does not wait again.
    """
    seconds = None if timeout is None else parse_duration(timeout)
    world = None if _thread.in_zero_first else joined_world()
    if world is None:
        yield
        return
    first = is_local_main_process() if local else is_main_process()
    if not first:
        _meet(world, seconds, None)
    _thread.in_zero_first = True
    try:
        yield
    except BaseException as error:
        if first:
            with contextlib.suppress(CommError):  # the body's own error says more
                _meet(world, seconds, repr(error))
        raise
    finally:
        _thread.in_zero_first = False
    if first:
        _meet(world, seconds, None)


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


def _meet(world: Backend, seconds: float | None, failure: str | None) -> None:
    world.monitored_barrier(seconds)
    failures = from_each_rank(world, failure)
    if failed := {rank: text for rank, text in enumerate(failures) if text}:
        causes = "; ".join(f"rank {rank} raised {text}" for rank, text in failed.items())
        raise PeerError(f"inside zero_first, {causes}", failed)
