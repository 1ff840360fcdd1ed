"""`commbackend run --wrap`: gives each of torch's groups a companion, for as long as it lives.

The groups stay torch's own, and the job's data never touches us. `interception.py` shows their
calls to the companions.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from .._base import torch_internals as internals
from .._base.store import unprefixed
from .._group.backend import Backend
from .._group.state import Origin
from .._setup import rendezvous
from .._setup.config import for_device
from .._setup.subgroups import new_group
from .._setup.world import build_root, default_spec
from .companion import Companion, companions
from .interception import intercept_calls
from .redirect import redirect


def accompany(group: dist.ProcessGroup, ranks: Sequence[int], seconds: float) -> None:
    """Every member calls it. `ranks` is empty for a group that is part of no other."""
    _follow_torch()
    if group in companions:  # torch hands out a tagged group again
        return
    if ranks and (world := companions.get(dist.group.WORLD)):
        ours = new_group(world.backend, ranks, seconds, None, None, False)
    else:
        ours = _root_for(group, ranks, seconds)
    companions[group] = Companion(group, ours, intercept_calls)


def _root_for(group: dist.ProcessGroup, ranks: Sequence[int], seconds: float) -> Backend:
    store = group.get_group_store()
    place = rendezvous.find(group.rank(), group.size(), None, store, 0)
    origin = Origin(tuple(ranks or range(place.size)), place.local_rank)
    if ranks:
        origin = dataclasses.replace(origin, name=str(list(ranks)))
    elif dist.group.WORLD in (None, group):  # the ranks on other hosts post their status there
        origin = dataclasses.replace(origin, job_store=unprefixed(store))
    return build_root(for_device(default_spec(), "cpu"), place, seconds, origin)


@functools.cache
def _follow_torch() -> None:
    """These make or end groups without the helper in which `commbackend run` sees the others."""
    for name in ("split_group", "shrink_group"):
        if hasattr(c10d, name):
            redirect(getattr(c10d, name), _derive)
    for function in (c10d.destroy_process_group, internals.abort_process_group):
        if function:
            redirect(function, _end)


def _derive(make: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    world = companions.get(dist.group.WORLD)
    group = make(*arguments, **keywords)
    _end_orphans()
    if world and type(group) is dist.ProcessGroup:
        ranks = dist.get_process_group_ranks(group)
        # torch can list the wrong members for a shrunk subgroup, which then stands alone too.
        is_part = group is not dist.group.WORLD and len(ranks) == group.size()
        accompany(group, ranks if is_part else [], world.backend.timeout)
    return group


def _end(end: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
    try:
        end(*arguments, **keywords)
    finally:
        _end_orphans()


def _end_orphans() -> None:
    """Newest first, since a companion can be made from an older one."""
    for group in reversed([*companions]):
        if group not in internals.c10d_world.pg_map:
            companions.pop(group).end()
