"""The functions that make, describe and end groups."""

from collections.abc import Sequence

from .._base.values import Timeout
from .._group.backend import Backend
from .._group.state import states_in
from .._runtime.session import current
from .world import GroupLike, resolve


def get_rank(group: GroupLike = None) -> int:
    """This process's rank within the group."""
    return resolve(group).get_rank()


def get_world_size(group: GroupLike = None) -> int:
    """The number of ranks in the group."""
    return resolve(group).get_world_size()


def get_backend(group: GroupLike = None) -> str:
    """The backend's name, such as 'shm' or 'cpu:shm,cuda:nccl'."""
    return resolve(group).get_backend()


def get_global_rank(group: GroupLike, group_rank: int) -> int:
    """The global rank of a member."""
    return resolve(group).get_global_rank(group_rank)


def get_group_rank(group: GroupLike, global_rank: int) -> int:
    """The rank within the group of a global rank."""
    return resolve(group).get_group_rank(global_rank)


def destroy_process_group(group: GroupLike = None) -> None:
    """Finishes this rank's async calls and frees the group. It does not wait for the peers."""
    resolve(group).destroy_process_group()


def new_group(
    ranks: Sequence[int] | None = None,
    timeout: Timeout | None = None,
    backend: str | None = None,
    *,
    use_local_synchronization: bool = False,
    group_desc: str | None = None,
    sort_ranks: bool = True,
) -> Backend:
    """A group of these global ranks. Only they need call; others get a group that sits out."""
    return resolve(None).new_group(
        ranks, timeout, backend, group_desc=group_desc, sort_ranks=sort_ranks
    )


def abort(group: GroupLike = None) -> None:
    """Fails the group on every rank, waking blocked threads. With no group, all of this rank's."""
    target = resolve(group)
    for state in states_in(current.session) if group is None else ():
        state.health.abort_local("called abort")
    target.abort()


def shrink(group: GroupLike = None, timeout: Timeout | None = None) -> Backend:
    """After a failure, replaces the group with one of its survivors, who all call this."""
    return resolve(group).shrink(timeout)


def is_initialized() -> bool:
    """Whether there is a default world."""
    return current.session.world is not None


def get_world_group() -> Backend:
    """The default world."""
    return resolve(None)


def get_local_rank() -> int:
    """This process's rank among those on its host."""
    return resolve(None).get_local_rank()
