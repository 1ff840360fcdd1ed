"""Initialises torch.distributed on a world that `commbackend.init` has made."""

import functools
import inspect
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from .._base import torch_internals as internals
from .._group.backend import Backend
from .._group.state import state_of
from .bridge import NAME, Bridge
from .creation import create
from .sharing import OURS, TORCH, declare_devices, default_bridge


def start_torch(world: Backend) -> None:
    """It does nothing if torch is initialised already. No rank waits for another."""
    holders = {OURS}
    if (old := default_bridge()) and state_of(old.backend).health.failure:
        holders |= old.holders or set()
        dist.destroy_process_group()
    if dist.is_initialized():
        return
    if NAME not in dist.Backend.backend_list:  # torch was told not to load its plugins
        dist.Backend.register_backend(NAME, create, extended_api=True, devices=["cpu"])
        declare_devices(world)
    excepthook = sys.excepthook
    dist.init_process_group(
        NAME,
        store=dist.PrefixStore("torch", world.store),
        rank=world.rank,
        world_size=world.size,
        timeout=timedelta(seconds=world.timeout),
        pg_options=world,
    )
    sys.excepthook = excepthook  # torch wraps it once more each time, and never unwraps it
    bridge = default_bridge()
    assert bridge
    bridge.holders = holders
    _admit_torch_init(bridge, holders)


def _admit_torch_init(bridge: Bridge, holders: set[str]) -> None:
    """Lets a program call torch's init after ours, with the result of the other order.

    torch would refuse it as a second init, before any backend is asked. So its function is wrapped,
    for as long as this world lasts.
    """
    original, world = dist.init_process_group, bridge.backend

    @functools.wraps(original)
    def init_process_group(*args: Any, **kwargs: Any) -> None:
        if bridge is default_bridge() and TORCH not in holders:
            given = inspect.signature(original).bind(*args, **kwargs).arguments
            same = (
                str(given.get("backend") or NAME).lower() == NAME
                and given.get("rank", -1) in (-1, world.rank)
                and given.get("world_size", -1) in (-1, world.size)
            )
            if same:
                holders.add(TORCH)
                return
            # With subgroups, meshes and compiled code may hold groups by name.
            if len(internals.c10d_world.pg_map) == 1:
                holders.add(TORCH)
                dist.destroy_process_group()
        original(*args, **kwargs)

    def replace(old: Callable[..., None], new: Callable[..., None]) -> None:
        if dist.init_process_group is old:
            dist.init_process_group = dist.distributed_c10d.init_process_group = new

    replace(original, init_process_group)
    bridge.on_shutdown = functools.partial(replace, init_process_group, original)
