"""One world for both APIs.

Whichever `init` comes first makes the world, and serves the other API too. Either API's
`destroy_process_group` then ends it. If the program calls both inits, it lasts until both destroys.
"""

import atexit
import functools
import inspect
import multiprocessing.util
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import PrefixStore
from torch.distributed import distributed_c10d as c10d

from .._backend import Backend
from .._primitives import NO_SHORTCUTS
from . import patches
from .group import NAME, BridgeGroup

OURS, TORCH = "commbackend.init", "torch.distributed.init_process_group"


class DefaultGroup(BridgeGroup):
    """torch's default group."""

    def __init__(self, backend: Backend, store: dist.Store, holders: set[str]) -> None:
        super().__init__(backend, store)
        #: The inits that the program has called on this backend, and not undone yet.
        self.holders = holders
        self.undo_patch: Callable[[], None] = lambda: None

    def shutdown(self) -> None:
        self.undo_patch()
        if len(self.holders) < 2:
            self.backend._destroy()


def default_group() -> DefaultGroup | None:
    group = dist.group.WORLD
    return group if isinstance(group, DefaultGroup) else None


def start_torch(world: Backend) -> None:
    """Initialises torch.distributed on `world`, unless it is already. No rank waits for another."""
    holders = {OURS}
    if (old := default_group()) and old.backend._dispatcher.failure:
        holders |= old.holders
        dist.destroy_process_group()
    if dist.is_initialized():
        return
    if NAME not in dist.Backend.backend_list:  # torch was told not to load its plugins
        from .creation import create

        dist.Backend.register_backend(NAME, create, extended_api=True, devices=["cpu", "cuda"])
    excepthook = sys.excepthook
    dist.init_process_group(
        NAME,
        store=PrefixStore("torch", world.store),
        rank=world.rank,
        world_size=world.size,
        timeout=timedelta(seconds=min(world.timeout, 1e9)),
        pg_options=world,
    )
    sys.excepthook = excepthook  # torch wraps it once more each time, and never unwraps it
    group = default_group()
    assert group
    group.holders = holders
    _admit_torch_init(group)


def end_with_torch(world: Backend) -> None:
    """Makes the world's `destroy_process_group` take account of torch.distributed."""
    world._on_destroy = functools.partial(_destroy, world)


def join(group: DefaultGroup) -> Backend:
    """`init` in a program whose torch.distributed is on a suitable backend already."""
    group.holders.add(OURS)
    session = group.backend._dispatcher.session
    session.world = group.backend
    session.refresh()
    return group.backend


def _destroy(world: Backend) -> None:
    session, default = world._dispatcher.session, default_group()
    shared = default if default and default.backend is world else None
    if session.world is not world:
        world._destroy()
    elif shared and len(shared.holders) < 2:
        dist.destroy_process_group()
    else:
        if shared:
            shared.holders.discard(OURS)
        session.world, session.shortcuts = None, NO_SHORTCUTS
        torchs = [group.backend for group in c10d._world.pg_map if isinstance(group, BridgeGroup)]
        for group in reversed(session.groups[:]):
            if group not in torchs:
                group._destroy()


def _admit_torch_init(group: DefaultGroup) -> None:
    """Lets a program call torch's init after ours, with the result of the other order."""
    original = dist.init_process_group

    @functools.wraps(original)
    def init_process_group(*args: Any, **kwargs: Any) -> None:
        if group is default_group() and TORCH not in group.holders:
            given = inspect.signature(original).bind(*args, **kwargs).arguments
            world = group.backend
            same = (
                str(given.get("backend") or NAME).lower() == NAME
                and given.get("rank", -1) in (-1, world.rank)
                and given.get("world_size", -1) in (-1, world.size)
            )
            if same:
                group.holders.add(TORCH)
                return
            if len(c10d._world.pg_map) == 1:  # else meshes and compiled code hold groups by name
                group.holders.add(TORCH)
                dist.destroy_process_group()
        original(*args, **kwargs)

    def undo() -> None:
        if dist.init_process_group is init_process_group:
            patches.replace("init_process_group", original)

    patches.replace("init_process_group", init_process_group)
    group.undo_patch = undo


def release_at_exit() -> None:
    """At exit each group is destroyed once, and that must end the world for both APIs."""
    atexit.unregister(_release)
    atexit.register(_release)
    if multiprocessing.parent_process():
        multiprocessing.util.Finalize(None, _release, exitpriority=1)


def _release() -> None:
    if group := default_group():
        group.holders.clear()
