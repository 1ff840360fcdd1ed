"""The default world."""

import dataclasses
import os

from .._base.store import unprefixed
from .._group.backend import Backend
from .._group.lifetime import end_groups_with_worker_process
from .._group.lookout import Lookout
from .._group.state import Origin
from .._ops.transport import Rendezvous
from .._runtime.session import Session, current
from .config import AUTO
from .namespace import fresh_namespace
from .selection import build


def default_spec() -> str:
    return os.environ.get("COMMBACKEND", "").strip() or AUTO


def build_root(spec: str, place: Rendezvous, timeout: float, origin: Origin) -> Backend:
    """A group that is made from no other."""
    store, processes = fresh_namespace(place, timeout)
    lookout = Lookout(dict(zip(origin.ranks, processes, strict=True)))
    group = build(spec, store, place.rank, timeout, dataclasses.replace(origin, lookout=lookout))
    end_groups_with_worker_process()
    return group


def build_world(
    spec: str, place: Rendezvous, timeout: float, origin: Origin | None = None
) -> Backend:
    """It is given an `origin` if torch.distributed is what starts it."""
    if place.ranks_are_threads:
        current.session = Session()
    job_store = unprefixed(place.store) if origin else place.store  # only torch knows its prefixes
    origin = origin or Origin(tuple(range(place.size)), place.local_rank)
    world = build_root(spec, place, timeout, dataclasses.replace(origin, job_store=job_store))
    current.session.set_world(world)
    return world
