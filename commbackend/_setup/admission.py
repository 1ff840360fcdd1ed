"""How new processes get into a running world.

Rank 0 posts an invitation in the job's store. Each process that is waiting takes a numbered seat,
and rank 0 says how many of the seats get in. The larger world is built beside the old one, which
therefore still works if a newcomer fails.
"""

import contextlib
import dataclasses
import functools
import json
import math
import secrets
import time
from collections.abc import Iterator
from typing import Any

from torch.distributed import PrefixStore, Store

from .._base.errors import CommError, CommTimeoutError, PeerError
from .._base.store import attempt, poll, publish_cause, read_present
from .._group.backend import Backend
from .._group.bootstrap import StoreBootstrap
from .._group.lifetime import end_groups_with_worker_process
from .._group.liveness import LivenessProbe, locate, neighbours
from .._group.state import Origin, state_of
from . import rendezvous, replacement
from .selection import build, choosing_store

_INVITATION = "commbackend/invitation"
# The other ranks hear from rank 0 this often, so that their transport notices a failure.
_ROUND_SECONDS = 0.05
# Whoever has a seat is polling the store, so one that takes this long has gone.
_ARRIVAL_SECONDS = 5.0


def admit(world: Backend, size: int, seconds: float) -> Backend | None:
    """For every rank of `world`: the larger one, or None if nobody came in time."""
    deadline = time.monotonic() + seconds
    while world.size < size and (plan := _invite(world, size, deadline)):
        # If it was one of the old ranks that failed, the next invitation says so.
        with contextlib.suppress(PeerError, CommTimeoutError):
            return _build(plan, world.rank, state_of(world).origin)
    return None


def enter(origin: Origin, seconds: float) -> Backend:
    """For a newcomer: the world of the job in `origin.job_store`, once that has admitted it."""
    assert origin.job_store
    for plan, rank in _admissions(origin.job_store, seconds):
        origin = dataclasses.replace(origin, local_rank=rendezvous.find_local_rank(rank))
        with contextlib.suppress(PeerError, CommTimeoutError):  # the job will invite it again
            world = _build(plan, rank, origin)
            end_groups_with_worker_process()
            return world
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

    # Replacements come in together, since each gets its rank only in a world with all the others.
    roster = replacement.roster_of(store)
    vacancies = replacement.place_count() - world.size if roster else 0

    def seated() -> int:
        count = min(read_present(store, [f"{name}/seats"])[0] or 0, size - world.size)
        return count if count >= vacancies else 0

    try:
        locate(store)  # first, so that a newcomer's host is known even if it dies at once
        store.set(_INVITATION, json.dumps(name))
        while not poll(lambda: world.size + seated() == size, _ROUND_SECONDS):
            if time.monotonic() > deadline:
                break
            if roster and vacancies > 0 and (place := roster.finished_place()) is not None:
                yield CommError(
                    f"grow: rank {place} has finished, so the job cannot be whole again"
                )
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


def arrive(store: Store, rank: int, origin: Origin, value: Any) -> list[Any]:
    """Each member's value, before a group is built in `store`. It soon raises if one has gone."""
    meeting = StoreBootstrap(
        store, rank, origin.ranks, origin.name, _ARRIVAL_SECONDS, origin.liveness
    )
    try:
        return meeting.share(value)
    except CommError as error:
        # For one that comes late, and finds that everyone has been there.
        attempt(functools.partial(publish_cause, choosing_store(store), error), 2.0)
        raise


def _build(plan: _Plan, rank: int, origin: Origin) -> Backend:
    assert origin.job_store
    try:
        process = locate(origin.job_store)
    except RuntimeError as error:
        raise _store_lost("grow", error) from error
    place = replacement.own_place() if replacement.roster_of(origin.job_store) else math.inf
    store = PrefixStore(plan.name, origin.job_store)
    origin = dataclasses.replace(origin, ranks=tuple(range(plan.size)))
    arrivals = arrive(store, rank, origin, [process, place])
    # Under `--replace`, each process gets back the rank that it was launched as.
    order = sorted(origin.ranks, key=lambda seat: arrivals[seat][1])
    rank, processes = order.index(rank), [arrivals[seat][0] for seat in order]
    liveness = LivenessProbe(neighbours(dict(enumerate(processes)), rank))
    origin = dataclasses.replace(origin, liveness=liveness)
    return build(plan.spec, store, rank, plan.timeout, origin)


def _store_lost(call: str, error: RuntimeError) -> PeerError:
    return PeerError(f"{call} needs the job's rendezvous store, and has lost it: {error}")
