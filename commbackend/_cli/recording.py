"""What the subcommands that make or read a recording share."""

import argparse
import functools
import os
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tqdm import tqdm

from .._base.errors import CommError
from .._setup.environment import DEFAULT_RECORD_LIMIT, RecordSettings, parse_ranks, trace_path
from ..recorder._folder import RecordingError, ranks_in
from ..recorder._job_trace import finish_trace
from .usage import UsageError, argument_type, parse_path

Command = Callable[[argparse.Namespace], int]


def add_record_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--record", metavar="DIR", help="write every call and its digests to DIR, for diff")
    add("--record-data", metavar="RANKS", help="also keep what these ranks receive, for replay")
    add(
        "--record-limit",
        metavar="SIZE",
        help=f"the most that each file of a rank may take (default: {DEFAULT_RECORD_LIMIT})",
    )


def record_variables(arguments: argparse.Namespace) -> dict[str, str]:
    data, limit = arguments.record_data or "", arguments.record_limit or DEFAULT_RECORD_LIMIT
    if arguments.record is None:
        if arguments.record_data or arguments.record_limit:
            raise UsageError("--record-data and --record-limit need --record DIR")
        return {}
    try:
        settings = RecordSettings.read(arguments.record, data, limit)
        settings.check_folder()
    except ValueError as error:
        raise UsageError(str(error)) from None
    if ranks_in(settings.folder):
        raise UsageError(
            f"{arguments.record!r} holds a recording; remove it, or name another folder"
        )
    named = parse_ranks(data)
    world_size = (
        arguments.ranks if (arguments.nnodes or os.environ.get("PET_NNODES", "1")) == "1" else None
    )
    if world_size and isinstance(named, set) and max(named, default=0) >= world_size:
        raise UsageError(f"--record-data: a job of {world_size} ranks has no rank {max(named)}")
    return {
        "COMMBACKEND_RECORD": str(settings.folder),
        "COMMBACKEND_RECORD_DATA": data,
        "COMMBACKEND_RECORD_LIMIT": str(settings.limit),
    }


def finishing_the_trace(run: Command) -> Command:
    """For `run`: ranks that are killed write no trace, but leave their logs."""

    @functools.wraps(run)
    def run_and_finish(arguments: argparse.Namespace) -> int:
        started, code = time.time(), run(arguments)
        if code and (trace := trace_path(check=False)):
            try:
                finish_trace(trace, arguments.record and parse_path(arguments.record), started)
            except (OSError, CommError) as error:  # it must not hide the job's exit status
                print(f"commbackend: the trace was not written: {error}", file=sys.stderr)
        return code

    return run_and_finish


def reading_recordings(run: Command) -> Command:
    """A recording that cannot be used is bad input, with exit status 2."""

    @functools.wraps(run)
    def run_on_recordings(arguments: argparse.Namespace) -> int:
        try:
            return run(arguments)
        except (RecordingError, PermissionError) as error:
            raise UsageError(str(error)) from None

    return run_on_recordings


def add_ignore_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ignore",
        metavar="FILE:LINE",
        action="append",
        default=[],
        type=argument_type(_parse_line),
        help="do not compare the data of this line's calls, such as timings; can be repeated",
    )


def _parse_line(text: str) -> str:
    if not (match := re.fullmatch(r"(.+?)\s*:\s*(\d+)", text.strip())):
        raise ValueError(f"{text!r} is not a line of a file; write it like train.py:40")
    return f"{Path(match[1])}:{int(match[2])}"


def progress(total: int) -> "tqdm[Any]":
    """It shows only on a terminal, and only if the work takes a while."""
    shape = "{percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
    return tqdm(total=total, bar_format=shape, delay=0.5, disable=None, leave=False)
