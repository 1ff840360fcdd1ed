"""Who this replica is, under `torch_xla.launch`, under torchrun, or alone."""

import itertools
import os
import traceback
from collections.abc import Callable
from concurrent.futures import Future

import torch
import torch.distributed as dist
import torch_xla
import torch_xla.distributed.xla_backend  # registers xla://
import torch_xla.runtime as xr
from torch_xla._internal import pjrt

from commbackend import Backend, BackendUnavailableError, ConfigError
from commbackend.plugin import Rendezvous

from ._replica_groups import Partition, check_partition, infer_partition

_store_of_threads = dist.HashStore()


def on_cpu() -> bool:
    return bool(xr.device_type() == "CPU")


def rendezvous() -> Rendezvous | None:
    if dist.is_torchelastic_launched() or xr.is_spmd() or xr.world_size() == 1:
        return None
    store = _store_of_threads if xr.process_count() == 1 else next(dist.rendezvous("xla://"))[0]
    threads = xr.addressable_device_count() > 1
    return Rendezvous(store, xr.global_ordinal(), xr.world_size(), xr.local_ordinal(), threads)


def obstacle() -> str | None:
    if xr.is_spmd():
        return "in SPMD mode there are no replicas, and the compiler places the collectives"
    if on_cpu() and (replicas := xr.world_size()) > int(
        os.environ.get("XLA_THREAD_POOL_SIZE") or len(os.sched_getaffinity(0))
    ):
        # A replica holds one of these threads while it waits for the others.
        return f"{replicas} replicas on the CPU need XLA_THREAD_POOL_SIZE={replicas} or more"
    return None


def device() -> torch.device:
    if dist.is_torchelastic_launched() and not torch_xla._XLAC._xla_runtime_is_initialized():
        # torchrun starts the processes, but leaves it to each to claim its chip.
        local_rank, local_size = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
        if local_size > 1:
            pjrt.initialize_multiprocess(local_rank, local_size)
    own: torch.device = torch_xla.device()
    return own


def replica_groups(group: Backend) -> Partition:
    members, given = _find_replicas(group), group.options.get("replica_groups")
    parents = group.parent and group.parent.options.get("replica_groups")
    if given is None or (given == parents and members not in given):  # it was only inherited
        return infer_partition(members, xr.world_size())
    return check_partition(given, members, xr.world_size())


def _find_replicas(group: Backend) -> list[int]:
    """Each member's number in XLA, which need not be its rank."""
    replicas: list[int] = group.share(xr.global_ordinal())
    worlds = group.share(xr.world_size())
    if group.parent is None and group.size == 1 < worlds[0]:
        raise ConfigError(
            f"each of the {worlds[0]} XLA replicas would be a world of one: under "
            "torch_xla.launch, call init('xla'), or set COMMBACKEND=xla"
        )
    if len(set(replicas)) < group.size or min(worlds) < group.size:
        raise BackendUnavailableError(
            f"xla cannot join these {group.size} ranks: XLA sees them as replicas {replicas} in "
            f"worlds of {worlds}, so each would reduce alone. Start them with torch_xla.launch "
            "(on the CPU, with CPU_NUM_DEVICES), and call init('xla') without a rank"
        )
    return replicas


def when_thread_ends(callback: Callable[[BaseException | None], None]) -> None:
    """Where a replica is a thread, its process outlives it, and its peers would wait for it."""
    frames = [frame for frame, _ in traceback.walk_stack(None)]
    for frame, caller in itertools.pairwise(frames):
        # torch_xla.launch runs each replica as a task of a thread pool, and offers no hook.
        if frame.f_globals is vars(pjrt):
            task = getattr(caller.f_locals.get("self"), "future", None)
            if isinstance(task, Future):
                task.add_done_callback(lambda done: callback(done.exception()))
