"""Times what a recording adds to a small call and to a DDP step, and how long it takes to read."""

import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from script import count, new_parser, run
from tabulate import tabulate
from torch import nn

import commbackend as cb
from commbackend._cli.bench import planning
from commbackend._cli.bench.timing import pinned
from commbackend.testing import run_ranks


def ddp_step() -> Callable[[], object]:
    """Eight layers of 1024 by 1024 on a batch of 32: much to send, and little to compute."""
    layers = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(8)))
    model = nn.parallel.DistributedDataParallel(layers, gradient_as_bucket_view=True)
    batch = torch.randn(32, 1024)

    def step() -> None:
        model.zero_grad(set_to_none=False)
        model(batch).sum().backward()

    return step


def median_seconds(action: Callable[[], object], times: int) -> float:
    samples = []
    for _ in range(times):
        start = time.perf_counter()
        action()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def measure(folder: Path, rounds: int) -> list[list[object]]:
    """Recording and not recording take turns, as the machine's speed drifts."""
    torch.set_flush_denormal(True)
    tensor = torch.zeros(2)
    workloads = {
        "an all-reduce of 8 bytes": (lambda: cb.all_reduce(tensor), 3000),
        "a DDP step": (ddp_step(), 9),
    }
    rows: list[list[object]] = []
    for name, (action, times) in workloads.items():
        pairs = []
        with pinned(cb.get_backend(), cb.get_rank(), cb.get_world_size()):
            for number in range(rounds):
                plain = median_seconds(action, times)
                cb.recorder.record(folder / f"{name} {number}")
                pairs.append((plain, median_seconds(action, times)))
                cb.recorder.stop()
        plain = statistics.median(before for before, _ in pairs)
        added = statistics.median(after - before for before, after in pairs)
        rows.append([name, plain * 1e6, added * 1e6, f"{added / plain:.1%}"])
    return rows


def record_calls(folder: Path, calls: int) -> None:
    cb.recorder.record(folder)
    tensor = torch.zeros(2)
    for _ in range(calls):
        cb.all_reduce(tensor)


def time_command(*words: str | Path) -> list[object]:
    """Its peak is the largest of all the commands so far, so the smaller ones come first."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "commbackend", *map(str, words)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    return [words[0], time.perf_counter() - start, peak / 1024]


def main() -> None:
    parser = new_parser(__doc__, "shm")
    parser.add_argument("--rounds", type=count, default=9, help="default: 9")
    parser.add_argument("--read", type=count, metavar="CALLS", help="time diff and report instead")
    arguments = parser.parse_args()
    for spec in planning.backend_specs(arguments.backends):
        with tempfile.TemporaryDirectory() as name:
            folder, ranks = Path(name), arguments.ranks
            if arguments.read:
                run_ranks(record_calls, ranks, spec, args=(folder, arguments.read // ranks))
                rows = [time_command("diff", folder, folder), time_command("report", folder)]
                headers = [f"{arguments.read:,} calls", "time (s)", "peak memory (MiB)"]
            else:
                rows = run_ranks(measure, ranks, spec, args=(folder, arguments.rounds))[0]
                headers = [f"{ranks} ranks on {spec}", "plain (us)", "adds (us)", "share"]
        print(tabulate(rows, headers, floatfmt=",.1f"))


if __name__ == "__main__":
    run(main)
