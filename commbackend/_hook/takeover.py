"""In the ranks of `commbackend run`: a script that asks for Gloo, or for nothing, gets ours."""

import atexit
import functools
import inspect
import logging
import os
import signal
import threading
from typing import Any

import torch
from torch.distributed import distributed_c10d as c10d

from .._base.rank_exit import attach_to_launcher
from . import NAME

_REPLACED = {"undefined": "no backend", "gloo": "gloo", "cpu:gloo": "gloo"}
_AIDS = {
    "COMMBACKEND_OFF": "--off",
    "COMMBACKEND_DEBUG": "--debug",
    "COMMBACKEND_TRACE": "--trace",
    "COMMBACKEND_RECORD": "--record",
}


def install() -> None:
    # `init_process_group` and `new_group` end in this helper, however they were imported.
    original = c10d._new_process_group_helper
    make = _wrapped if os.environ["COMMBACKEND_RUN"] == "wrap" else _replaced

    @functools.wraps(original)
    def new_process_group(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        group, store = make(original, given)
        backend = str(given["backend"])
        missed = ",".join(part for part in backend.split(",") if NAME not in part)
        aids = " and ".join(_AIDS[name] for name in _AIDS if os.environ.get(name))
        if store and missed and aids and not (make is _wrapped and _can_wrap(group, backend)):
            remedy = "; add --wrap" * (make is _replaced)
            _say(f"{aids} cannot reach the groups on {missed}{remedy}")
        return group, store

    c10d._new_process_group_helper = new_process_group
    atexit.register(_keep_exit_status)
    attach_to_launcher()


def replacement(asked: str, spec: str, has_gpus: bool, release: tuple[int, ...]) -> str:
    """The torch backend that a script gets, if it asks for `asked` under this config string."""
    if asked not in _REPLACED:
        return asked
    if asked == "undefined" or not has_gpus or spec.partition("(")[0].strip().lower() != "auto":
        return NAME
    # `auto` would bind a GPU and start NCCL, which a script that chose Gloo has not asked for.
    return f"cpu:{NAME},cuda:gloo" if release >= (2, 16) else asked


def _replaced(original: Any, given: dict[str, Any]) -> Any:
    asked, spec = str(given["backend"]), os.environ.get("COMMBACKEND", "").strip() or "auto"
    release = tuple(map(int, torch.__version__.split(".")[:2]))
    backend = replacement(asked, spec, torch.cuda.device_count() > 0, release)
    if backend != asked:
        given["backend"] = backend
        _say(f"the script asks for {_REPLACED[asked]}, and gets commbackend on {spec}")
    return original(**given)


def _wrapped(original: Any, given: dict[str, Any]) -> Any:
    group, store = original(**given)
    if _can_wrap(group, str(given["backend"])):
        from .. import _public  # noqa: F401
        from .._c10d.wrapping import accompany

        timeout = given.get("timeout") or c10d.default_pg_timeout
        accompany(group, given["global_ranks_in_group"], timeout.total_seconds())
    return group, store


def _can_wrap(group: object, backend: str) -> bool:
    """A companion's ranks must meet: `fake` has no peers, and `mpi` no store."""
    is_torchs = type(group) is c10d.ProcessGroup  # a subclass can go round the dispatcher
    return is_torchs and NAME not in backend and backend not in ("fake", "mpi")


@functools.cache
def _say(text: str) -> None:
    """Once for each host."""
    if os.environ.get("LOCAL_RANK", "0") == "0":
        logging.getLogger(NAME).warning("commbackend run: %s", text)


def _keep_exit_status() -> None:
    """A peer can fail over this rank's exit and be gone first. torchrun then ends this one too."""
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
