"""Run one rank of a recorded job again, alone and in this process."""

import argparse
import bdb
import os
import pdb
import runpy
import sys
import traceback
from types import TracebackType

from .._base.sites import is_plumbing
from .._status.report import spans
from ..recorder._folder import RankRecording, Recording, file_of
from ..recorder._replay import Replay
from .recording import add_ignore_flag, reading_recordings
from .usage import UsageError, argument_type, parse_path, parse_whole, stop_at_script

_TAKE_A_VALUE = ("--rank", "--ignore")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="DIR", type=parse_path, help="from run --record DIR --record-data RANKS")
    add(
        "--rank",
        metavar="R",
        type=argument_type(parse_whole),
        help="the rank to run (default: the only one that has data)",
    )
    add("--pdb", action="store_true", help="open the debugger at an exception")
    add_ignore_flag(parser)
    add("-m", "--module", action="store_true", help="the script is a module, as in python -m")
    add("script")
    add("script_arguments", metavar="...", nargs="*", help="the script's arguments")
    stop_at_script(parser, _script_index)


def _script_index(words: list[str]) -> int:
    """The script is the second word that is neither a flag nor a flag's value."""
    index, plain = 0, 0
    while index < len(words):
        word = words[index]
        plain += not word.startswith("-")
        if plain == 2:
            break
        index += 1 + (len(word) > 2 and any(flag.startswith(word) for flag in _TAKE_A_VALUE))
    return index


@reading_recordings
def run(arguments: argparse.Namespace) -> int:
    recording = _choose_rank(Recording(arguments.folder), arguments.rank)
    if not arguments.module and not os.path.exists(arguments.script):
        raise UsageError(f"there is no script {arguments.script!r}")
    replay = Replay(recording, arguments.ignore)
    replay.stand_in()
    code = _run_script(arguments)
    done = f"replayed {replay.calls:,} of the {len(recording.log):,} calls of rank {recording.rank}"
    print(f"commbackend: {done}", file=sys.stderr)
    if replay.stopped_by and not code:  # the program has caught it
        print(f"commbackend: {replay.stopped_by}", file=sys.stderr)
        return 1
    return code


def _choose_rank(recording: Recording, rank: int | None) -> RankRecording:
    if rank is None:
        kept = [
            each for each in recording.ranks if file_of(recording.folder, each, ".data").exists()
        ]
        if len(kept) > 1:
            raise UsageError(f"ranks {spans(kept)} have data; choose one with --rank")
        rank = (kept or recording.ranks)[0]
    return recording.rank(rank)


def _run_script(arguments: argparse.Namespace) -> int:
    """As Python would run it."""
    script = arguments.script
    sys.argv = [script, *arguments.script_arguments]
    sys.path.insert(
        0, os.getcwd() if arguments.module else os.path.dirname(os.path.abspath(script))
    )
    try:
        if arguments.module:
            runpy.run_module(script, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(script, run_name="__main__")
    except SystemExit as exit:
        if not isinstance(exit.code, int | None):
            print(exit.code, file=sys.stderr)
        return exit.code or 0 if isinstance(exit.code, int | None) else 1
    except bdb.BdbQuit:
        return 1
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        if arguments.pdb and frames:
            _debug(frames)
        return 1
    return 0


def _debug(frames: TracebackType) -> None:
    """At the program's own frame, if the exception comes from inside torch or from a call."""
    innermost = frames
    walker: TracebackType | None = frames
    while walker:
        if not is_plumbing(walker.tb_frame.f_globals.get("__name__")):
            innermost = walker
        walker = walker.tb_next
    innermost.tb_next = None
    pdb.post_mortem(frames)
