"""Lets new processes into the default world, while its ranks keep running.

Rank 0 posts an invitation in the job's store. Each process that is waiting takes a numbered seat,
and rank 0 says how many of the seats get in. The larger world is built beside the old one, which
therefore still works if a newcomer fails.
"""

import contextlib
import dataclasses
import functools
import json
import secrets
import time
from collections.abc import Iterator
from typing import Any

from torch.distributed import PrefixStore, Store

from .._base.errors import CommError, CommTimeoutError, PeerError
from .._base.store import attempt, poll, publish_cause, read_present
from .._base.values import Timeout, as_integer, parse_duration
from .._group.backend import Backend
from .._group.bootstrap import StoreBootstrap
from .._group.lifetime import end_groups_with_worker_process
from .._group.lookout import Lookout, this_process
from .._group.membership import DEFAULT_TIMEOUT
from .._group.state import GroupState, Origin, state_of
from .._runtime.session import current
from .._setup import rendezvous
from .._setup.selection import build, choosing_store
from .._setup.subgroups import retire
from .world import resolve, serve_torch

_INVITATION = "commbackend/invitation"
# The other ranks hear from rank 0 this often, so that their transport notices a failure.
_ROUND_SECONDS = 0.05
# Whoever has a seat is polling the store, so one that takes this long has gone.
_ARRIVAL_SECONDS = 5.0


def grow(world_size: int, timeout: Timeout | None = None) -> Backend:
    """Admits processes that call `join`, up to `world_size` ranks. Every rank calls this.

    It returns the default world, with those that came within `timeout`. The ranks keep their
    numbers. If any came, it is a new world, and the groups made from the old one have ended.
    """
    world = resolve(None)
    world_size = as_integer(world_size, "grow: world_size")
    if world_size < world.size:
        raise ValueError(f"grow: the world has {world.size} ranks already, more than {world_size}")
    state = state_of(world)
    state.health.raise_if_failed()
    deadline = time.monotonic() + (world.timeout if timeout is None else parse_duration(timeout))
    while world.size < world_size and (plan := _invite(world, world_size, deadline)):
        try:
            grown = _build(plan, world.rank, state.origin)
        except (PeerError, CommTimeoutError):
            continue  # if it was one of the old ranks that failed, the next invitation says so
        groups = state.session.groups
        entry = groups.pop(grown)  # or it would end with the old world
        retire(state, "grow", GroupState.end)
        groups[grown] = entry
        return _make_default(grown)
    return world


def join(
    init_method: str | None = None, *, store: Store | None = None, timeout: Timeout | None = None
) -> Backend:
    """For a new process, in place of `init`: waits until a running job's `grow` admits it.

    `init_method` or `store` is the job's. The backend and the world's timeout are the job's too.
    """
    if current.session.world is not None:
        raise CommError("commbackend is initialised already; call destroy_process_group() first")
    seconds = DEFAULT_TIMEOUT if timeout is None else parse_duration(timeout)
    job_store = rendezvous.find_running_job(init_method, store, seconds)
    for plan, rank in _admissions(job_store, seconds):
        local_rank = rendezvous.find_local_rank(rank)
        with contextlib.suppress(PeerError, CommTimeoutError):  # the job will invite it again
            world = _build(plan, rank, Origin((), local_rank, job_store=job_store))
            end_groups_with_worker_process()
            return _make_default(world)
    raise CommTimeoutError(f"join: no job called grow, with room to spare, within {seconds:g} s")


@dataclasses.dataclass(frozen=True)
class _Plan:
    """The larger world. Its part of the store has the invitation's name."""

    name: str
    old_size: int
    size: int
    spec: str
    timeout: float


def _invite(world: Backend, size: int, deadline: float) -> _Plan | None:
    """None if nobody came."""
    replies = _lead(world, size, deadline) if world.rank == 0 else None
    reply: list[Any] = ["waiting"]
    while reply == ["waiting"]:
        reply = [replies and next(replies)]
        world.broadcast_object_list(reply, 0)
    if isinstance(reply[0], CommError):
        raise reply[0]
    return reply[0]  # type: ignore[no-any-return]


def _lead(world: Backend, size: int, deadline: float) -> Iterator[object]:
    """What rank 0 tells the others in each round."""
    origin, name = state_of(world).origin, secrets.token_hex(8)
    store = origin.job_store
    assert store

    def seated() -> int:
        return min(read_present(store, [f"{name}/seats"])[0] or 0, size - world.size)

    try:
        store.set(_INVITATION, json.dumps(name))
        while not poll(lambda: world.size + seated() == size, _ROUND_SECONDS):
            if time.monotonic() > deadline:
                break
            yield "waiting"
        plan = None
        if count := seated():
            plan = _Plan(name, world.size, world.size + count, origin.spec, world.timeout)
            store.set(f"{name}/plan", json.dumps(dataclasses.astuple(plan)))
    except RuntimeError as error:
        yield _store_lost("grow", error)
    else:
        yield plan


def _admissions(store: Store, seconds: float) -> Iterator[tuple[_Plan, int]]:
    """Each plan that has room for this process, with its rank there, until the time is up."""
    deadline = time.monotonic() + seconds
    name, seat = None, 0

    def has_news() -> bool:
        invitation, plan = read_present(store, [_INVITATION, f"{name}/plan"])
        return bool(invitation != name or (plan and seat))

    try:
        while poll(has_news, deadline - time.monotonic()):
            invitation, fields = read_present(store, [_INVITATION, f"{name}/plan"])
            if fields and seat:
                plan = _Plan(*fields)
                rank, seat = plan.old_size + seat - 1, 0
                if rank < plan.size:
                    yield plan, rank
            elif time.monotonic() > deadline:
                return
            else:
                name, seat = invitation, store.add(f"{invitation}/seats", 1)
    except RuntimeError as error:
        raise _store_lost("join", error) from error


def _build(plan: _Plan, rank: int, origin: Origin) -> Backend:
    assert origin.job_store
    store, ranks = PrefixStore(plan.name, origin.job_store), tuple(range(plan.size))
    arrival = StoreBootstrap(store, rank, ranks, origin.name, _ARRIVAL_SECONDS, origin.lookout)
    try:
        lookout = Lookout(dict(enumerate(arrival.share(this_process()))))
    except CommError as error:
        # For one that comes late, and finds that everyone has been there.
        attempt(functools.partial(publish_cause, choosing_store(store), error), 2.0)
        raise
    origin = dataclasses.replace(origin, ranks=ranks, lookout=lookout)
    return build(plan.spec, store, rank, plan.timeout, origin)


def _make_default(world: Backend) -> Backend:
    current.session.set_world(world)
    return serve_torch(world)


def _store_lost(call: str, error: RuntimeError) -> PeerError:
    return PeerError(f"{call} needs the job's rendezvous store, and has lost it: {error}")
