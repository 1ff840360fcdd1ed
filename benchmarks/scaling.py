"""Times shm and ucx beside Gloo and the MPIs at hand, at more and more ranks.

The method is compare.py's, and shm is also timed with more threads. The MPIs are those that
peers.py has installed, and the one on the PATH if mpi4py is there. It writes tables, plots, and a
file of `commbackend bench` for each size of group.
"""

import argparse
import os
import signal
import statistics
import sys
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path

from links import DEFAULT_SPECS, Link, open_links
from peers import PEERS, SystemMpi
from script import count, run
from tabulate import tabulate
from turns import Contender, ContenderError, median_of_rounds, ours, rivals, take_turn

from commbackend._cli.bench import planning
from commbackend._cli.bench.collectives import Case
from commbackend._cli.bench.results import Measurement, Results
from commbackend._cli.bench.timing import Method
from commbackend._cli.machine import size_text
from commbackend._cli.usage import Parser, UsageError, argument_type
from commbackend.plugin import parse_count, parse_duration, parse_size

CORES = len(os.sched_getaffinity(0))
THREADED_BYTES = 64 << 20
COLLECTIVES = ("all_reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all")

#: Seconds per call, by collective and size, then by ranks, then by contender.
Times = dict[tuple[str, int], dict[int, dict[str, float]]]


def peers(link: Link) -> list[Contender]:
    installed = [name for name, peer in PEERS.items() if peer.mpiexec_flags and peer.is_ready()]
    found = rivals(planning.Names(["gloo", *installed]), link)
    if system := SystemMpi.find():
        found.append(Contender(system.label, "mpi", "system", "unknown", system))
    return found


def cases(collectives: planning.Names, sizes: list[int], ranks: int) -> list[Case]:
    float32, total = planning.Names(["float32"]), planning.Names(["sum"])
    found = planning.cases(collectives, float32, total, [0], sizes, ranks)
    planning.require_memory(found, ranks)
    return found


def turns(
    arguments: argparse.Namespace, link: Link, spec: str, ranks: int
) -> Iterator[tuple[Contender, list[Case]]]:
    for contender in (ours(spec), *peers(link)):
        yield contender, cases(arguments.collective, arguments.sizes, ranks)
    for threads in arguments.threads if spec == "shm" else ():
        if 2 * ranks <= CORES and threads * ranks <= CORES:
            large = cases(planning.Names(["all_reduce"]), [THREADED_BYTES], ranks)
            yield ours(f"shm(threads={threads})"), large


def measure(
    arguments: argparse.Namespace, link: Link, spec: str, ranks: int, problems: list[str]
) -> Results:
    planned, measurements = list(turns(arguments, link, spec, ranks)), list[Measurement]()
    where = f"{ranks} ranks{' on TCP' * link.is_tcp}"
    for contender, its_cases in planned * arguments.rounds:
        print(f"{where}: {contender.label}", file=sys.stderr, flush=True)
        try:
            measurements += take_turn(
                contender, link, its_cases, ranks, Method(), arguments.timeout
            )
        except ContenderError as error:
            problems.append(f"at {where}, {error}")
    wrong = dict.fromkeys(row.backend for row in measurements if row.wrong)
    problems += [f"at {where}, {label} gave wrong results" for label in wrong]
    method = vars(Method()) | {"rounds": arguments.rounds}
    backends = {contender.label: {"version": contender.version} for contender, _ in planned}
    return Results(ranks, method, backends, median_of_rounds(measurements))


def times_of(everything: list[Results], threaded: bool) -> Times:
    times: Times = {}
    for results in everything:
        for row in results.measurements:
            if ("threads=" in row.backend) == threaded:
                by_ranks = times.setdefault((row.case.collective, row.case.bytes), {})
                by_ranks.setdefault(results.ranks, {})[row.backend] = row.seconds
    return times


def labels_of(times: Times) -> list[str]:
    rows = [row for by_ranks in times.values() for row in by_ranks.values()]
    return list(dict.fromkeys(label for row in rows for label in row))


def lead(row: dict[str, float], spec: str) -> float | None:
    """The fastest peer's time over that of our backend `spec`."""
    others = [seconds for label, seconds in row.items() if label != spec]
    return min(others) / row[spec] if others and spec in row else None


def time_table(times: Times, spec: str) -> str:
    labels = labels_of(times)
    rows = [
        [collective, size_text(size), ranks]
        + [row[label] * 1e6 if label in row else None for label in labels]
        + [lead(row, spec)] * (spec in labels)
        for (collective, size), by_ranks in times.items()
        for ranks, row in by_ranks.items()
    ]
    headers = ["collective", "size", "ranks", *(f"{label} (us)" for label in labels), "lead"]
    return tabulate(rows, headers, "github", floatfmt=",.2f", missingval="-")


