"""Times the host's share of a small all-reduce on NCCL: torch's own, and each way into ours.

It takes one rank, where NCCL has nothing to send and so all the time is the caller's.
"""

import statistics
import time

import torch
import torch.distributed as dist
from tabulate import tabulate

import commbackend as cb
from commbackend.testing._launch import launch

CALLS, ROUNDS = 1000, 15


def measure():
    dist.init_process_group("commbackend")
    theirs, tensor = dist.new_group(backend="nccl"), torch.zeros(2, device="cuda")
    ways = {
        "torch.distributed on its own NCCL": (dist.all_reduce, theirs),
        "torch.distributed on commbackend": (dist.all_reduce, dist.group.WORLD),
        "commbackend.all_reduce": (cb.all_reduce, None),
    }
    samples = {way: ([], []) for way in ways}
    for _ in range(ROUNDS):
        for way, (all_reduce, group) in ways.items():
            for async_op, times in zip((False, True), samples[way], strict=True):
                torch.cuda.synchronize()
                start = time.perf_counter()
                for _ in range(CALLS):
                    work = all_reduce(tensor, group=group, async_op=async_op)
                    if async_op:
                        work.wait()
                times.append((time.perf_counter() - start) / CALLS * 1e6)
    dist.destroy_process_group()
    rows = [[way, *map(statistics.median, columns)] for way, columns in samples.items()]
    table = tabulate(rows, ["8 bytes", "blocking (us)", "async and wait (us)"], floatfmt=".1f")
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n{table}"


if __name__ == "__main__":
    (outcome,) = launch(measure, 1, env={"COMMBACKEND": "nccl"})
    print(outcome.value or outcome.traceback + outcome.stacks)
    raise SystemExit(outcome.exit_code != 0)
