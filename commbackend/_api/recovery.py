"""Builds a working group from the survivors of a failed one. They find each other in the store."""

import json

from torch.distributed import PrefixStore, Store

from .._base.errors import PeerError
from .._base.store import poll, read_present
from .._group.backend import Backend
from .._group.state import GroupState, state_of
from .._runtime.session import process
from .._setup.subgroups import rebuild
from .world import serve_torch


def shrink(group: Backend, timeout: float) -> Backend:
    state, me = state_of(group), group.ranks[group.rank]
    if state.health.closed:
        state.health.raise_if_failed()
    store = PrefixStore("shrink", group.store)
    try:
        survivors = _agree_on_survivors(group, store, timeout)
    except RuntimeError as error:
        raise PeerError(
            f"shrink of group {group.group_name!r} needs the rendezvous store, and its host is "
            "gone. To outlive rank 0, pass init a file:// init_method or a store hosted elsewhere"
        ) from error

    survivor = rebuild(group, store, survivors, GroupState.end)
    if survivor is None:
        text = f"group {group.group_name!r} goes on without rank {me}, which was blamed or late"
        raise PeerError(text, [me])
    return serve_torch(survivor) if process.world is survivor else survivor


def _agree_on_survivors(group: Backend, store: Store, timeout: float) -> list[int]:
    """Each rank says whom it blames. The first to hear from all the rest decides for everyone."""
    keys = [f"blames/{rank}" for rank in group.ranks]
    failure = state_of(group).health.failure
    store.set(keys[group.rank], json.dumps(failure.ranks if failure else []))
    present: list[int] = []

    def all_accounted_for() -> bool:
        blames = dict(zip(group.ranks, read_present(store, keys), strict=True))
        lost = {group.ranks[rank] for rank in group.dead_ranks()}.union(
            *filter(None, blames.values())
        )
        present[:] = [rank for rank in group.ranks if blames[rank] is not None and rank not in lost]
        return len(present) == len(set(group.ranks) - lost) or store.check(["survivors"])

    poll(all_accounted_for, timeout)
    survivors: list[int] = json.loads(store.compare_set("survivors", "", json.dumps(present)))
    return survivors
