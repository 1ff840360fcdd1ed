"""One world for both APIs.

Whichever `init` comes first makes the world, and serves the other API too. Either API's
`destroy_process_group` then ends it. If the program calls both inits, it lasts until both destroys.
"""

import atexit
import functools
import multiprocessing.util

import torch.distributed as dist

from .._base import torch_internals as internals
from .._group.backend import Backend
from .._group.state import GroupState, state_of, states_in
from .bridge import NAME, Bridge

OURS, TORCH = "commbackend.init", "torch.distributed.init_process_group"


def bridge_of(group: object) -> Bridge | None:
    """The bridge behind one of torch's groups, if any of its devices is ours."""
    if isinstance(bridge := getattr(group, "bridge", None), Bridge):
        return bridge
    for device in internals.devices_of(group) if type(group) is dist.ProcessGroup else ():
        backend = internals.backend_on(group, device)
        bridge = getattr(getattr(backend, "wrapped_pg", backend), "bridge", None)
        if isinstance(bridge, Bridge):
            return bridge
    return None


def default_bridge() -> Bridge | None:
    bridge = bridge_of(dist.group.WORLD)
    return bridge if bridge and bridge.holders is not None else None


def declare_devices(world: Backend) -> None:
    """Before there is a world, torch can only be told which devices there might be.

    ShardedTensor, for one, puts its buffers on any accelerator that is listed.
    """
    dist.Backend.backend_capability[NAME] = [*dict.fromkeys(("cpu", *world.device_types))]


def as_default(bridge: Bridge, holders: set[str]) -> Bridge:
    """Makes it that of torch's default group, on which these inits have been called."""
    bridge.holders = holders
    declare_devices(bridge.backend)
    if state_of(bridge.backend).session.world is bridge.backend:
        end_with_torch(bridge.backend)
    # At exit each group is destroyed once, and that must end the world for both APIs.
    atexit.unregister(_release)
    atexit.register(_release)
    if multiprocessing.parent_process():
        multiprocessing.util.Finalize(None, _release, exitpriority=1)
    return bridge


def end_with_torch(world: Backend) -> None:
    """Makes the world's `destroy_process_group` take account of torch.distributed."""
    state_of(world).on_destroy = functools.partial(_destroy, state_of(world))


def join(bridge: Bridge) -> Backend:
    """`init` in a program whose torch.distributed is on a suitable backend already."""
    assert bridge.holders is not None
    bridge.holders.add(OURS)
    state_of(bridge.backend).session.set_world(bridge.backend)
    return bridge.backend


def _destroy(world: GroupState) -> None:
    session, default = world.session, default_bridge()
    holders = default.holders if default and default.backend is world.group else None
    if session.world is not world.group:
        world.destroy()
    elif holders is not None and len(holders) < 2:
        dist.destroy_process_group()
    else:
        if holders:
            holders.discard(OURS)
        session.set_world(None)
        torchs = [each.backend for each in map(bridge_of, internals.c10d_world.pg_map) if each]
        for state in reversed(states_in(session)):
            if state.group not in torchs:
                state.destroy()


def _release() -> None:
    if (bridge := default_bridge()) and bridge.holders:
        bridge.holders.clear()
