"""Run the conformance suite on a backend, and print a table of ops against dtypes."""

import argparse
import dataclasses
import json
import re
from pathlib import Path
from typing import Any

from tabulate import tabulate

from .. import CommError, init
from .._base.values import parse_count, parse_duration, parse_size
from .._setup.world import default_spec
from ..testing import Report, check_backend, check_group
from ..testing._conformance import Plan
from ..testing._report import Result
from . import machine
from .bench.planning import backend_specs
from .bench.ranks import DEFAULT_RANKS, find_ranks
from .usage import UsageError, argument_type, parse_path, parse_whole, require_writable

FORMAT, VERSION = "commbackend-check", 1
_MARKS = {"passed": "ok", "failed": "FAIL", "unsupported": "-"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Example: commbackend check 'shm(threads=2)' -n 3 --ops all_reduce,tags"
    parser.add_argument(
        "backend",
        nargs="?",
        metavar="SPEC",
        help="a config string (default: $COMMBACKEND, or auto)",
    )
    parser.add_argument(
        "-n",
        "--ranks",
        type=argument_type(parse_count),
        metavar="N",
        help=f"ranks to start (default: the launcher's, or {DEFAULT_RANKS})",
    )
    parser.add_argument("--ops", metavar="NAMES", help="with commas (default: all)")
    parser.add_argument("--dtypes", metavar="NAMES", help="with commas (default: all)")
    for flag, parse, default, metavar, text in (
        ("--rounds", parse_count, "3", "N", "runs of each case, with new random arguments"),
        ("--max-bytes", parse_size, "4MiB", "SIZE", "where the sweep over sizes ends"),
        ("--seed", parse_whole, "0", "N", "of the random arguments"),
        (
            "--tolerance",
            float,
            "0",
            "X",
            "for a lossy backend: floats may be off by X(1 + |value|)",
        ),
        ("--timeout", parse_duration, "30s", "TIME", "how long a call may wait for a peer"),
    ):
        parser.add_argument(
            flag,
            type=argument_type(parse),
            default=default,
            metavar=metavar,
            help=f"{text} (default: {default})",
        )
    parser.add_argument("--json", type=parse_path, metavar="FILE", help="save the results")


def run(arguments: argparse.Namespace) -> int:
    names = ("ops", "dtypes", "rounds", "max_bytes", "seed", "tolerance")
    choices = {name: getattr(arguments, name) for name in names}
    try:
        Plan.of(**choices)
    except ValueError as error:
        raise UsageError(str(error)) from None
    ranks = find_ranks(arguments.ranks)
    spec, *others = backend_specs([arguments.backend or default_spec()])
    if others:
        raise UsageError(f"check takes one backend at a time, not {arguments.backend!r}")
    if arguments.json and ranks.reports:
        require_writable(arguments.json)
    if ranks.launched:
        report = _check_launched(spec, arguments.timeout, choices)
    else:
        try:
            report = check_backend(spec, ranks.size, timeout=arguments.timeout, **choices)
        except CommError as error:  # a CommError needs no traceback
            raise error.__cause__ if isinstance(error.__cause__, CommError) else error from None
    if not ranks.reports:
        return 0  # a launcher would end the first rank before it has printed
    try:
        if arguments.json:
            save(report, arguments.json)
    finally:
        print(render(report))
    return 0 if report.passed else 1


def render(report: Report) -> str:
    by_dtype: dict[str, dict[str, str]] = {}
    others, reasons = [], {}
    for result in report.results:
        if result.dtype:
            row = by_dtype.setdefault(result.op, {"op": result.op})
            row[_abbreviate(result.dtype)] = _MARKS[result.status]
        else:
            others.append([result.op, _MARKS[result.status]])
        if result.status == "unsupported":
            reasons[result.op] = f"{result.op} is unsupported: {result.detail}"
    parts = [
        tabulate(by_dtype.values(), "keys"),
        tabulate(others, ["case", "result"]) if others else "",
        "\n".join(reasons.values()),
        str(report),
    ]
    return "\n\n".join(filter(None, parts))


def save(report: Report, path: Path) -> None:
    facts = {"format": FORMAT, "version": VERSION, "versions": machine.versions()}
    path.write_text(json.dumps(facts | dataclasses.asdict(report), indent=1) + "\n")


def load(path: Path) -> Report:
    saved = json.loads(path.read_text())
    if (saved.get("format"), saved.get("version")) != (FORMAT, VERSION):
        raise ValueError(f"{path} is not from 'commbackend check --json', version {VERSION}")
    results = tuple(Result(**result) for result in saved["results"])
    return Report(saved["backend"], saved["world_size"], results)


def _check_launched(spec: str, timeout: float, choices: dict[str, Any]) -> Report:
    world = init(spec, timeout=timeout)
    try:
        return check_group(world, **choices)
    finally:
        world.destroy_process_group()


def _abbreviate(dtype: str) -> str:
    """'bf16' for bfloat16, 'u8' for uint8, 'e5m2' for float8_e5m2: all of them fit on a line."""
    return re.sub(r"float8_|fn$|loat|(?<=u)int|(?<=i)nt|omplex", "", dtype)
