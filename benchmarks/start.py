"""Times `init` and the first all-reduce on many hosts of one rank each, beside torch's Gloo.

The hosts are namespaces on this machine, so it needs root, and they share its cores.
"""

import argparse
import functools
import os
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from tabulate import tabulate

import commbackend as cb
from commbackend._base.values import parse_count
from commbackend._setup.registry import backend_class, backend_names

sys.path.append(str(Path(__file__).parents[1] / "tests" / "network"))
from routed_hosts import routed_hosts  # type: ignore[import-not-found]

TORCH = "torch's Gloo"


def time_start(spec: str, _network: object) -> float:
    """On a rank: the seconds from when every process has loaded its code and reached the store."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    for name in backend_names():
        backend_class(name)
    store = dist.TCPStore("host0", int(os.environ["MASTER_PORT"]), is_master=rank == 0)
    if store.add("ready", 1) == size:
        store.set("go", "")
    store.wait(["go"])
    started = time.perf_counter()
    if spec == TORCH:
        os.environ["GLOO_SOCKET_IFNAME"] = "eth0"  # or it would not connect
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    else:
        cb.init(spec, store=store)
    dist.all_reduce(total := torch.ones(1))
    seconds = time.perf_counter() - started
    if total.item() != size:
        raise AssertionError(f"{spec} gave a wrong sum")
    dist.barrier()
    time.sleep(1 if rank == 0 else 0)  # it hosts the store
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=parse_count, default=32, help="(default: 32)")
    parser.add_argument("--rounds", type=parse_count, default=3, help="(default: 3)")
    arguments = parser.parse_args()
    samples: dict[str, list[float]] = {"auto": [], "gloo": [], TORCH: []}
    with routed_hosts(arguments.hosts) as network:
        for _ in range(arguments.rounds):
            for spec, seconds in samples.items():
                job = functools.partial(time_start, spec)
                seconds.append(max(network.run([*range(arguments.hosts)], job, timeout=600)))
    rows = [[spec, statistics.median(seconds)] for spec, seconds in samples.items()]
    print(tabulate(rows, ["backend", "seconds on the slowest rank"], floatfmt=".2f"))


if __name__ == "__main__":
    main()
