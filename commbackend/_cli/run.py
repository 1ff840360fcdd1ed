"""Run a script on several ranks, with commbackend in place of Gloo."""

import argparse
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .._base.errors import CommError
from .._base.rank_exit import launcher_folder, take_note
from .._base.values import parse_count
from .._runtime.switches import parse_families
from .._setup.selection import check_spec
from .._setup.world import default_spec
from .failures import Failure, report, signal_group
from .recording import add_record_flags, finishing_the_trace, record_variables
from .torchrun_settings import check_replaceable, check_values, host_store
from .usage import (
    UsageError,
    argument_type,
    parse_path,
    parse_whole,
    require_writable,
    stop_at_script,
)

_PLACEMENT_FLAGS = (
    "nnodes",
    "node-rank",
    "master-addr",
    "master-port",
    "local-addr",
    "rdzv-backend",
    "rdzv-endpoint",
    "rdzv-id",
    "rdzv-conf",
)
_OTHER_FLAGS = ("max-restarts", "monitor-interval", "log-dir", "redirects", "tee")
_SWITCHES = ("standalone", "no-python")
_TAKE_NO_VALUE = ("help", "debug", "wrap", "module", *_SWITCHES)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "-n",
        *_spellings("nproc-per-node"),
        dest="ranks",
        metavar="N",
        required=not os.environ.get(_variable("nproc-per-node")),
        type=argument_type(parse_count),
        help="the number of ranks on this host",
    )
    add(
        "--replace",
        metavar="N",
        type=argument_type(parse_whole),
        help="start a replacement for a rank that dies, up to N times on this host",
    )
    add("--backend", metavar="SPEC", help="a config string (default: COMMBACKEND, or auto)")
    add(
        "--off",
        metavar="FAMILIES",
        action="append",
        help="the calls that send nothing, such as all_reduce,broadcast",
    )
    add("--debug", action="store_true", help="check that the ranks' calls match, on any backend")
    add("--wrap", action="store_true", help="keep the script's own backends, NCCL included")
    add("--trace", metavar="FILE", type=parse_path, help="record every call in FILE")
    add_record_flags(parser)
    add("-m", "--module", action="store_true", help="the script is a module, as in python -m")
    add("script")
    add("script_arguments", metavar="...", nargs=argparse.REMAINDER, help="the script's arguments")
    torchrun = parser.add_argument_group("passed on to torchrun")
    for flag in (*_PLACEMENT_FLAGS, *_OTHER_FLAGS):
        torchrun.add_argument(*_spellings(flag), dest=flag, metavar="VALUE")
    for flag in _SWITCHES:
        torchrun.add_argument(*_spellings(flag), dest=flag, action="store_true")
    stop_at_script(parser, _script_index)


@finishing_the_trace
def run(arguments: argparse.Namespace) -> int:
    # Imported here, so that the other subcommands do not wait for it.
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    try:
        settings = torchrun.parse_args(_torchrun_arguments(arguments))
    except ValueError as error:
        raise UsageError(f"one of torchrun's PET_ variables is not a number: {error}") from None
    settings.training_script_args = arguments.script_arguments
    _check_script(settings)
    check_values(settings)
    if arguments.replace:
        check_replaceable(settings, arguments.wrap)
    os.environ.update(_environment(arguments))
    _store = host_store(settings)  # it must live as long as the job
    with launcher_folder() as folder:
        try:
            if arguments.replace:
                from .replacing import run_replacing

                return run_replacing(settings, arguments.replace, folder)
            torchrun.run(settings)
        except ChildFailedError as error:
            return report(_failures(error.failures, folder))
        except SignalException as error:  # it has been passed on, and the ranks have ended
            return 128 + error.sigval
        except CommError:
            raise
        except (ValueError, AssertionError, RuntimeError) as error:
            raise CommError(f"torchrun: {error}") from error
    return 0


def _spellings(flag: str) -> list[str]:
    return list(dict.fromkeys([f"--{flag}", f"--{flag.replace('-', '_')}"]))


def _variable(flag: str) -> str:
    """Where torchrun reads a flag that is not given."""
    return f"PET_{flag.replace('-', '_').upper()}"


def _script_index(words: list[str]) -> int:
    switches = [spelling for flag in _TAKE_NO_VALUE for spelling in _spellings(flag)]
    index = 0
    while index < len(words) and (word := words[index]).startswith("-"):
        if word == "--":
            return index + 1
        if word.startswith("--"):  # it can be abbreviated
            takes_value = "=" not in word and not any(s.startswith(word) for s in switches)
        else:
            takes_value = word.endswith("n")
        index += 1 + takes_value
    return index


def _environment(arguments: argparse.Namespace) -> dict[str, str]:
    """The variables that tell the ranks what to do, each checked as the ranks would check it."""
    if os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1":
        raise UsageError("TORCH_DEVICE_BACKEND_AUTOLOAD keeps torch from loading us; unset it")
    spec = default_spec() if arguments.backend is None else arguments.backend
    off = ",".join(arguments.off or [os.environ.get("COMMBACKEND_OFF", "")])
    try:
        check_spec(spec)
        parse_families([off])
    except (CommError, ValueError) as error:
        raise UsageError(str(error)) from None
    mode = "wrap" if arguments.wrap else "1"
    variables = {"COMMBACKEND_RUN": mode, "COMMBACKEND": spec, "COMMBACKEND_OFF": off}
    if arguments.debug:
        variables["COMMBACKEND_DEBUG"] = "1"
    if arguments.trace:
        require_writable(arguments.trace)
        variables["COMMBACKEND_TRACE"] = str(arguments.trace.absolute())
    return variables | record_variables(arguments)


def _check_script(settings: argparse.Namespace) -> None:
    script = settings.training_script
    if settings.no_python:
        if not shutil.which(script):
            raise UsageError(f"there is no program {script!r}")
    elif not settings.module and not os.path.exists(script):
        raise UsageError(f"there is no script {script!r}")


def _torchrun_arguments(arguments: argparse.Namespace) -> list[str]:
    given = vars(arguments)
    words = [f"--nproc-per-node={arguments.ranks}"] if arguments.ranks else []
    if not (given["master-port"] or os.environ.get(_variable("master-port"))):
        words += ["--master-port=0"]  # for `host_store` to choose
    flags = (*_PLACEMENT_FLAGS, *_OTHER_FLAGS)
    words += [f"--{flag}={given[flag]}" for flag in flags if given[flag] is not None]
    words += [f"--{flag}" for flag in (*_SWITCHES, "module") if given[flag]]
    return [*words, "--", arguments.script]


def _failures(ended: Mapping[int, Any], folder: Path) -> list[Failure]:
    """torchrun lists first the rank whose end made it stop the others."""
    failures = []
    for position, (rank, process) in enumerate(ended.items()):
        signal_group(process.pid)
        failures.append(
            Failure(rank, process.exitcode, take_note(folder, process.pid), not position)
        )
    return failures
