"""The default world: `init`, and finding the group that a `group=` argument means."""

import os
from typing import Literal, TypeAlias

from torch.distributed import ProcessGroup, Store
from torch.distributed.device_mesh import DeviceMesh

from .._base.errors import CommError
from .._base.values import Timeout, parse_duration
from .._c10d import sharing
from .._c10d.foreign import backend_of
from .._c10d.startup import start_torch
from .._group.backend import Backend, default_world
from .._group.membership import DEFAULT_TIMEOUT
from .._group.state import state_of
from .._ops.transport import Rendezvous
from .._runtime.session import current
from .._setup import rendezvous
from .._setup.config import AUTO, parse_spec
from .._setup.registry import backend_class, unavailable_reason
from .._setup.selection import check_spec
from .._setup.world import build_world, default_spec

#: What `group=` takes. None is the world, and -100 is torch's group for a rank outside it.
GroupLike: TypeAlias = Backend | ProcessGroup | DeviceMesh | Literal[-100] | None


def init(
    backend: str | None = None,
    *,
    rank: int | None = None,
    world_size: int | None = None,
    init_method: str | os.PathLike[str] | None = None,
    store: Store | None = None,
    timeout: Timeout | None = None,
) -> Backend:
    """Joins the job's ranks in the default world, and returns it.

    `backend` is a config string; without one it is COMMBACKEND, or else "auto". Ranks come from the
    arguments, an initialised torch.distributed, or the launcher. With none, there is one rank.
    torch.distributed is initialised on the same world, unless it was already.
    """
    torchs = sharing.default_bridge()
    if torchs and sharing.OURS in (torchs.holders or ()):
        torchs = None
    if current.session.world not in (None, torchs and torchs.backend):
        raise CommError("commbackend is initialised already; call destroy_process_group() first")
    spec = default_spec() if backend is None else backend
    spec_timeout = check_spec(spec).get("timeout", DEFAULT_TIMEOUT)
    seconds = spec_timeout if timeout is None else parse_duration(timeout)
    told = any(argument is not None for argument in (rank, world_size, init_method, store))
    if torchs and not told and timeout is None and _suits(torchs.backend, backend):
        return sharing.join(torchs)
    place = None if told else _plugin_rendezvous(spec, seconds)
    place = place or rendezvous.find(rank, world_size, init_method, store, seconds)
    world = build_world(spec, place, seconds)
    # torch has one default group for the whole process.
    return world if place.ranks_are_threads else serve_torch(world)


def serve_torch(world: Backend) -> Backend:
    sharing.end_with_torch(world)
    start_torch(world)
    return world


def resolve(group: GroupLike) -> Backend:
    if group is None:
        world = default_world()
        if world is None:
            raise CommError("commbackend is not initialised; call commbackend.init() first")
        return world
    if isinstance(group, Backend):
        return group
    return backend_of(group, lambda: resolve(None))


def group_or_widest(group: GroupLike) -> Backend:
    """By default the world or, under torch.distributed alone, the group that was built first."""
    session = current.session
    if group is None and session.world is None:
        group = next(iter(session.groups), None)  # type: ignore[arg-type]
    return resolve(group)


def _suits(world: Backend, spec: str | None) -> bool:
    names = (state_of(world).origin.spec, world.get_backend())
    fits = spec is None or any(parse_spec(spec) == parse_spec(name) for name in names)
    return fits and not state_of(world).health.failure


def _plugin_rendezvous(spec: str, timeout: float) -> Rendezvous | None:
    for choice in parse_spec(spec):
        usable = choice.name != AUTO and unavailable_reason(choice.name) is None
        if usable and (place := backend_class(choice.name).rendezvous(timeout)):
            return place
    return None
