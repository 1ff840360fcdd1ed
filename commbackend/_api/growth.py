"""`grow` and `join`, which let new processes into the default world while its ranks run on."""

import os

from torch.distributed import Store

from .._base.errors import CommError
from .._base.values import Timeout, as_integer, parse_duration
from .._group.backend import Backend
from .._group.membership import DEFAULT_TIMEOUT
from .._group.state import GroupState, Origin, state_of
from .._runtime.session import current
from .._setup import admission, rendezvous, replacement
from .._setup.subgroups import retire
from .._setup.world import make_default
from .world import resolve, serve_torch


def grow(world_size: int, timeout: Timeout | None = None) -> Backend:
    """Admits processes that call `join`, up to `world_size` ranks. Every rank calls this.

    It returns the default world, with those that came within `timeout`. The ranks keep their
    numbers, or under `commbackend run --replace` get back those that they were launched with. If
    any came, it is a new world, and the groups made from the old one have ended.
    """
    world = resolve(None)
    world_size = as_integer(world_size, "grow: world_size")
    if world_size < world.size:
        raise ValueError(f"grow: the world has {world.size} ranks already, more than {world_size}")
    state = state_of(world)
    state.health.raise_if_failed()
    if replacement.roster_of(state.origin.job_store) and world_size < replacement.place_count():
        count = replacement.place_count()
        raise ValueError(f"grow: under --replace, world_size must be at least the job's {count}")
    seconds = world.timeout if timeout is None else parse_duration(timeout)
    if not (grown := admission.admit(world, world_size, seconds)):
        return world
    groups = state.session.groups
    entry = groups.pop(grown)  # or it would end with the old world
    retire(state, "grow", GroupState.end)
    groups[grown] = entry
    return serve_torch(make_default(grown))


def join(
    init_method: str | os.PathLike[str] | None = None,
    *,
    store: Store | None = None,
    timeout: Timeout | None = None,
) -> Backend:
    """For a new process, in place of `init`: waits until a running job's `grow` admits it.

    `init_method` or `store` is the job's. The backend and the world's timeout are the job's too.
    If the store has a secret, this process needs it.
    """
    if current.session.world is not None:
        raise CommError("commbackend is initialised already; call destroy_process_group() first")
    seconds = DEFAULT_TIMEOUT if timeout is None else parse_duration(timeout)
    job_store = rendezvous.find_running_job(init_method, store, seconds)
    return serve_torch(make_default(admission.enter(Origin((), 0, job_store=job_store), seconds)))
