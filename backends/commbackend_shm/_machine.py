"""What a rank can use of its host: cores, the caches that they share, and its cgroup's quota."""

import collections
import ctypes
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal, TypedDict

from commbackend._base import torch_internals as internals
from commbackend.plugin import parse_size

_CPUS = Path("/sys/devices/system/cpu")


class Placement(TypedDict):
    #: Where the calling thread may run, and where the rank's other threads may.
    cpus: list[int]
    all_cpus: list[int]
    threads_per_core: int
    #: Its cgroup's identity and that cgroup's quota, in cores.
    quota: Sequence[float] | None
    level2: int
    level3: int
    #: The L3 slice and NUMA node that hold all of `cpus`, if one does.
    domain: str | None


def own_placement(quota: Sequence[float] | None) -> Placement:
    cpus = os.sched_getaffinity(0)
    return place(cpus, cpus | _openmp_cpus(), quota)


def place(
    cpus: set[int], all_cpus: set[int], quota: Sequence[float] | None, root: Path = _CPUS
) -> Placement:
    """Reads sysfs, and takes common sizes for the caches if Linux hides them."""
    first = root / f"cpu{min(cpus)}"
    caches = {_read(cache / "level"): cache for cache in first.glob("cache/index*")}
    sizes = {level: _read(cache / "size") for level, cache in caches.items()}
    node = next(first.glob("node[0-9]*"), None)
    sharers = [_read(caches["3"] / "shared_cpu_list") if "3" in caches else ""]
    sharers += [_read(node / "cpulist")] if node else []
    known = [text for text in sharers if text]
    within = known and all(cpus <= _parse_cpus(text) for text in known)
    return {
        "cpus": sorted(cpus),
        "all_cpus": sorted(all_cpus),
        "threads_per_core": len(
            _parse_cpus(_read(first / "topology/thread_siblings_list")) & all_cpus
        )
        or 1,
        "quota": quota,
        "level2": parse_size(sizes.get("2") or "512K"),
        "level3": parse_size(sizes.get("3") or "32M"),
        "domain": " ".join(known) if within else None,
    }


def core_shares(
    affinities: Sequence[Iterable[int]], quotas: Sequence[Sequence[float] | None]
) -> list[float]:
    """How many cores each rank has, where a core or a quota that several use counts in part."""
    users = collections.Counter(cpu for cpus in affinities for cpu in cpus)
    tenants = collections.Counter(quota[0] for quota in quotas if quota)
    shares = [sum(1 / users[cpu] for cpu in cpus) for cpus in affinities]
    return [
        round(min(share, quota[1] / tenants[quota[0]]) if quota else share, 6)
        for share, quota in zip(shares, quotas, strict=True)
    ]


def cores_of(placements: Sequence[Placement], cpus: Literal["cpus", "all_cpus"]) -> list[float]:
    return core_shares([each[cpus] for each in placements], [each["quota"] for each in placements])


def is_crowded(placements: Sequence[Placement]) -> bool:
    """Whether these ranks of one host outnumber their cores."""
    return min(cores_of(placements, "cpus")) < 0.99


def kernel_id() -> str:
    """Equal in all processes on one running kernel. Empty if Linux hides it."""
    return _read(Path("/proc/sys/kernel/random/boot_id"))


def _openmp_cpus() -> set[int]:
    """Under OMP_PROC_BIND, torch's OpenMP has bound this thread to the first of its places."""
    cpus: set[int] = set()
    try:
        runtime = internals.library()
        for index in range(runtime.omp_get_num_places() if runtime.omp_get_proc_bind() else 0):
            ids = (ctypes.c_int * runtime.omp_get_place_num_procs(index))()
            runtime.omp_get_place_proc_ids(index, ids)
            cpus.update(ids)
    except (OSError, AttributeError):  # a build without OpenMP
        pass
    return cpus


def _parse_cpus(text: str) -> set[int]:
    """From Linux's form, such as '0-3,8'."""
    runs = [run.split("-") for run in text.split(",") if run]
    return {cpu for run in runs for cpu in range(int(run[0]), int(run[-1]) + 1)}


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
