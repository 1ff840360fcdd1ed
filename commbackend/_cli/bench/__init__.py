"""Time and check collectives, on one backend or on several side by side."""

import argparse
import dataclasses
import sys
from pathlib import Path

from ... import CommError
from ..._base.values import parse_count, parse_size
from ..._setup.world import default_spec
from ..usage import UsageError, argument_type, parse_path, parse_whole, require_writable
from . import planning, plot, table
from .collectives import COLLECTIVES, Case
from .measuring import Plan
from .ranks import DEFAULT_RANKS, find_ranks
from .results import Results, load
from .timing import Method


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count, whole, size = map(argument_type, (parse_count, parse_whole, parse_size))
    parser.epilog = "Example: commbackend bench shm gloo -n 2 -b 8 -e 64M -f 2 --plot result.png"
    parser.add_argument(
        "backends",
        nargs="*",
        metavar="BACKEND",
        help="config strings, such as shm 'shm(buffer=8MiB)' gloo; the speed-up is the first's "
        "(default: $COMMBACKEND, or auto)",
    )
    parser.add_argument(
        "-n",
        "--ranks",
        type=count,
        metavar="N",
        help=f"ranks to start (default: the launcher's, or {DEFAULT_RANKS})",
    )

    sizes = parser.add_argument_group("sizes, such as 512, 32M or 1.5GB")
    sizes.add_argument("-b", "--minbytes", type=size, metavar="SIZE", help="first (default: 8)")
    sizes.add_argument("-e", "--maxbytes", type=size, metavar="SIZE", help="limit (default: 32M)")
    steps = sizes.add_mutually_exclusive_group()
    steps.add_argument("-i", "--stepbytes", type=size, metavar="SIZE", help="add this each step")
    steps.add_argument(
        "-f",
        "--stepfactor",
        type=argument_type(planning.parse_factor),
        metavar="X",
        help=f"multiply by this each step (default: {planning.DEFAULT_FACTOR})",
    )

    calls = parser.add_argument_group("calls; each takes a list with commas, or 'all'")
    for flags, valid, default in (
        (("-C", "--collective"), dict.fromkeys(COLLECTIVES, ()), "all_reduce"),
        (("-d", "--datatype"), planning.DTYPES, "float32"),
        (("-o", "--op"), planning.OPS, "sum"),
    ):
        calls.add_argument(
            *flags,
            type=argument_type(planning.names(flags[1].lstrip("-"), valid)),
            default=default,
            metavar="NAMES",
            help=f"{', '.join(valid)} (default: {default})",
        )
    calls.add_argument(
        "-r",
        "--root",
        type=argument_type(planning.parse_roots),
        default="0",
        metavar="RANKS",
        help="of broadcast, reduce, gather and scatter (default: 0)",
    )

    method = parser.add_argument_group("method")
    method.add_argument(
        "--iters",
        type=count,
        metavar="N",
        help=f"calls in a batch (default: as many as take {Method.batch_seconds * 1e3:g} ms)",
    )
    for names, kind, number, text in (
        (["--batches"], count, Method.batches, "timed batches, of which the median counts"),
        (["-w", "--warmup_iters", "--warmup-iters"], whole, Method.warmup, "untimed calls"),
        (["-c", "--check"], whole, 1, "calls whose result is checked; 0 for none"),
    ):
        method.add_argument(
            *names, type=kind, default=number, metavar="N", help=f"{text} (default: {number})"
        )
    method.add_argument("--torch", action="store_true", help="call through torch.distributed")
    method.add_argument("--no-pin", action="store_true", help="do not pin ranks to cores")

    files = parser.add_argument_group("files")
    for flag, text in (
        ("--json", "save the results"),
        ("--plot", f"draw them ({', '.join(plot.FORMATS)})"),
        ("--load", "show saved results instead of measuring"),
    ):
        files.add_argument(flag, type=parse_path, metavar="FILE", help=text)


def run(arguments: argparse.Namespace) -> int:
    if arguments.load:
        if arguments.backends:
            raise UsageError("--load measures nothing, so it takes no backend")
        results = load(arguments.load)
        require_outputs(list(results.by_case()), arguments.json, arguments.plot)
        return report(results, arguments.json, arguments.plot)

    ranks = find_ranks(arguments.ranks)
    plan = _plan(arguments, ranks.size)
    planning.require_memory(plan.cases, ranks.local_size)
    if ranks.reports:
        require_outputs(plan.cases, arguments.json, arguments.plot)
    specs = planning.backend_specs(arguments.backends or [default_spec()])

    method = dataclasses.asdict(plan.method) | {"checks": plan.checks}
    results, status = Results(ranks.size, method, {}, []), 0
    for spec in specs:
        try:
            results.backends[spec], measurements = ranks.measure(spec, plan)
        except CommError as error:
            # A CommError needs no traceback. What the other backends measure is still of use.
            cause = error.__cause__ if isinstance(error.__cause__, CommError) else error
            print(f"commbackend: error: {spec} failed: {cause}", file=sys.stderr)
            status = 1
        else:
            results.measurements.extend(measurements)
    if ranks.reports and results.measurements:
        return report(results, arguments.json, arguments.plot) or status
    return status


def report(results: Results, json_path: Path | None, plot_path: Path | None) -> int:
    """Saves, draws and prints the results. The status is 1 if an element was wrong."""
    try:
        if json_path:
            results.save(json_path)
        if plot_path:
            plot.draw(results, plot_path)
    finally:  # the files come first in case nobody reads the table, and a full disk cannot lose it
        print(table.render(results), flush=True)
    faulty = dict.fromkeys(row.backend for row in results.measurements if row.wrong)
    if faulty:
        print(f"commbackend: error: wrong results from {' and '.join(faulty)}", file=sys.stderr)
    return 1 if faulty else 0


def _plan(arguments: argparse.Namespace, ranks: int) -> Plan:
    sizes = planning.sizes(
        arguments.minbytes, arguments.maxbytes, arguments.stepbytes, arguments.stepfactor
    )
    roots = arguments.root or range(ranks)
    return Plan(
        planning.cases(arguments.collective, arguments.datatype, arguments.op, roots, sizes, ranks),
        Method(arguments.warmup_iters, arguments.batches, arguments.iters),
        checks=arguments.check,
        pin=not arguments.no_pin,
        through_torch=arguments.torch,
    )


def require_outputs(cases: list[Case], json_path: Path | None, plot_path: Path | None) -> None:
    """Refuses, before anything is measured, what `report` could not write."""
    if json_path:
        require_writable(json_path)
    if plot_path:
        plot.require_drawable(cases, plot_path)
        if json_path and json_path.resolve() == plot_path.resolve():
            raise UsageError("--json and --plot name the same file")
