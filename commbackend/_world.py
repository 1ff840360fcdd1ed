"""The default world: `init`, and finding the group that a `group=` argument means."""

import os
from typing import Any

from torch.distributed import Store

from . import _rendezvous
from ._backend import Backend
from ._bridge import sharing
from ._bridge.foreign import backend_of
from ._config import AUTO, parse_spec
from ._errors import CommError
from ._group import DEFAULT_TIMEOUT, Origin
from ._registry import backend_class, unavailable_reason
from ._rendezvous import Rendezvous
from ._selection import build, check_spec
from ._session import Session, current, end_groups_with_worker_process
from ._values import Timeout, parse_duration


def init(
    backend: str | None = None,
    *,
    rank: int | None = None,
    world_size: int | None = None,
    init_method: str | None = None,
    store: Store | None = None,
    timeout: Timeout | None = None,
) -> Backend:
    """Joins the job's ranks in the default world, and returns it.

    `backend` is a config string; without one it is COMMBACKEND, or else "auto". Ranks come from the
    arguments, an initialised torch.distributed, or the launcher. With none, there is one rank.
    torch.distributed is initialised on the same world, unless it was already.
    """
    torchs = sharing.default_group()
    if torchs and sharing.OURS in torchs.holders:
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
    place = place or _rendezvous.find(rank, world_size, init_method, store, seconds)
    return start_world(spec, place, seconds)


def default_spec() -> str:
    return os.environ.get("COMMBACKEND", "").strip() or AUTO


def start_world(spec: str, place: Rendezvous, timeout: float) -> Backend:
    world = build_world(spec, place, timeout)
    if not place.ranks_are_threads:  # torch has one default group for the whole process
        sharing.start_torch(world)
    return world


def build_world(spec: str, place: Rendezvous, timeout: float) -> Backend:
    from . import _operators  # noqa: F401  # it imports this module, and lets calls be compiled

    if place.ranks_are_threads:
        current.session = Session()
    session = current.session
    origin = Origin(tuple(range(place.size)), place.local_rank)
    session.world = build(spec, _rendezvous.fresh_namespace(place), place.rank, timeout, origin)
    session.refresh()
    if not place.ranks_are_threads:
        sharing.end_with_torch(session.world)
    end_groups_with_worker_process()
    return session.world


def resolve(group: Any) -> Backend:
    if group is None:
        world = current.session.world
        if world is None:
            raise CommError("commbackend is not initialised; call commbackend.init() first")
        return world
    if isinstance(group, Backend):
        return group
    return backend_of(group, lambda: resolve(None))


def _suits(world: Backend, spec: str | None) -> bool:
    names = (world._origin.spec, world.get_backend())
    fits = spec is None or any(parse_spec(spec) == parse_spec(name) for name in names)
    return fits and not world._dispatcher.failure


def _plugin_rendezvous(spec: str, timeout: float) -> Rendezvous | None:
    for choice in parse_spec(spec):
        usable = choice.name != AUTO and unavailable_reason(choice.name) is None
        if usable and (place := backend_class(choice.name).rendezvous(timeout)):
            return place
    return None
