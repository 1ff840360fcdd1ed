"""What torch calls to make a group of the backend "commbackend"."""

import dataclasses
import functools
import os
import uuid
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from .._base import torch_internals as internals
from .._group.backend import Backend, default_world
from .._group.state import Origin, state_of
from .._setup import rendezvous
from .._setup.config import for_device
from .._setup.selection import check_spec
from .._setup.subgroups import new_group
from .._setup.world import build_root, build_world, default_spec
from .bridge import NAME, Bridge
from .callers import given_device_id
from .redirect import redirect
from .sharing import OURS, TORCH, as_default, default_bridge

# With any of these set, torch checks or records calls in its dispatcher, so all must pass there.
_TORCH_WATCHES = ("TORCH_DIST_NAN_CHECK", "TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")


def create(request: Any, pg_options: Any) -> Any:
    """Only the members call this. `init` passes its world as `pg_options`."""
    if not internals.HAS_WHOLE_BACKENDS:
        _keep_others_from_splitting_ours()
    # These classes derive from torch's own, which differ by release.
    if not internals.HAS_PYTHON_BACKENDS:
        from .legacy import LegacyGroup

        return LegacyGroup(_connect(request, pg_options, None, given_device_id()), request.store)
    from .backend import TorchBackend
    from .group import DirectGroup

    torchs = request.process_group
    # `init` must not use the store any more: rank 0 may host it, and may have left already.
    device = None if isinstance(pg_options, Backend) else _own_device(request)
    bridge = _connect(request, pg_options, device, torchs.bound_device_id)
    watched = any(os.environ.get(name, "0") not in ("", "0") for name in _TORCH_WATCHES)
    watched |= dist.get_debug_level() == dist.DebugLevel.DETAIL
    watched &= internals.HAS_WHOLE_BACKENDS
    # torch's own group has one backend for all devices, so it could not tell an accelerator's
    # batches, which must be grouped, from the CPU's.
    if device or (watched and bridge.backend.device_types == ("cpu",)):
        return TorchBackend(bridge, device or "cpu")
    group = DirectGroup(bridge, torchs.get_group_store())
    if watched:
        group.go_torchs_way()
    return group


@functools.cache
def _keep_others_from_splitting_ours() -> None:
    """Before 2.16, torch offers a bound world's backend to any new group's, and NCCL's raises."""

    def split_source(original: Any, world: Any, *arguments: Any) -> Any:
        source = original(world, *arguments)
        return None if source is not None and source.name() == NAME else source

    if internals.split_source:
        redirect(internals.split_source, split_source)


def _own_device(request: Any) -> str | None:
    """The device that is ours in a group such as "cpu:commbackend,cuda:nccl"; None if all are."""
    torchs, key = request.process_group, f"commbackend-{uuid.uuid4()}"
    # torch says which device it asks for only in the prefix of the store.
    request.store.set(key, "")
    kinds = ("cpu", "cuda", "xpu", "xla")
    device = next(
        (kind for kind in kinds if torchs.get_group_store().check([f"{kind}//{key}"])), "cpu"
    )
    request.store.delete_key(key)
    alone = internals.backend_name_of(torchs) == "custom" and not internals.devices_of(torchs)
    return None if alone and device == "cpu" else device


def _connect(
    request: Any, pg_options: Any, device: str | None, bound: torch.device | None
) -> Bridge:
    if isinstance(pg_options, Backend):
        return as_default(_adopt(pg_options, request.group_id), {OURS})
    ranks, default = request.global_ranks_in_group, default_bridge()
    given = {"device_id": bound, "pg_options": pg_options, "group_name": request.group_id}
    options = {name: value for name, value in given.items() if value is not None}
    spec = state_of(default.backend).origin.spec if ranks and default else default_spec()
    spec = for_device(spec, device) if device else spec
    timeout = _timeout(request, spec)
    if ranks and default:
        return Bridge(new_group(default.backend, ranks, timeout, spec, None, False, options))

    place = rendezvous.find(request.group_rank, request.group_size, None, request.store, 0)
    members: Sequence[int] = ranks or range(place.size)
    origin = Origin(tuple(members), place.local_rank, device_options=options)
    apart = dataclasses.replace(origin, name=str(list(members)))
    if ranks or not _is_default_group(request):
        return Bridge(build_root(spec, place, timeout, apart))
    world = default_world()
    if world and state_of(world).health.failure:  # torch's abort forgets a group, and leaves it
        world.destroy_process_group()
        world = None
    if world is None:
        return as_default(Bridge(build_world(spec, place, timeout, origin)), {TORCH})
    if (world.rank, world.size) == (place.rank, place.size):
        return as_default(_adopt(world, request.group_id), {OURS, TORCH})
    return as_default(Bridge(build_root(spec, place, timeout, apart)), {TORCH})


def _adopt(world: Backend, name: str) -> Bridge:
    """For a world that `init` has made. Its accelerator learns torch's name for the group."""
    for transport in state_of(world).engines:
        if isinstance(transport, Backend) and transport.async_mode == "stream":
            transport.options = {**transport.options, "group_name": name}
    return Bridge(world)


def _is_default_group(request: Any) -> bool:
    """Trainers make stand-alone groups with torch's own helper, and give those a name."""
    described = getattr(request, "group_desc", None) == "default_pg"
    return not dist.is_initialized() and (described or request.group_id.isdecimal())


def _timeout(request: Any, spec: str) -> float:
    """torch fills in its default, which must not override the config string's."""
    seconds: float = request.timeout.total_seconds()
    is_default = request.timeout == dist.constants.default_pg_timeout
    return check_spec(spec).get("timeout", seconds) if is_default else seconds
