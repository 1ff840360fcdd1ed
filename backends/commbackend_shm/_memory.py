"""Makes a group's memory files, and reserves their pages so that no access can fault."""

import contextlib
import mmap
import os
import resource
from collections.abc import Sequence

from commbackend import Backend, BackendUnavailableError, CommTimeoutError

from . import _core
from ._handover import Share, fetch, offering

# Of address space for one group's heap, so that hundreds of groups fit in a process.
_MOST_HEAP_BYTES = 256 << 30


def share_memory(
    group: Backend,
    share: Share,
    region_bytes: int,
    *,
    reserved_bytes: int,
    needed_bytes: int,
    with_heap: bool = False,
) -> tuple[_core.Mapping, _core.Heap | None]:
    """Gives each rank its mapping of a file with a region per rank, or raises on every rank.

    The first `reserved_bytes` of a region get their pages now. There must be room for
    `needed_bytes`, which the core reserves on first use. Every rank gets a heap, or none does.
    """
    need = f"{needed_bytes:,} bytes of shared memory for each of {group.size} ranks"
    with contextlib.ExitStack() as stack:
        fds: list[int] = []
        stack.callback(lambda: [*map(os.close, fds)])
        ticket, problem, heap, timed_out = None, None, None, False
        if group.rank == 0:
            try:
                _require_room(needed_bytes * group.size)
                fds.append(_core.create_memory_file(region_bytes * group.size, "commbackend"))
                fds += _create_heap_file(group.size) if with_heap else []
                ticket = stack.enter_context(offering(fds))
            except (OSError, RuntimeError) as error:
                problem = f"could not reserve {need}: {error}"
        answers = share([problem, ticket])
        _raise_problems(group, [problem for problem, _ in answers])

        try:
            if group.rank != 0:
                fds += fetch(answers[0][1], group.timeout)
            fd, *heap_fds = fds
        except TimeoutError:
            timed_out = True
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
            heap = _map_heap(group, *heap_fds) if heap_fds else None
        problems, heaps, timeouts = zip(*share([problem, heap is not None, timed_out]), strict=True)
        if any(timeouts):
            raise CommTimeoutError(
                f"shm: rank {group.ranks[0]} did not hand over the memory in {group.timeout:g} s",
                group.ranks[:1],
            )
        if any(problems):
            share(None)  # raises if the cause is that rank 0 has been lost since it answered
        _raise_problems(group, problems)
        return mapping, heap if all(heaps) else None


def whole_pages(size: int) -> int:
    return max(1, -(-size // mmap.PAGESIZE)) * mmap.PAGESIZE


def _require_room(size: int) -> None:
    # Reserving more than there is would wake an OOM killer instead of failing.
    if size > (available := _core.available_memory()):
        raise OSError(f"the host or the cgroup has only {available:,} bytes available")


def _create_heap_file(ranks: int) -> list[int]:
    """A sparse file, with an equal share of the available memory for each rank; or nothing."""
    region_bytes = whole_pages(min(_core.available_memory(), _MOST_HEAP_BYTES) // ranks)
    try:
        return [_core.create_memory_file(region_bytes * ranks, "heap of commbackend")]
    except RuntimeError:
        return []


def _map_heap(group: Backend, fd: int) -> _core.Heap | None:
    if resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
        return None  # the address space is the program's to use
    try:
        return _core.Heap(fd, group.size, os.fstat(fd).st_size // group.size, group.rank)
    except RuntimeError:
        return None


def _raise_problems(group: Backend, problems: Sequence[str | None]) -> None:
    troubled = {rank: text for rank, text in zip(group.ranks, problems, strict=True) if text}
    if troubled:
        rank, text = next(iter(troubled.items()))
        others = f" (and {len(troubled) - 1} more)" if len(troubled) > 1 else ""
        raise BackendUnavailableError(f"shm: rank {rank}{others} {text}", troubled)
