"""Times the nested collectives against Accelerate's on Gloo, and against ten times the leaves."""

import functools
import statistics
import time
from collections.abc import Callable
from importlib import import_module

import torch
import torch.distributed as dist
from script import count, new_parser, run
from tabulate import tabulate

import commbackend as cb
from commbackend import nested
from commbackend._cli.bench import planning
from commbackend.testing import run_ranks

OPS = ("gather", "reduce", "broadcast")
BATCH_SECONDS = 0.05


def seconds_per_call(call: Callable[[], object]) -> float:
    """The slowest rank's mean over one batch."""

    def batch(calls: int) -> float:
        cb.barrier()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        seconds = torch.tensor([time.perf_counter() - start])
        cb.all_reduce(seconds, cb.ReduceOp.MAX)
        return seconds.item() / calls

    first = batch(1)
    return batch(round(BATCH_SECONDS / first)) if first < BATCH_SECONDS else first


def measure(specs: list[str], leaves: int, rounds: int) -> list[list[object]]:
    dist.init_process_group("gloo")
    import_module("accelerate").PartialState(cpu=True)
    accelerate = import_module("accelerate.utils.operations")
    groups = {spec: cb.new_group(backend=spec) for spec in specs}

    def tree(count: int) -> dict[str, torch.Tensor]:
        return {f"leaf{i}": torch.full((4, 4), float(i + cb.get_rank())) for i in range(count)}

    rows: list[list[object]] = []
    for op in OPS:
        theirs, ours = getattr(accelerate, op), getattr(nested, op)
        calls = {("accelerate", 1): functools.partial(theirs, tree(leaves))}
        expected = theirs(tree(leaves))
        for spec, group in groups.items():
            torch.testing.assert_close(ours(tree(leaves), group=group), expected, rtol=0, atol=0)
            for factor in (1, 10):
                calls[spec, factor] = functools.partial(ours, tree(leaves * factor), group=group)
        # Interleaved, so that a change in the machine's speed reaches both sides of a ratio.
        times = [
            {key: seconds_per_call(call) for key, call in calls.items()} for _ in range(rounds)
        ]
        median = {key: statistics.median(each[key] for each in times) for key in calls}
        for spec in groups:
            base, few, many = median["accelerate", 1], median[spec, 1], median[spec, 10]
            speed_up = statistics.median(each["accelerate", 1] / each[spec, 1] for each in times)
            growth = statistics.median(each[spec, 10] / each[spec, 1] for each in times)
            rows.append([op, spec, base * 1e3, few * 1e3, speed_up, many * 1e3, growth])
    dist.destroy_process_group()
    return rows


def main() -> None:
    parser = new_parser(__doc__, "shm", "gloo")
    parser.add_argument("--leaves", type=count, default=200, help="default: 200")
    parser.add_argument("--rounds", type=count, default=15, help="default: 15")
    arguments = parser.parse_args()

    settings = planning.backend_specs(arguments.backends), arguments.leaves, arguments.rounds
    rows = run_ranks(measure, arguments.ranks, args=settings)[0]
    print(f"a dict of {arguments.leaves} float32 tensors of 4x4, {arguments.ranks} ranks\n")
    headers = ["op", "backend", "Accelerate on Gloo (ms)", "time (ms)", "speed-up"]
    print(tabulate(rows, [*headers, "10x the leaves (ms)", "growth"], floatfmt=",.2f"))


if __name__ == "__main__":
    run(main)
