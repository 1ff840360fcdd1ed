"""Times hybrid's all-reduce beside flat Gloo's, and counts the bytes that pass between hosts.

The hosts are network namespaces on this machine, so it needs root.
"""

import argparse
import statistics
import time
from collections.abc import Sequence

import torch
from namespaces import Hosts, bytes_sent, make_hosts
from tabulate import tabulate

import commbackend as cb
from commbackend._base.values import parse_count, parse_size
from commbackend.testing._launch import launch

SPECS = ("hybrid", "gloo")


def measure(
    hosts: Hosts, layout: Sequence[int], nbytes: int, rounds: int
) -> dict[str, tuple[float, int]]:
    """On a rank: each backend's median seconds and bytes from this host, taking turns."""
    hosts.enter(layout)
    world = cb.init("gloo", timeout=60)
    groups = {spec: world.new_group(backend=spec) for spec in SPECS}
    samples: dict[str, list[tuple[float, int]]] = {spec: [] for spec in SPECS}
    tensor = torch.empty(max(nbytes // 4, 1))
    for _ in range(rounds + 1):
        for spec, group in groups.items():
            tensor.fill_(world.rank + 1)
            before = bytes_sent()
            world.barrier()
            started = time.perf_counter()
            group.all_reduce(tensor)
            slowest = torch.tensor([time.perf_counter() - started])
            world.all_reduce(slowest, cb.ReduceOp.MAX)
            samples[spec].append((slowest.item(), bytes_sent() - before))
            if not tensor.eq(world.size * (world.size + 1) // 2).all():
                raise AssertionError(f"{spec} gave a wrong sum")
            world.barrier()
    return {
        spec: (
            statistics.median(seconds for seconds, _ in timed),
            statistics.median_low(sent for _, sent in timed),
        )
        for spec, (_warm_up, *timed) in samples.items()
    }


def compare(
    layout: Sequence[int], nbytes: int, rounds: int, rate: str | None = None
) -> dict[str, tuple[float, int]]:
    """Each backend's seconds and bytes between hosts, with rank r on host `layout[r]`."""
    with make_hosts(max(layout) + 1) as hosts:
        if rate:
            hosts.limit(rate)
        arguments = (hosts, layout, nbytes, rounds)
        outcomes = launch(measure, len(layout), arguments, timeout=600, stop_on_failure=True)
    for outcome in outcomes:
        if not outcome.returned:
            raise RuntimeError(f"rank {outcome.rank} failed\n{outcome.traceback}")
    one_per_host = [outcomes[layout.index(host)].value for host in set(layout)]
    return {
        spec: (one_per_host[0][spec][0], sum(host[spec][1] for host in one_per_host))
        for spec in SPECS
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--ranks", type=parse_count, nargs="+", default=[2, 2], help="on each host (default: 2 2)"
    )
    parser.add_argument("--size", type=parse_size, default="16MiB", help="(default: 16MiB)")
    parser.add_argument("--rounds", type=parse_count, default=21, help="(default: 21)")
    parser.add_argument("--rate", help="of each host's link, such as 10gbit (default: no limit)")
    arguments = parser.parse_args()
    layout = [host for host, count in enumerate(arguments.ranks) for _ in range(count)]
    results = compare(layout, arguments.size, arguments.rounds, arguments.rate)
    flat_seconds, flat_bytes = results["gloo"]
    rows = [
        [spec, seconds * 1e3, seconds / flat_seconds, sent, sent / max(flat_bytes, 1)]
        for spec, (seconds, sent) in results.items()
    ]
    headers = ["backend", "ms", "of Gloo's", "bytes between hosts", "of Gloo's"]
    print(tabulate(rows, headers, floatfmt=".3f", intfmt=","))


if __name__ == "__main__":
    main()
