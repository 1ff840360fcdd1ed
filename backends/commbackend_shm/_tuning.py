"""Settles a group's options: what users set, and the rest from the caches and the cores."""

import collections
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from commbackend import Backend, ConfigError
from commbackend.plugin import one_of, parse_count, parse_size

KIB, MIB = 1 << 10, 1 << 20
_LINE = 64
_MOST_DEFAULT_THREADS = 4
_LEAST_BYTES = {"buffer": 0, "chunk": _LINE, "one_shot": 0, "stream": 0, "lane": _LINE}

OPTION_PARSERS: Mapping[str, Any] = {
    "buffer": parse_size,
    "chunk": parse_size,
    "one_shot": parse_size,
    "stream": parse_size,
    "lane": parse_size,
    "threads": parse_count,
    "simd": one_of("baseline", "avx2", "avx512"),
    "route": one_of("auto", "cache", "memory"),
}


def agree(
    group: Backend, simd_levels: Sequence[str], max_threads: int
) -> tuple[dict[str, Any], bool]:
    """The core's tuning, the same on every rank, and whether the ranks outnumber their cores."""
    own = {
        "options": dict(group.options),
        "cpus": sorted(os.sched_getaffinity(0)),
        "caches": _cache_sizes(),
    }
    members = group.share(own)
    options = _common_options(group, [member["options"] for member in members])
    cores = _core_shares([member["cpus"] for member in members])
    # The slowest rank sets the pace, so the others gain nothing from having more threads than it.
    threads = min(
        member["options"].get("threads", min(max(int(share) // 2, 1), _MOST_DEFAULT_THREADS))
        for member, share in zip(members, cores, strict=True)
    )
    crowded = min(cores) < 0.99
    level2, last_level = members[0]["caches"]
    # Two buffers and the tensor's own chunks share the L2 cache. Ranks that take turns on a core
    # lose it at each switch anyway, and do better with fewer, longer turns.
    chunk = options.get(
        "chunk", 256 * KIB if crowded else min(max(level2 // 4, 64 * KIB), 256 * KIB)
    )
    staging = options.get("buffer", min(2 * threads * max(group.size * chunk, 256 * KIB), 8 * MIB))
    buffer = staging // (2 * threads)
    # Every rank reads every tensor in a one-shot, so its limit falls as the group grows. A pair
    # moves no more bytes that way than in two shots.
    one_shot = 64 * KIB if group.size == 2 else 32 * KIB // group.size
    tuning = {
        "buffer": buffer,
        "chunk": chunk,
        "one_shot": min(options.get("one_shot", one_shot), buffer),
        "stream": options.get("stream", last_level // group.size),
        "lane": options.get("lane", MIB),
        "threads": threads,
        "simd": options.get("simd", simd_levels[-1]),
        "route": options.get("route", "auto"),
    }
    smallest = 2 * threads * group.size * _LINE
    if threads > max_threads:
        raise ConfigError(f"shm option 'threads' can be at most {max_threads}, not {threads}")
    if staging < smallest:
        raise ConfigError(f"shm option 'buffer' must be at least {smallest} bytes for this group")
    for name, least in _LEAST_BYTES.items():
        if not least <= options.get(name, least) < 1 << 48:
            raise ConfigError(f"shm option {name!r} must be from {least} bytes to 256 TiB")
    if tuning["simd"] not in simd_levels:
        raise ConfigError(f"this CPU lacks {tuning['simd']}; it has {', '.join(simd_levels)}")
    return tuning, crowded


def _common_options(group: Backend, given: Sequence[dict[str, Any]]) -> dict[str, Any]:
    shared = [{key: value for key, value in each.items() if key != "threads"} for each in given]
    for rank, options in zip(group.ranks, shared, strict=True):
        if options != shared[0]:
            raise ConfigError(
                f"the shm options of group {group.group_name!r} differ between ranks\n"
                f"  rank {group.ranks[0]}: {shared[0]}\n  rank {rank}: {options}"
            )
    return shared[0]


def _core_shares(affinities: Sequence[Sequence[int]]) -> list[float]:
    """How many cores each rank has, where a core that several may use counts for each in part."""
    users = collections.Counter(cpu for cpus in affinities for cpu in cpus)
    return [round(sum(1 / users[cpu] for cpu in cpus), 6) for cpus in affinities]


def _cache_sizes() -> tuple[int, int]:
    """The L2 and L3 of this rank's first core, or common sizes if Linux hides them."""
    sizes = {}
    for cache in Path(f"/sys/devices/system/cpu/cpu{min(os.sched_getaffinity(0))}/cache").glob(
        "index*/size"
    ):
        sizes[int(cache.with_name("level").read_text())] = parse_size(cache.read_text())
    return sizes.get(2, 512 * KIB), sizes.get(3, 32 * MIB)
