"""What `commbackend run --wrap` adds to a call on torch's Gloo, while no aid is on.

Run it as: commbackend run -n 1 --wrap benchmarks/wrap.py
With one rank there is no network, whose noise would hide the difference.
"""

import inspect
import statistics
import timeit
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from tabulate import tabulate

# Several pairs of groups, since where a group's threads settle shifts its time by a few percent.
CALLS, ROUNDS, PAIRS = 20, 200, 12


def main() -> None:
    dist.init_process_group("gloo")
    assert hasattr(dist.group.WORLD, "companion"), __doc__
    helper = inspect.unwrap(dist.distributed_c10d._new_process_group_helper)
    tensor, timeout = torch.ones(2), timedelta(minutes=1)
    pairs = [
        (
            helper(1, 0, [], "gloo", dist.HashStore(), f"plain{n}", timeout=timeout)[0],
            dist.new_group(),
        )
        for n in range(PAIRS)
    ]

    def microseconds(group: Any) -> float:
        seconds = timeit.timeit(lambda: dist.all_reduce(tensor, group=group), number=CALLS)
        return seconds / CALLS * 1e6

    rounds = [(microseconds(plain), microseconds(wrapped)) for plain, wrapped in pairs * ROUNDS]
    columns = [*zip(*rounds, strict=True), [ours - theirs for theirs, ours in rounds]]
    headers = ["Gloo (us)", "wrapped (us)", "adds (us)"]
    print(tabulate([map(statistics.median, columns)], headers, floatfmt=".2f"))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
