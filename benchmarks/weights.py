"""Times `send_weights` beside a broadcast of the whole model, over a link of limited rate.

The hosts are network namespaces on this machine, so it needs root.
"""

import argparse
import math
import os
import statistics
import time

import torch
from namespaces import Hosts, bytes_sent, make_hosts
from tabulate import tabulate

import commbackend as cb
from commbackend._base.values import parse_count, parse_size
from commbackend.testing._launch import launch

TENSOR_SHAPE = (1024, 4096)
# The share of the elements that change. None stands for one broadcast of a flat copy.
CASES = {"full broadcast": None, "2% changed": 0.02, "all changed": 1.0}


def measure(hosts: Hosts, spec: str, nbytes: int, rounds: int) -> dict[str, tuple[float, int]]:
    """On a rank: each case's median seconds and bytes from this host, taking turns."""
    rank = int(os.environ["RANK"])
    hosts.enter([0, 1])
    os.environ["TORCH_TCPSTORE_TLS_PSK"] = ""  # the namespaces have no way in
    link = cb.open_link("weights", f"{hosts.address(0)}:29600", rank=rank, size=2, backend=spec)
    update = cb.recv_weights if rank else cb.send_weights
    torch.manual_seed(0)
    expected = torch.randn(max(nbytes // 2 // math.prod(TENSOR_SHAPE), 1), *TENSOR_SHAPE).bfloat16()
    flat = torch.zeros_like(expected) if rank else expected
    weights = {f"layer {index}": layer for index, layer in enumerate(flat)}
    update(weights, link)
    samples: dict[str, list[tuple[float, int]]] = {case: [] for case in CASES}
    for _ in range(rounds):
        for case, share in CASES.items():
            if share:
                changed = torch.rand(TENSOR_SHAPE) < share
                expected.view(torch.int16).add_(changed)
            link.barrier()
            before, started = bytes_sent(), time.perf_counter()
            if share:
                update(weights, link)
            else:
                link.broadcast(flat, 0)
            link.barrier()
            samples[case].append((time.perf_counter() - started, bytes_sent() - before))
            if not flat.view(torch.int16).equal(expected.view(torch.int16)):
                raise AssertionError(f"{case} gave other bits")
    if not rank:
        print(f"{flat.nbytes:,} bytes of bfloat16 on {link.get_backend()}")
    return {
        case: (statistics.median(s for s, _ in timed), statistics.median_low(n for _, n in timed))
        for case, timed in samples.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=parse_size, default="256MiB", help="(default: 256MiB)")
    parser.add_argument("--rounds", type=parse_count, default=3, help="(default: 3)")
    parser.add_argument("--rate", default="1gbit", help="of each host's link (default: 1gbit)")
    parser.add_argument("--backend", default="auto", help="(default: auto)")
    arguments = parser.parse_args()
    with make_hosts(2) as hosts:
        hosts.limit(arguments.rate)
        settings = (hosts, arguments.backend, arguments.size, arguments.rounds)
        outcomes = launch(measure, 2, settings, timeout=600, stop_on_failure=True)
    for outcome in outcomes:
        if not outcome.returned:
            raise RuntimeError(f"rank {outcome.rank} failed\n{outcome.traceback}")
    results = outcomes[0].value
    full_seconds, full_bytes = results["full broadcast"]
    rows = [
        [case, seconds, seconds / full_seconds, sent, sent / full_bytes]
        for case, (seconds, sent) in results.items()
    ]
    headers = ["case", "seconds", "of the broadcast's", "bytes sent", "of the broadcast's"]
    print(tabulate(rows, headers, floatfmt=".3f", intfmt=","))


if __name__ == "__main__":
    main()