def lead_table(times: Times, spec: str) -> str:
    leads: dict[str, dict[int, list[float]]] = {}
    for (collective, _), by_ranks in times.items():
        for ranks, row in by_ranks.items():
            if ratio := lead(row, spec):
                leads.setdefault(collective, {}).setdefault(ranks, []).append(ratio)
    rows = [
        {"collective": collective}
        | {
            f"{ranks} ranks": f"{statistics.geometric_mean(ratios):.2f} ({min(ratios):.2f})"
            for ranks, ratios in by_ranks.items()
        }
        for collective, by_ranks in leads.items()
    ]
    return tabulate(rows, "keys", "github")


def draw(times: Times, title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    collectives = list(dict.fromkeys(collective for collective, _ in times))
    sizes, labels, lines = sorted({size for _, size in times}), labels_of(times), {}
    figure = Figure((1 + 2.6 * len(sizes), 1 + 2 * len(collectives)), 100, layout="constrained")
    panels = figure.subplots(len(collectives), len(sizes), squeeze=False)
    for (collective, size), by_ranks in times.items():
        axes = panels[collectives.index(collective)][sizes.index(size)]
        for index, label in enumerate(labels):
            points = {ranks: row[label] * 1e6 for ranks, row in by_ranks.items() if label in row}
            look = {"color": f"C{index}", "marker": "o", "linewidth": 1.2 if index else 2.4}
            (lines[label],) = axes.loglog(list(points), list(points.values()), markersize=3, **look)
        axes.set_title(f"{collective}, {size_text(size)}", fontsize=10)
        axes.set_xticks(list(by_ranks), list(map(str, by_ranks)))
        axes.set_xticks([], minor=True)
        axes.grid(alpha=0.3)
    figure.suptitle(title)
    figure.supylabel("time per call (µs) against ranks; lower is better", fontsize=10)
    figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(path)


def listed(parse: Callable[[str], int]) -> Callable[[str], list[int]]:
    return lambda text: sorted({*map(parse, text.split(","))})


def parse_arguments() -> argparse.Namespace:
    parser = Parser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--backend", type=str.lower, choices=DEFAULT_SPECS, help="only this one")
    fitting = ",".join(str(ranks) for ranks in (2, 4, 8, 16) if ranks <= max(CORES, 2))
    for flags, parse, default, text in (
        (["-n", "--ranks"], parse_count, fitting, "sizes of the group"),
        (["--sizes"], parse_size, "64,16K,1M,16M", "of the whole buffer"),
        (["--threads"], parse_count, "1,2,4,8", "for a 64 MiB all-reduce, where cores are spare"),
    ):
        parser.add_argument(*flags, type=argument_type(listed(parse)), default=default, help=text)
    names = argument_type(planning.names("collective", dict.fromkeys(COLLECTIVES, ())))
    parser.add_argument("-C", "--collective", type=names, default="all", help="with commas")
    parser.add_argument("--rounds", type=count, default=1, help="turns for each contender")
    parser.add_argument(
        "--timeout", type=argument_type(parse_duration), default="90s", help="for one turn"
    )
    parser.add_argument("--output", type=Path, default="build/scaling", help="a folder")
    return parser.parse_args()


def sweep(arguments: argparse.Namespace, link: Link, spec: str, problems: list[str]) -> str:
    """Times every size of group on one link, saves the files and the plot, and gives the tables."""
    everything = []
    for ranks in arguments.ranks:
        everything.append(results := measure(arguments, link, spec, ranks, problems))
        results.save(link.file(arguments.output / f"{ranks}-ranks.json"))
    machine = f"{results.hardware['cpu']} ({CORES} cores), torch {results.versions['torch']}"
    title = f"{link.title}. {machine}"
    times, threaded = times_of(everything, False), times_of(everything, True)
    if not find_spec("matplotlib"):
        print("There is no plot, since matplotlib is not installed", file=sys.stderr)
    elif times:
        draw(times, title, link.file(arguments.output / "scaling.png"))
    tables = [time_table(each, spec) for each in (times, threaded) if each]
    legend = f"The lead of {spec} over the fastest peer: geometric mean over the sizes (and worst)"
    return "\n\n".join([f"## {title}", *tables, legend, lead_table(times, spec)]) + "\n"


def main() -> None:
    arguments, problems = parse_arguments(), list[str]()
    try:
        arguments.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot write to {arguments.output}: {error.strerror}") from None
    with open_links([arguments.backend] if arguments.backend else []) as links:
        text = "\n".join(sweep(arguments, link, spec, problems) for link, (spec,) in links)
    (arguments.output / "scaling.md").write_text(text)
    print(text)
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the ranks end too
    run(main)
