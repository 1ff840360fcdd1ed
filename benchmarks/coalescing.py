"""Times many small all-reduces: as separate calls, in a coalescing block, and as one call."""

from collections.abc import Callable

import torch
from script import count, new_parser, run
from tabulate import tabulate

import commbackend as cb
from commbackend._cli.bench import planning
from commbackend._cli.bench.measuring import timer_for
from commbackend._cli.bench.timing import Method, pinned
from commbackend._cli.usage import argument_type
from commbackend.plugin import parse_size
from commbackend.testing import run_ranks


def separately(tensors: list[torch.Tensor]) -> None:
    for tensor in tensors:
        cb.all_reduce(tensor)


def in_a_block(tensors: list[torch.Tensor]) -> None:
    with cb.coalescing_manager():
        for tensor in tensors:
            cb.all_reduce(tensor)


WAYS: dict[str, Callable[[list[torch.Tensor]], object]] = {
    "separate calls": separately,
    "coalescing_manager": in_a_block,
    "all_reduce_coalesced": cb.all_reduce_coalesced,
}


def measure(tensor_count: int, elements: int) -> list[float]:
    """Seconds for all the tensors, each way."""
    world = cb.get_world_group()
    tensors = [torch.empty(elements, device=world.device) for _ in range(tensor_count)]
    timer = timer_for(world, Method(warmup=1, batches=5))

    def rewrite() -> None:
        for index, tensor in enumerate(tensors):
            tensor.fill_(index % 1000)

    seconds = []
    with pinned(world.get_backend(), world.rank, world.size):
        for name, way in WAYS.items():
            rewrite()
            way(tensors)
            if any((t != i % 1000 * world.size).any() for i, t in enumerate(tensors)):
                raise AssertionError(f"{name} gave a wrong sum")
            seconds.append(timer.seconds_per_call(way, [tensors], 4 * elements, rewrite))
    return seconds


def main() -> None:
    parser = new_parser(__doc__, "shm", "gloo")
    parser.add_argument("--tensors", type=count, default=200, help="default: 200")
    parser.add_argument(
        "--size", type=argument_type(parse_size), default="1KiB", help="of each (default: 1KiB)"
    )
    arguments = parser.parse_args()

    elements, rows = max(1, arguments.size // 4), []
    for spec in planning.backend_specs(arguments.backends):
        seconds = run_ranks(measure, arguments.ranks, spec, args=(arguments.tensors, elements))[0]
        rows += [
            [spec, name, time * 1e6, seconds[0] / time]
            for name, time in zip(WAYS, seconds, strict=True)
        ]
    print(f"{arguments.tensors} all-reduces of {4 * elements} bytes, {arguments.ranks} ranks\n")
    print(tabulate(rows, ["backend", "way", "time (us)", "speed-up"], floatfmt=",.2f"))


if __name__ == "__main__":
    run(main)
