"""The `Backend` that a torch process group means when it is passed as `group=`."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, cast

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from .._group.backend import Backend
from .._group.state import Origin
from .._setup.subgroups import NonMember
from .sharing import bridge_of

_lazy_groups: "weakref.WeakKeyDictionary[dist.ProcessGroup, _LazyGroup]" = (
    weakref.WeakKeyDictionary()
)


def backend_of(group: Any, world: Callable[[], Backend]) -> Backend:
    if bridge := bridge_of(group):
        return bridge.backend
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError("group can be a mesh of one dim only; pick it, as in mesh['tp']")
        return backend_of(group.get_group(), world)
    if isinstance(group, dist.ProcessGroup):
        return _ours_beside(group, world())
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        parent = world()
        origin = Origin((), parent.local_rank, "torch's group", parent=parent)
        return NonMember(parent.store, -1, -1, parent.timeout, _origin=origin)
    raise TypeError(f"group must come from init or new_group, ours or torch's, unlike {group!r}")


def _ours_beside(group: dist.ProcessGroup, world: Backend) -> Backend:
    if (world.rank, world.size) != (dist.get_rank(), dist.get_world_size()):
        raise ValueError("torch's groups have other ranks than the world that init was given")
    if group is dist.group.WORLD:
        return world
    if group not in _lazy_groups or _lazy_groups[group].parent is not world:
        _lazy_groups[group] = _LazyGroup(group, world)
    lazy = _lazy_groups[group]
    return vars(lazy).get("connected", cast(Backend, lazy))  # type: ignore[no-any-return]


class _LazyGroup:
    """Our group on the ranks of one that is not ours. They meet when they first communicate."""

    get_rank, get_world_size = Backend.get_rank, Backend.get_world_size
    get_global_rank, get_group_rank = Backend.get_global_rank, Backend.get_group_rank

    def __init__(self, group: dist.ProcessGroup, parent: Backend) -> None:
        self.parent, self.ranks = parent, tuple(dist.get_process_group_ranks(group))
        self.rank, self.size = group.rank(), group.size()
        self.group_name = str(list(self.ranks))

    @functools.cached_property
    def connected(self) -> Backend:
        return self.parent.new_group(self.ranks, sort_ranks=False)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.connected, name)
