"""Builds a working group from the survivors of a failed one. They find each other in the store."""

import dataclasses
import json

from torch.distributed import PrefixStore, Store

from ._backend import Backend
from ._errors import CommError, PeerError
from ._rendezvous import Rendezvous
from ._selection import build
from ._session import process
from ._store import poll, read_present
from ._world import start_world


def shrink(group: Backend, timeout: float) -> Backend:
    dispatcher, me = group._dispatcher, group.ranks[group.rank]
    if dispatcher.closed:
        dispatcher.raise_if_failed()
    store = PrefixStore("shrink", group.store)
    try:
        survivors = _agree_on_survivors(group, store, timeout)
    except RuntimeError as error:
        raise PeerError(
            f"shrink of group {group.group_name!r} needs the rendezvous store, and its host is "
            "gone. To outlive rank 0, pass init a file:// init_method or a store hosted elsewhere"
        ) from error

    # Async calls that still wait for the lost rank must end now, not when they time out.
    dispatcher.fail(CommError(f"group {group.group_name!r} has been replaced by shrink"))
    session = dispatcher.session
    was_world = session.world is group
    for other in list(session.groups) if was_world else []:
        other._dispatcher.fail(CommError("the world has been replaced by shrink"))
    group.destroy_process_group()
    if me not in survivors:
        text = f"group {group.group_name!r} goes on without rank {me}, which was blamed or late"
        raise PeerError(text, [me])

    rank, origin = survivors.index(me), group._origin
    if was_world:
        place = Rendezvous(store, rank, len(survivors), group.local_rank, session is not process)
        return start_world(origin.spec, place, group.timeout)
    origin = dataclasses.replace(origin, ranks=tuple(survivors))
    return build(origin.spec, store, rank, group.timeout, origin)


def _agree_on_survivors(group: Backend, store: Store, timeout: float) -> list[int]:
    """Each rank says whom it blames. The first to hear from all the rest decides for everyone."""
    keys = [f"blames/{rank}" for rank in group.ranks]
    failure = group._dispatcher.failure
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
