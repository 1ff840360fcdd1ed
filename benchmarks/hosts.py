"""Times hybrid beside torch's Gloo, and counts the bytes that pass between the hosts.

Both are called through torch.distributed, and every result is checked. The hosts are network
namespaces on this machine, so it needs root.
"""

import argparse
import os
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from compare_rank import Distributed, measure
from namespaces import Hosts, bytes_sent, make_hosts
from tabulate import tabulate

from commbackend._base.values import parse_count, parse_size
from commbackend._cli.bench.timing import Method, Timer
from commbackend.testing._launch import launch

GLOO = "torch's Gloo"
# They have no size, so they are timed once.
_UNSIZED = ("barrier", "all_gather_object")

#: A call form, and the bytes of its largest tensor.
Case = tuple[str, int]


class Result(NamedTuple):
    seconds: float
    #: What one call sends between the hosts, with the headers of TCP and below.
    sent: int


def run_rank(
    hosts: Hosts, layout: Sequence[int], spec: str, cases: Sequence[Case], method: Method
) -> list[Result]:
    """The bytes are those that leave this rank's host."""
    hosts.enter(layout)
    if spec != GLOO:
        os.environ["COMMBACKEND"] = spec
    dist.init_process_group("gloo" if spec == GLOO else "commbackend")
    world, results = Distributed(dist), []

    def slowest(own: float) -> float:
        dist.all_reduce(seconds := torch.tensor([own]), dist.ReduceOp.MAX)
        return seconds.item()

    for form, size in cases:
        case = {"collective": form, "bytes": size, "count": size // 4 // world.size}
        timer = _CountingTimer(Timer(method, world.barrier, slowest))
        seconds, wrong = measure(world, timer, case)
        if wrong:
            raise AssertionError(f"{form} of {size} bytes gave a wrong result on {spec}")
        results.append(Result(seconds, timer.sent))
    dist.destroy_process_group()
    return results


class _CountingTimer:
    """Makes one more call, between two readings of the interface's counter."""

    def __init__(self, timer: Timer) -> None:
        self._timer, self.sent = timer, 0

    def seconds_per_call(self, function, arguments, size, rewrite) -> float:  # type: ignore[no-untyped-def]
        seconds = self._timer.seconds_per_call(function, arguments, size, rewrite)
        before = bytes_sent()
        self._timer.barrier()
        function(*arguments)
        self._timer.barrier()
        self.sent = bytes_sent() - before
        return seconds


def run_job(
    layout: Sequence[int], spec: str, cases: Sequence[Case], method: Method, rate: str | None = None
) -> list[Result]:
    """With rank r on host `layout[r]`."""
    with make_hosts(max(layout) + 1) as hosts:
        if rate:
            hosts.limit(rate)
        arguments = (hosts, layout, spec, cases, method)
        outcomes = launch(run_rank, len(layout), arguments, timeout=1800, stop_on_failure=True)
    for outcome in outcomes:
        if not outcome.returned:
            raise RuntimeError(f"rank {outcome.rank} failed\n{outcome.traceback}")
    by_host = [outcomes[layout.index(host)].value for host in set(layout)]
    return [
        Result(case[0].seconds, sum(host.sent for host in case))
        for case in zip(*by_host, strict=True)
    ]


def medians(rounds: Sequence[Sequence[Result]]) -> list[Result]:
    """For each case, the round with the median time."""
    return [sorted(case)[len(case) // 2] for case in zip(*rounds, strict=True)]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--ranks", type=parse_count, nargs="+", default=[2, 2], help="on each host (default: 2 2)")
    add("--backends", nargs="+", default=["hybrid"], help="config strings (default: hybrid)")
    add("--forms", nargs="+", help="such as all_reduce (default: all)")
    add(
        "--sizes",
        type=parse_size,
        nargs="+",
        default=[64, 1 << 20, 16 << 20],
        help="(default: 64 1MiB 16MiB)",
    )
    add("--batches", type=parse_count, default=5, help="of which the median counts (default: 5)")
    add("--rounds", type=parse_count, default=3, help="of the backends in turn (default: 3)")
    add("--rate", help="of each host's link, such as 1gbit (default: no limit)")
    arguments = parser.parse_args()
    known = all_forms()
    if unknown := set(arguments.forms or ()) - set(known):
        parser.error(f"no such form: {', '.join(sorted(unknown))}. There are {', '.join(known)}")
    arguments.forms = arguments.forms or known
    unit = 4 * sum(arguments.ranks)
    arguments.sizes = [max(size // unit, 1) * unit for size in arguments.sizes]
    return arguments


def all_forms() -> list[str]:
    dist.init_process_group("commbackend", store=dist.HashStore(), rank=0, world_size=1)
    forms = [*Distributed(dist).calls(torch.empty(1), torch.empty(1))]
    dist.destroy_process_group()
    return forms


def main() -> None:
    arguments = parse_arguments()
    layout = [host for host, count in enumerate(arguments.ranks) for _ in range(count)]
    cases = [
        (form, size)
        for form in arguments.forms
        for size in ([0] if form in _UNSIZED else arguments.sizes)
    ]
    method = Method(warmup=1, batches=arguments.batches)
    specs = [GLOO, *arguments.backends]
    rounds = [
        {spec: run_job(layout, spec, cases, method, arguments.rate) for spec in specs}
        for _ in range(arguments.rounds)
    ]
    gloo = medians([each[GLOO] for each in rounds])
    for spec in arguments.backends:
        ours = medians([each[spec] for each in rounds])
        leads = [theirs.seconds / own.seconds for own, theirs in zip(ours, gloo, strict=True)]
        rows = [
            [
                *case,
                own.seconds * 1e6,
                theirs.seconds * 1e6,
                lead,
                own.sent / 1e6,
                theirs.sent / 1e6,
            ]
            for case, own, theirs, lead in zip(cases, ours, gloo, leads, strict=True)
        ]
        headers = ["form", "bytes", f"{spec}, µs", "Gloo, µs", "lead", "MB sent", "Gloo, MB sent"]
        print(tabulate(rows, headers, floatfmt=("", "", ",.0f", ",.0f", ".2f", ".1f", ".1f")))
        mean = statistics.geometric_mean(leads)
        print(f"{spec} leads by {mean:.2f} in geometric mean, and {min(leads):.2f} at worst\n")


if __name__ == "__main__":
    main()
