"""Times a model's step through torch.distributed: alone, on commbackend and on Gloo.

The three take turns in the same ranks, so that a slow spell of the machine meets them all.
"""

import argparse
import os
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from tabulate import tabulate

import commbackend as cb
from commbackend.testing import run_ranks

Step = Callable[[], None]
#: From the layers' width, a group, and whether the step is to communicate.
MakeStep = Callable[[int, dist.ProcessGroup, bool], Step]

OFF = "no communication"
STEPS_PER_ROUND = 5


def main(description: str, make_step: MakeStep, width: int) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--backend", default="shm", help="a config string")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--width", type=int, default=width, help="of the layers")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--pin", action="store_true", help="keep each rank's threads on one core")
    options = parser.parse_args()
    arguments = (make_step, options.width, options.backend, options.rounds, options.pin)
    times = run_ranks(_time_all, options.ranks, options.backend, args=arguments)[0]
    rows = [
        (
            name,
            statistics.median(seconds) * 1e3,
            statistics.median(own / off for own, off in zip(seconds, times[OFF], strict=True)),
        )
        for name, seconds in times.items()
    ]
    print(tabulate(rows, ["", "ms", "ratio"], floatfmt=".2f"))


def _time_all(
    make_step: MakeStep, width: int, backend: str, rounds: int, pin: bool
) -> dict[str, list[float]]:
    warnings.filterwarnings("ignore", "communication is off")
    group: Any = dist.new_group(backend="gloo")  # first, or its threads would be pinned
    gloo = make_step(width, group, True)
    if pin:
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cores[dist.get_rank() % len(cores)]})
    assert dist.group.WORLD
    alone, ours = (make_step(width, dist.group.WORLD, live) for live in (False, True))
    steps = {OFF: alone, f"commbackend on {backend}": ours, "torch's Gloo": gloo}
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(1 + rounds):
        for name, step in steps.items():
            times[name].append(_time(step))
    return {name: seconds[1:] for name, seconds in times.items()}


def _time(step: Step) -> float:
    """The mean seconds per step on the slowest rank."""
    step()
    cb.barrier()
    start = time.perf_counter()
    for _ in range(STEPS_PER_ROUND):
        step()
    seconds = torch.tensor((time.perf_counter() - start) / STEPS_PER_ROUND)
    cb.all_reduce(seconds, cb.ReduceOp.MAX)
    return seconds.item()
