"""Run a script on several ranks, with commbackend in place of Gloo."""

import argparse
import os
import shutil
import signal
import sys
from collections.abc import Iterable
from typing import Any

from .._base.errors import CommError
from .._base.values import parse_count
from .._runtime.switches import parse_families
from .._setup.selection import check_spec
from .._setup.world import default_spec
from .usage import UsageError, argument_type, parse_path, require_writable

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
    add("-m", "--module", action="store_true", help="the script is a module, as in python -m")
    add("script")
    add("script_arguments", metavar="...", nargs=argparse.REMAINDER, help="the script's arguments")
    torchrun = parser.add_argument_group("passed on to torchrun")
    for flag in (*_PLACEMENT_FLAGS, *_OTHER_FLAGS):
        torchrun.add_argument(*_spellings(flag), dest=flag, metavar="VALUE")
    for flag in _SWITCHES:
        torchrun.add_argument(*_spellings(flag), dest=flag, action="store_true")
    parse = parser.parse_known_args

    def parse_up_to_script(words: list[str], namespace: Any) -> Any:
        # argparse would first try every word as one of its flags, those after the script too.
        end = _script_index(words) + 1
        namespace, unknown = parse(words[:end], namespace)
        namespace.script_arguments = words[end:]
        return namespace, unknown

    parser.parse_known_args = parse_up_to_script  # type: ignore[assignment, method-assign]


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
    os.environ.update(_environment(arguments))
    try:
        torchrun.run(settings)
    except ChildFailedError as error:
        return _report(error.failures.items())
    except SignalException as error:  # torchrun has passed it on, and seen the ranks end
        return 128 + error.sigval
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
    return variables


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
    if not any(given[flag] or os.environ.get(_variable(flag)) for flag in _PLACEMENT_FLAGS):
        # A free port lets jobs run side by side, and the host's name need not resolve.
        words += ["--standalone", "--local-addr=127.0.0.1"]
    flags = (*_PLACEMENT_FLAGS, *_OTHER_FLAGS)
    words += [f"--{flag}={given[flag]}" for flag in flags if given[flag] is not None]
    words += [f"--{flag}" for flag in (*_SWITCHES, "module") if given[flag]]
    return [*words, "--", arguments.script]


def _report(failures: Iterable[tuple[int, Any]]) -> int:
    """The status of the rank at fault. Its peers end on an exception, or on torchrun's signal."""
    codes = {rank: failure.exitcode for rank, failure in failures}
    rank = min(codes, key=lambda rank: ({1: 1, -signal.SIGTERM: 2}.get(codes[rank], 0), rank))
    code: int = codes[rank]
    if code == 1:  # any of these can be the cause, and their tracebacks say which
        return code
    how = f"exited with status {code}" if code > 0 else f"died: {signal.strsignal(-code)}"
    print(f"commbackend: rank {rank} {how}", file=sys.stderr)
    return code if code > 0 else 128 - code
