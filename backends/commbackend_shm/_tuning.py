"""Settles a group's options: what users set, and the rest from the caches and the cores."""

from collections.abc import Mapping, Sequence
from typing import Any

from commbackend import Backend, ConfigError
from commbackend.plugin import one_of, parse_count, parse_size

from ._machine import Placement, cores_of, is_crowded

KIB, MIB = 1 << 10, 1 << 20
_LINE = 64
# Reasoned: no machine with spare cores has timed it.
_MOST_DEFAULT_THREADS = 4
_MOST_DEFAULT_STAGING = 32 * MIB  # of all ranks together
# A virtual machine reports the L3 cache of the whole socket, of which its neighbours use most.
# Where it reported 300 MiB, this cap halved the time of a 64 MiB all-gather.
_MOST_DEFAULT_STREAM = 16 * MIB
# Above this, ranks read a summary of each domain's flags. Reasoned from counts of cache lines.
_MOST_FLAT_RANKS = 16
_LEAST_BYTES = {"buffer": 0, "chunk": _LINE, "one_shot": 0, "stream": 0, "lane": _LINE}

OPTION_PARSERS: Mapping[str, Any] = {
    "buffer": parse_size,
    "chunk": parse_size,
    "one_shot": parse_size,
    "stream": parse_size,
    "lane": parse_size,
    "threads": parse_count,
    "domains": parse_count,
    "simd": one_of("baseline", "avx2", "avx512"),
    "route": one_of("auto", "cache", "memory"),
}


def agree(
    group: Backend, placement: Placement, simd_levels: Sequence[str], max_threads: int
) -> tuple[dict[str, Any], bool, float]:
    """The tuning of all ranks, whether they outnumber their cores, and this rank's cores."""
    given, placements = zip(*group.share([dict(group.options), placement]), strict=True)
    options = _common_options(group, given)
    wishes = [each.get("threads") for each in given]
    tuning, crowded = settle(options, wishes, placements)
    tuning["simd"] = options.get("simd", simd_levels[-1])

    threads = tuning["threads"]
    smallest = 2 * threads * group.size * _LINE
    if threads > max_threads:
        raise ConfigError(f"shm option 'threads' can be at most {max_threads}, not {threads}")
    if tuning["buffer"] < group.size * _LINE:
        raise ConfigError(f"shm option 'buffer' must be at least {smallest} bytes for this group")
    for name, least in _LEAST_BYTES.items():
        if not least <= options.get(name, least) < 1 << 48:
            raise ConfigError(f"shm option {name!r} must be from {least} bytes to 256 TiB")
    if tuning["simd"] not in simd_levels:
        raise ConfigError(f"this CPU lacks {tuning['simd']}; it has {', '.join(simd_levels)}")
    return tuning, crowded, cores_of(placements, "all_cpus")[group.rank]


def settle(
    options: Mapping[str, Any], thread_wishes: Sequence[int | None], placements: Sequence[Placement]
) -> tuple[dict[str, Any], bool]:
    size, shares = len(placements), cores_of(placements, "all_cpus")
    crowded = is_crowded(placements)
    # The slowest rank sets the pace, so the others gain nothing from having more threads than it.
    threads = min(
        wish or min(max(int(share) // each["threads_per_core"] // 2, 1), _MOST_DEFAULT_THREADS)
        for wish, share, each in zip(thread_wishes, shares, placements, strict=True)
    )

    # Two buffers and the tensor's own chunks share the L2 cache, so the more peers a buffer holds
    # a chunk for, the smaller each is. Ranks that take turns on a core lose that cache at each
    # switch anyway, and do better with fewer, longer steps. The chunk sizes and the one-shot limit
    # were measured with two ranks. For many ranks only one core's copying was, without the extra
    # rounds of flags that smaller buffers need.
    level2 = placements[0]["level2"]
    chunk = 256 * KIB if crowded else min(max(level2 // 4, 64 * KIB), 256 * KIB)
    wanted = size * chunk if crowded else max(2 * chunk, 256 * KIB)
    buffer = max(
        min(wanted, min(_MOST_DEFAULT_STAGING // size, 8 * MIB) // (2 * threads)), size * 256
    )
    if "buffer" in options:
        buffer = options["buffer"] // (2 * threads)
    elif "chunk" in options:
        buffer = max(buffer, min(size * options["chunk"], 4 * MIB // threads))

    # Every rank reads every tensor in a one-shot, so its limit falls as the group grows. A pair
    # moves no more bytes that way than in two shots.
    one_shot = 64 * KIB if size == 2 else 32 * KIB // size
    domains = [each["domain"] for each in placements]
    neighbours = size if None in domains else max(map(domains.count, domains))
    if "domains" in options:
        numbers = [rank * min(options["domains"], size) // size for rank in range(size)]
    elif size > _MOST_FLAT_RANKS and None not in domains and not crowded:
        numbers = [*map(domains.index, domains)]
    else:
        numbers = []
    tuning = {
        "buffer": buffer,
        "chunk": options.get("chunk", chunk),
        "one_shot": min(options.get("one_shot", one_shot), buffer),
        "stream": options.get(
            "stream", min(placements[0]["level3"] // neighbours, _MOST_DEFAULT_STREAM)
        ),
        "lane": options.get("lane", MIB),
        "threads": threads,
        "route": options.get("route", "auto"),
        "domains": [] if options.get("domains") == 1 else numbers,
    }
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
