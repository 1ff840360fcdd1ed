"""Builds a working group from the survivors of a failed one. They find each other in the store."""

import json
import secrets
from collections.abc import Sequence

from torch.distributed import PrefixStore, Store

from .._base.errors import PeerError
from .._base.store import poll, read_present
from .._group.backend import Backend
from .._group.state import GroupState, state_of
from .._runtime.session import process
from .._setup.subgroups import retire, successor
from .world import serve_torch


def shrink(group: Backend, timeout: float) -> Backend:
    state, me = state_of(group), group.ranks[group.rank]
    if state.health.closed:
        state.health.raise_if_failed()
    was_world = state.session.world is group
    failure = state.health.failure or state.health.detector.first_cause()
    members: Sequence[int] = group.ranks
    store, blamed = group.store, failure.ranks if failure else ()
    while True:
        try:
            name, members = _agree(state, PrefixStore("shrink", store), members, blamed, timeout)
        except RuntimeError as error:
            raise PeerError(
                f"shrink of group {group.group_name!r} needs the rendezvous store, and its host is "
                "gone. To outlive rank 0, pass init a file:// init_method or a store hosted "
                "elsewhere"
            ) from error
        if not state.health.closed:
            retire(state, "shrink", GroupState.end)
        if me not in members:
            text = f"group {group.group_name!r} goes on without rank {me}, which was blamed or late"
            raise PeerError(text, [me])
        # Not under the old group's keys, which would grow longer with every shrink.
        store = PrefixStore(name, state.origin.job_store or group.store)
        try:
            survivor = successor(state, store, members, was_world)
        except PeerError as error:  # another one has gone
            blamed = tuple(members[rank] if was_world else rank for rank in error.ranks)
            if not blamed:
                raise
        else:
            return serve_torch(survivor) if process.world is survivor else survivor


def _agree(
    state: GroupState, store: Store, members: Sequence[int], blamed: Sequence[int], timeout: float
) -> tuple[str, list[int]]:
    """Each rank says whom it blames. The first to hear from all the rest decides for everyone.

    It returns a name for the survivors' part of the store, and their global ranks.
    """
    me, lookout = state.group.ranks[state.group.rank], state.origin.lookout.asking(state)
    keys = [f"blames/{rank}" for rank in members]
    store.set(f"blames/{me}", json.dumps(blamed))
    present: list[int] = []
    lost: set[int] = set()

    def all_accounted_for() -> bool:
        blames = dict(zip(members, read_present(store, keys), strict=True))
        lost.update(lookout.gone(members), *filter(None, blames.values()))
        present[:] = [rank for rank in members if blames[rank] is not None and rank not in lost]
        return len(present) == len(set(members) - lost) or store.check(["survivors"])

    poll(all_accounted_for, timeout)
    if me in lost and not store.check(["survivors"]):  # it has no say in who stays
        return "", []
    proposal = json.dumps([secrets.token_hex(8), present])
    name, survivors = json.loads(store.compare_set("survivors", "", proposal))
    return name, survivors
