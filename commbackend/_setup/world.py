"""The default world."""

import os

from .._group.backend import Backend
from .._group.lifetime import end_groups_with_worker_process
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
    group = build(spec, fresh_namespace(place, timeout), place.rank, timeout, origin)
    end_groups_with_worker_process()
    return group


def build_world(
    spec: str, place: Rendezvous, timeout: float, origin: Origin | None = None
) -> Backend:
    if place.ranks_are_threads:
        current.session = Session()
    origin = origin or Origin(tuple(range(place.size)), place.local_rank)
    world = build_root(spec, place, timeout, origin)
    current.session.set_world(world)
    return world
