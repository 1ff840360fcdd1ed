"""Measure the links between a job's hosts, and name any that is blocked or slow."""

import argparse
import dataclasses
import json

from ..._base.values import parse_count, parse_duration
from ..._setup.world import default_spec
from .. import machine
from ..bench.planning import backend_specs
from ..bench.ranks import find_ranks
from ..usage import UsageError, argument_type, parse_path, require_writable
from .measuring import survey_hosts
from .table import render

FORMAT, VERSION = "commbackend-probe", 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Start it as you would the job, as in: srun -N 4 commbackend probe"
    add = parser.add_argument
    add(
        "backend",
        nargs="?",
        metavar="SPEC",
        help="a config string (default: $COMMBACKEND, or auto)",
    )
    add(
        "--rounds",
        type=argument_type(parse_count),
        default=15,
        metavar="N",
        help="the most hosts that each host is measured against (default: 15)",
    )
    add(
        "--timeout",
        type=argument_type(parse_duration),
        default="10m",
        metavar="TIME",
        help="how long to wait for the other ranks (default: 10m)",
    )
    add("--json", type=parse_path, metavar="FILE", help="save the results")


def run(arguments: argparse.Namespace) -> int:
    spec, *others = backend_specs([arguments.backend or default_spec()])
    if others:
        raise UsageError(f"probe takes one backend at a time, not {arguments.backend!r}")
    ranks = find_ranks(None)
    if not ranks.launched:
        raise UsageError(
            "probe needs a launcher, such as srun, mpirun or, on each host, 'commbackend run "
            "--nnodes N --node-rank I --master-addr HOST -n 1 -m commbackend probe'"
        )
    if arguments.json and ranks.reports:
        require_writable(arguments.json)
    survey = survey_hosts(spec, arguments.rounds, arguments.timeout)
    if not ranks.reports:
        return 0  # a launcher would end the first rank before it has printed
    print(render(survey))
    if arguments.json:
        facts = {"format": FORMAT, "version": VERSION, "versions": machine.versions()}
        arguments.json.write_text(json.dumps(facts | dataclasses.asdict(survey), indent=1) + "\n")
    return 1 if survey.findings else 0
