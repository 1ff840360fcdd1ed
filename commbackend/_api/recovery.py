"""Builds a working group from the survivors of a failed one. They find each other in the store."""

import json
import logging
import secrets
from collections.abc import Sequence

from torch.distributed import PrefixStore, Store

from .._base.errors import CommTimeoutError, PeerError, name_ranks
from .._base.store import poll, read_present
from .._group.backend import Backend
from .._group.state import GroupState, state_of
from .._ops.primitives import Primitives
from .._runtime.session import process
from .._setup.subgroups import retire, successor
from .._setup.world import make_default
from .world import serve_torch

logger = logging.getLogger("commbackend")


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
        except (PeerError, CommTimeoutError) as error:  # another one has gone, or has stalled
            blamed = tuple(members[rank] if was_world else rank for rank in error.ranks)
            if not blamed:
                raise
            if isinstance(error, CommTimeoutError):
                _log_late(group, blamed, group.timeout)
        else:
            return serve_torch(make_default(survivor)) if process.world is survivor else survivor


def _agree(
    state: GroupState, store: Store, members: Sequence[int], blamed: Sequence[int], timeout: float
) -> tuple[str, list[int]]:
    """Each rank says whom it blames. The first to hear from all the rest decides for everyone.

    It returns a name for the survivors' part of the store, and their global ranks.
    """
    me, liveness = state.group.ranks[state.group.rank], state.origin.liveness.asking(state)
    keys = [f"blames/{rank}" for rank in members]
    store.set(f"blames/{me}", json.dumps(blamed))
    present: list[int] = []
    lost: set[int] = set()

    def all_accounted_for() -> bool:
        blames = dict(zip(members, read_present(store, keys), strict=True))
        lost.update(liveness.gone(members), *filter(None, blames.values()))
        present[:] = [rank for rank in members if blames[rank] is not None and rank not in lost]
        return len(present) == len(set(members) - lost) or store.check(["survivors"])

    poll(all_accounted_for, timeout)
    if me in lost and not store.check(["survivors"]):  # it has no say in who stays
        return "", []
    late = [rank for rank in members if rank not in present and rank not in lost]
    proposal = json.dumps([secrets.token_hex(8), present, late])
    name, survivors, late = json.loads(store.compare_set("survivors", "", proposal))
    if late:
        _log_late(state.group, late, timeout)
    return name, survivors


def _log_late(group: Primitives, ranks: Sequence[int], seconds: float) -> None:
    """No error names these ranks, since `shrink` succeeds without them."""
    text = "shrink of group %r leaves out %s, which did not join within %g s"
    logger.warning(text, group.group_name, name_ranks(ranks), seconds)
