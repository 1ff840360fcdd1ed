"""How quickly shm reacts to a death and to Ctrl-C, and what a waiting rank costs."""

import argparse
import os
import random
import signal
import statistics
import threading
import time

import torch
from tabulate import tabulate

import commbackend as cb
from commbackend.testing._launch import launch


def until_a_death_is_named(delay: float) -> float | None:
    world, moment = cb.init("shm"), torch.tensor([time.monotonic() + delay], dtype=torch.float64)
    world.broadcast(moment, 1)
    if world.rank == 1:
        time.sleep(max(moment.item() - time.monotonic(), 0))
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        world.all_reduce(torch.ones(1))
    except cb.PeerError:
        return (time.monotonic() - moment.item()) * 1e3
    return None


def until_ctrl_c_lands(delay: float) -> float | None:
    world, sent = cb.init("shm"), []
    if world.rank == 1:
        time.sleep(60)

    def press() -> None:
        sent.append(time.monotonic())
        os.kill(os.getpid(), signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(delay, press).start()
    try:
        world.all_reduce(torch.ones(1))
    except KeyboardInterrupt:
        return (time.monotonic() - sent[0]) * 1e3
    return None


def cost_of_waiting(delay: float) -> float:
    world = cb.init("shm")
    world.barrier()
    time.sleep(world.rank)
    started, used = time.monotonic(), time.process_time()
    world.all_reduce(torch.ones(1))
    return 100 * (time.process_time() - used) / (time.monotonic() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=20)
    trials, rng, rows = parser.parse_args().trials, random.Random(0), []
    for label, measure in (
        ("a killed peer is named after (ms)", until_a_death_is_named),
        ("Ctrl-C lands after (ms)", until_ctrl_c_lands),
        ("a second's wait uses (% of a core)", cost_of_waiting),
    ):
        delays = [rng.uniform(0.02, 0.1) for _ in range(trials)]
        values = [launch(measure, 2, (delay,), wait_for=[0])[0].value for delay in delays]
        rows.append((label, statistics.median(values), max(values)))
    print(tabulate(rows, ["", "median", "worst"], floatfmt=".2f"))


if __name__ == "__main__":
    main()
