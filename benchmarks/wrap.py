"""What `commbackend run --wrap` adds to a call on torch's Gloo, once a switch has been off.

Run it as: commbackend run -n 1 --wrap benchmarks/wrap.py
Until then it adds nothing, since the call runs none of our code. With one rank there is no network,
whose noise would hide the difference.
"""

import os
import statistics
import timeit

import torch
import torch.distributed as dist
from tabulate import tabulate

import commbackend as cb

CALLS, ROUNDS = 20, 500


def main() -> None:
    assert os.environ.get("COMMBACKEND_RUN") == "wrap", __doc__
    dist.init_process_group("gloo")
    tensor = torch.ones(2)

    def microseconds() -> float:
        rounds = timeit.repeat(lambda: dist.all_reduce(tensor), number=CALLS, repeat=ROUNDS)
        return statistics.median(rounds) / CALLS * 1e6

    rows = [("before any switch was off", microseconds())]
    for label, family in (("switched off", "all_reduce"), ("another family is off", "broadcast")):
        with cb.comm_off(family):
            rows.append((label, microseconds()))
    rows.append(("all is on again", microseconds()))
    print(tabulate(rows, ["all_reduce", "us"], floatfmt=".1f"))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
