"""Times each collective alone, and in turn with a barrier.

A loop of one call leaves the staging lines where that call wants them. Real programs mix their
calls, and can pay for lines that the last one left elsewhere.
"""

from collections.abc import Callable

import torch
from script import new_parser, run
from tabulate import tabulate

import commbackend as cb
from commbackend._cli.bench import planning
from commbackend._cli.bench.measuring import timer_for
from commbackend._cli.bench.timing import Method, pinned
from commbackend._cli.usage import argument_type
from commbackend.plugin import parse_size
from commbackend.testing import run_ranks


def then_a_barrier(call: Callable[[], object]) -> None:
    call()
    cb.barrier()


def measure(size: int) -> dict[str, tuple[float, float]]:
    """Seconds for each collective, without and with the barrier."""
    world = cb.get_world_group()
    part = torch.zeros(max(1, size // 4 // world.size), device=world.device)
    whole, other = part.repeat(world.size), part.repeat(world.size)
    calls = {
        "all_reduce": (lambda: cb.all_reduce(whole), whole),
        "all_gather": (lambda: cb.all_gather_single(whole, part), part),
        "reduce_scatter": (lambda: cb.reduce_scatter_single(part, whole), whole),
        "all_to_all": (lambda: cb.all_to_all_single(other, whole), whole),
    }
    time = timer_for(world, Method(warmup=3, batches=7)).seconds_per_call
    with pinned(world.get_backend(), world.rank, world.size):
        return {
            name: (
                time(call, [], size, source.zero_),
                time(then_a_barrier, [call], size, source.zero_),
            )
            for name, (call, source) in calls.items()
        }


def main() -> None:
    parser = new_parser(__doc__, "shm")
    parser.add_argument(
        "--size", type=argument_type(parse_size), default="128KiB", help="default: 128KiB"
    )
    arguments = parser.parse_args()

    rows = []
    for spec in planning.backend_specs(arguments.backends):
        seconds = run_ranks(measure, arguments.ranks, spec, args=(arguments.size,))[0]
        rows += [[spec, name, a * 1e6, b * 1e6, b / a] for name, (a, b) in seconds.items()]
    print(f"{arguments.size} bytes, {arguments.ranks} ranks\n")
    headers = ["backend", "op", "alone (us)", "with a barrier (us)", "ratio"]
    print(tabulate(rows, headers, floatfmt=",.2f"))


if __name__ == "__main__":
    run(main)
