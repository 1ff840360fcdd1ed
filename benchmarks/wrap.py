"""What `commbackend run --wrap` adds to a call on torch's Gloo, while no aid is on.

Run it as: commbackend run -n 1 --wrap benchmarks/wrap.py
With one rank there is no network, whose noise would hide the difference.
"""

import inspect
import statistics
import timeit
from datetime import timedelta

import torch
import torch.distributed as dist
from tabulate import tabulate

CALLS, ROUNDS = 200, 101


def main() -> None:
    dist.init_process_group("gloo")
    wrapped, tensor = dist.group.WORLD, torch.ones(2)
    assert wrapped
    assert hasattr(wrapped, "companion"), __doc__
    helper = inspect.unwrap(dist.distributed_c10d._new_process_group_helper)
    plain, _ = helper(1, 0, [], "gloo", dist.HashStore(), "plain", timeout=timedelta(minutes=1))

    def microseconds(group: dist.ProcessGroup) -> float:
        seconds = timeit.timeit(lambda: dist.all_reduce(tensor, group=group), number=CALLS)
        return seconds / CALLS * 1e6

    rounds = [(microseconds(plain), microseconds(wrapped)) for _ in range(ROUNDS)]
    columns = [*zip(*rounds, strict=True), [ours - theirs for theirs, ours in rounds]]
    headers = ["Gloo (us)", "wrapped (us)", "adds (us)"]
    print(tabulate([map(statistics.median, columns)], headers, floatfmt=".2f"))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
