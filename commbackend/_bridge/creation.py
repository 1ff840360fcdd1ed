"""What torch calls to make a group of the backend "commbackend"."""

from typing import Any

import torch.distributed as dist

from .. import _rendezvous, _world
from .._backend import Backend
from .._group import Origin
from .._selection import build, check_spec
from .._session import current, end_groups_with_worker_process
from . import patches
from .group import BridgeGroup
from .sharing import OURS, TORCH, DefaultGroup, default_group, release_at_exit


def create(request: Any, pg_options: Any) -> BridgeGroup:
    """Only the members call this. `init` passes its world as `pg_options`."""
    patches.install()
    if request.global_ranks_in_group:
        return BridgeGroup(_subgroup(request), request.store)
    release_at_exit()
    if isinstance(pg_options, Backend):
        return DefaultGroup(pg_options, request.store, {OURS})
    world = current.session.world
    if world and world._dispatcher.failure:  # torch's abort forgets a group without destroying it
        world.destroy_process_group()
        world = None
    if world is None:
        spec = _world.default_spec()
        world = _world.build_world(spec, _place(request), _timeout(request, spec))
        return DefaultGroup(world, request.store, {TORCH})
    if (world.rank, world.size) == (request.group_rank, request.group_size):
        return DefaultGroup(world, request.store, {OURS, TORCH})
    return DefaultGroup(_apart(request, range(request.group_size)), request.store, {TORCH})


def _subgroup(request: Any) -> Backend:
    ranks, default = request.global_ranks_in_group, default_group()
    if default is None:
        return _apart(request, ranks)
    return default.backend.new_group(ranks, _own_timeout(request), sort_ranks=False)


def _apart(request: Any, ranks: Any) -> Backend:
    """A group that belongs to no world of ours."""
    spec, place = _world.default_spec(), _place(request)
    origin = Origin(tuple(ranks), place.local_rank, str(list(ranks)))
    store = _rendezvous.fresh_namespace(place)
    end_groups_with_worker_process()
    return build(spec, store, place.rank, _timeout(request, spec), origin)


def _place(request: Any) -> _rendezvous.Rendezvous:
    return _rendezvous.find(request.group_rank, request.group_size, None, request.store, 0)


def _own_timeout(request: Any) -> float | None:
    """torch fills in its default, which must not override the config string's or the parent's."""
    given = request.timeout != dist.constants.default_pg_timeout
    return request.timeout.total_seconds() if given else None


def _timeout(request: Any, spec: str) -> float:
    default: float = check_spec(spec).get("timeout", request.timeout.total_seconds())
    return _own_timeout(request) or default
