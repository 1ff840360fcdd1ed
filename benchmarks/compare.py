"""Times commbackend beside torch's Gloo, three MPIs and DeepSpeed's shared-memory all-reduce.

shm meets them on shared memory, and ucx on TCP, in a network namespace with no way out.
Run peers.py first, or `make compare` for both. The method is that of `commbackend bench`, and
`commbackend bench --load` shows the JSON again. The contenders take turns, round after round, so
that a slow spell of the machine falls on all of them.
"""

import argparse
import dataclasses
import signal
import sys

from links import Link, open_links
from peers import PEERS
from tqdm import tqdm
from turns import Contender, ContenderError, median_of_rounds, ours, rivals, take_turn

from commbackend._cli.bench import planning, plot, report, require_outputs
from commbackend._cli.bench.collectives import COLLECTIVES as FORMS
from commbackend._cli.bench.collectives import Case
from commbackend._cli.bench.results import Results
from commbackend._cli.bench.timing import Method
from commbackend._cli.usage import Parser, UsageError, argument_type, parse_path
from commbackend.plugin import parse_count, parse_duration, parse_size


def contenders(arguments: argparse.Namespace, link: Link, specs: list[str]) -> list[Contender]:
    libraries = ["commbackend"] + ["c10d"] * arguments.torch
    libraries += ["symmetric"] * (arguments.symmetric and not link.is_tcp)
    found = [ours(spec, library) for spec in specs for library in libraries]
    has_all_reduce = "all_reduce" in arguments.collective.values
    peers = rivals(arguments.peers, link)
    return found + [peer for peer in peers if has_all_reduce or peer.library != "deepspeed"]


def measure(
    arguments: argparse.Namespace, link: Link, everyone: list[Contender], cases: list[Case]
) -> Results:
    method, measurements = Method(batch_seconds=arguments.batch), []
    with tqdm(everyone * arguments.rounds, unit="turn", leave=False, disable=None) as turns:
        for contender in turns:
            turns.set_description(contender.label)
            measurements += take_turn(contender, link, cases, arguments.ranks, method)
    backends = {contender.label: {"version": contender.version} for contender in everyone}
    facts = vars(method) | {"rounds": arguments.rounds}
    return Results(arguments.ranks, facts, backends, median_of_rounds(measurements))


def only(results: Results, labels: list[str]) -> Results:
    """So that a table's speed-up is over the peers, and not over another contender of ours."""
    rows = [row for row in results.measurements if row.backend in labels]
    backends = {label: results.backends[label] for label in labels}
    return dataclasses.replace(results, backends=backends, measurements=rows)


def parse_arguments() -> argparse.Namespace:
    parser = Parser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    count = argument_type(parse_count)
    parser.add_argument(
        "backends",
        nargs="*",
        default=[],
        help="config strings; with none, shm and ucx. ucx and gloo meet the peers on TCP",
    )
    for flags, valid, default in (
        (["--peers"], ["gloo", *PEERS], "all"),
        (["-C", "--collective"], FORMS, "all_reduce"),
    ):
        names = argument_type(planning.names(flags[-1].lstrip("-"), dict.fromkeys(valid, ())))
        parser.add_argument(*flags, type=names, default=default, help=f"{', '.join(valid)} or all")
    parser.add_argument(
        "--sizes",
        type=argument_type(lambda text: sorted(map(parse_size, text.split(",")))),
        default="8,1K,16K,128K,1M,16M",
        help="of the whole buffer",
    )
    parser.add_argument("--symmetric", action="store_true", help="also time symmetric memory")
    parser.add_argument("--torch", action="store_true", help="also call through torch.distributed")
    parser.add_argument("-n", "--ranks", type=count, default=2, help="ranks on this host")
    parser.add_argument("--rounds", type=count, default=3, help="turns for each contender")
    parser.add_argument(
        "--batch",
        type=argument_type(parse_duration),
        default=Method.batch_seconds,
        help="seconds in each timed batch of calls",
    )
    parser.add_argument("--json", type=parse_path, help="save the results; TCP's get -tcp added")
    parser.add_argument("--plot", type=parse_path, help="draw them")
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    ranks = arguments.ranks
    float32, total = planning.Names(["float32"]), planning.Names(["sum"])
    cases = planning.cases(arguments.collective, float32, total, [0], arguments.sizes, ranks)
    planning.require_memory(cases, ranks)
    require_outputs(cases, arguments.json, arguments.plot)
    sections, status = {}, 0
    with open_links(arguments.backends) as links:
        fields = [(link, contenders(arguments, link, specs)) for link, specs in links]
        for link, everyone in fields:
            sections[link.title] = results = measure(arguments, link, everyone, cases)
            if arguments.json:
                results.save(link.file(arguments.json))
            peers = [each.label for each in everyone if not each.is_ours]
            for own in (each.label for each in everyone if each.is_ours):
                print(f"\n# {link.title}")
                status |= report(only(results, [own, *peers]), None, None)
    if arguments.plot:
        titled = {f"{title}. {each.caption()}": each for title, each in sections.items()}
        plot.draw_sections(titled, arguments.plot)
    return status


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the ranks end too
    try:
        sys.exit(main())
    except (UsageError, ContenderError) as error:
        sys.exit(f"compare: error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
