"""The `commbackend` command. A subcommand is a module with `add_arguments` and `run`."""

import os
import signal
import sys
from collections.abc import Sequence

from .. import CommError, __version__
from .._status import command as status
from . import bench, check, diff, info, probe, replay, report, run
from .usage import Parser, UsageError

SUBCOMMANDS = {
    "info": info,
    "bench": bench,
    "check": check,
    "probe": probe,
    "run": run,
    "status": status,
    "diff": diff,
    "replay": replay,
    "report": report,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command line, and returns the exit status."""
    try:
        arguments = _parser().parse_args(argv)
        code: int = arguments.run(arguments)
        sys.stdout.flush()
        return code
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (UsageError, CommError, OSError) as error:
        print(f"commbackend: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        print("commbackend: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT


def _parser() -> Parser:
    parser = Parser(prog="commbackend", description="A pluggable communication layer for PyTorch.")
    parser.add_argument("--version", action="version", version=f"commbackend {__version__}")
    subparsers = parser.add_subparsers(required=True)
    for name, module in SUBCOMMANDS.items():
        summary = module.__doc__
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(run=module.run)
        module.add_arguments(subparser)
    return parser
