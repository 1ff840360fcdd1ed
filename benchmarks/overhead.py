"""Times an 8-byte all-reduce: plain, switched off, and under the recorder, a hook or debug mode."""

import contextlib
import statistics
import time
import warnings
from collections.abc import Iterator

import torch
from script import count, new_parser, run
from tabulate import tabulate

import commbackend as cb
from commbackend._cli.bench import planning
from commbackend._cli.bench.timing import pinned
from commbackend.testing import run_ranks


@contextlib.contextmanager
def recording() -> Iterator[None]:
    cb.recorder.start()
    yield
    cb.recorder.stop()


def measure(calls: int, rounds: int) -> dict[str, float]:
    """The median seconds per call, each way. The ways take turns, as the machine's speed drifts."""
    warnings.filterwarnings("ignore", "communication is off")
    world = cb.get_world_group()
    checked = world.new_group(backend=f"{world.get_backend()}(debug=true)")
    tensor = torch.zeros(2, device=world.device)
    samples: dict[str, list[float]] = {}

    def sample(way: str, group: cb.Backend | None = None) -> None:
        world.barrier()
        start = time.perf_counter()
        for _ in range(calls):
            cb.all_reduce(tensor, group=group)
        samples.setdefault(way, []).append((time.perf_counter() - start) / calls)

    with pinned(world.get_backend(), world.rank, world.size):
        for _ in range(rounds):
            sample("as it is")
            with cb.comm_off("all_reduce"):
                sample("switched off")
            with recording():
                sample("recording")
            with cb.recorder.add_hook(before=lambda call: None):
                sample("an empty hook")
            sample("debug mode", checked)
    return {way: statistics.median(seconds) for way, seconds in samples.items()}


def main() -> None:
    parser = new_parser(__doc__, "shm")
    parser.add_argument("--calls", type=count, default=2000, help="per sample (default: 2000)")
    parser.add_argument("--rounds", type=count, default=31, help="default: 31")
    arguments = parser.parse_args()

    settings, rows = (arguments.calls, arguments.rounds), []
    for spec in planning.backend_specs(arguments.backends):
        ways = run_ranks(measure, arguments.ranks, spec, args=settings)[0]
        plain = ways["as it is"]
        rows += [[spec, way, each * 1e6, (each - plain) * 1e6] for way, each in ways.items()]
    print(f"An all-reduce of 8 bytes, {arguments.ranks} ranks\n")
    print(tabulate(rows, ["backend", "way", "time (us)", "adds (us)"], floatfmt=",.2f"))


if __name__ == "__main__":
    run(main)
