"""Makes one memory file for a group, and reserves its pages so that no access can fault."""

import contextlib
import mmap
import os

from commbackend import Backend, BackendUnavailableError

from . import _core
from ._handover import Share, fetch, offering


def share_memory(
    group: Backend, share: Share, region_bytes: int, reserved_bytes: int, needed_bytes: int
) -> _core.Mapping:
    """Gives each rank its mapping of a file with a region per rank, or raises on every rank.

    The first `reserved_bytes` of a region get their pages now. There must be room for
    `needed_bytes`, which the core reserves on first use.
    """
    need = f"{needed_bytes:,} bytes of shared memory for each of {group.size} ranks"
    with contextlib.ExitStack() as stack:
        fd, ticket, problem = -1, None, None
        if group.rank == 0:
            try:
                _require_room(needed_bytes * group.size)
                fd = _core.create_memory_file(region_bytes * group.size)
                stack.callback(os.close, fd)
                ticket = stack.enter_context(offering([fd]))
            except (OSError, RuntimeError) as error:
                problem = f"could not reserve {need}: {error}"
        answers = share([problem, ticket])
        _raise_problems(group, [problem for problem, _ in answers])

        try:
            if group.rank != 0:
                (fd,) = fetch(answers[0][1], group.timeout)
                stack.callback(os.close, fd)
        except (OSError, ValueError) as error:
            problem = (
                f"cannot reach the memory of rank {group.ranks[0]} ({error}). shm needs one host, "
                "user and network namespace; use 'auto' for ranks on several hosts"
            )
        else:
            try:
                # The owner reserves its region, which puts the pages on the owner's NUMA node.
                os.posix_fallocate(fd, group.rank * region_bytes, reserved_bytes)
                mapping = _core.Mapping(fd, group.size, region_bytes)
            except (OSError, RuntimeError, MemoryError) as error:
                problem = f"could not reserve {need}: {error}"
        _raise_problems(group, share(problem))
        return mapping


def whole_pages(size: int) -> int:
    return max(1, -(-size // mmap.PAGESIZE)) * mmap.PAGESIZE


def _require_room(size: int) -> None:
    # Reserving more than there is would wake an OOM killer instead of failing.
    if size > (available := _core.available_memory()):
        raise OSError(f"the host or the cgroup has only {available:,} bytes available")


def _raise_problems(group: Backend, problems: list[str | None]) -> None:
    troubled = {rank: text for rank, text in zip(group.ranks, problems, strict=True) if text}
    if troubled:
        rank, text = next(iter(troubled.items()))
        others = f" (and {len(troubled) - 1} more)" if len(troubled) > 1 else ""
        raise BackendUnavailableError(f"shm: rank {rank}{others} {text}", troubled)
