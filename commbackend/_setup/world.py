"""The default world."""

import dataclasses
import os

from .._base.store import unprefixed
from .._debug.connecting import reporting
from .._group.backend import Backend
from .._group.lifetime import end_groups_with_worker_process
from .._group.liveness import LivenessProbe, neighbours
from .._group.membership import DEFAULT_TIMEOUT
from .._group.state import Origin, state_of
from .._ops.transport import Rendezvous
from .._runtime.session import Session, current
from . import admission, replacement, replaying
from .config import AUTO
from .namespace import fresh_namespace
from .selection import build


def default_spec() -> str:
    return os.environ.get("COMMBACKEND", "").strip() or AUTO


def build_root(spec: str, place: Rendezvous, timeout: float, origin: Origin) -> Backend:
    """A group that is made from no other."""
    if replaying.stand_in:
        return build(spec, place.store, place.rank, timeout, origin)
    with reporting(
        "waiting for all ranks to start", origin.ranks[place.rank], origin.ranks, place.store
    ):
        store, processes = fresh_namespace(place, timeout)
    by_rank = dict(zip(origin.ranks, processes, strict=True))
    liveness = LivenessProbe(neighbours(by_rank, origin.ranks[place.rank]))
    group = build(spec, store, place.rank, timeout, dataclasses.replace(origin, liveness=liveness))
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
    origin = dataclasses.replace(origin, job_store=job_store)
    roster = replacement.roster_of(job_store)
    if roster and roster.states([replacement.own_place()]) != [replacement.RUNNING]:
        # The job's `grow` may be many steps away, so a short timeout for calls does not apply.
        return make_default(admission.enter(origin, max(timeout, DEFAULT_TIMEOUT)))
    return make_default(build_root(spec, place, timeout, origin))


def make_default(world: Backend) -> Backend:
    current.session.set_world(world)
    if roster := replacement.roster_of(state_of(world).origin.job_store):
        roster.enter_world(replacement.own_place(), state_of(world).identity)
    return world
