"""In the ranks of `commbackend run`: a script that asks for Gloo, or for nothing, gets ours."""

import atexit
import functools
import inspect
import logging
import os
import signal
import threading
import types
from typing import Any

import torch
from torch.distributed import distributed_c10d as c10d

from . import NAME

_REPLACED = {"undefined": "no backend", "gloo": "gloo", "cpu:gloo": "gloo"}
_AIDS = {"COMMBACKEND_OFF": "--off", "COMMBACKEND_DEBUG": "--debug", "COMMBACKEND_TRACE": "--trace"}


def install() -> None:
    # Every way to make a group ends in this helper, under whatever name the script imported it.
    original = c10d._new_process_group_helper
    make = _wrapped if os.environ["COMMBACKEND_RUN"] == "wrap" else _replaced

    @functools.wraps(original)
    def new_process_group(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        group, store = make(original, given)
        reached = NAME in str(given["backend"]) or hasattr(group, "companion")
        if store and not reached and (aids := [_AIDS[n] for n in _AIDS if os.environ.get(n)]):
            remedy = "; add --wrap" * (make is _replaced)
            _say(f"{' and '.join(aids)} cannot reach the groups on {given['backend']}{remedy}")
        return group, store

    c10d._new_process_group_helper = new_process_group
    atexit.register(_keep_exit_status)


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


class _WrappedGroupClass:
    """Is `ProcessGroup` in every way, but that it makes a `WrappedGroup`."""

    def __call__(self, *arguments: Any) -> Any:
        from commbackend._c10d.wrapping import WrappedGroup

        return WrappedGroup(*arguments)

    def __getattr__(self, name: str) -> Any:
        return getattr(c10d.ProcessGroup, name)

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, c10d.ProcessGroup)

    def __subclasscheck__(self, cls: type) -> bool:
        return issubclass(cls, c10d.ProcessGroup)


def _wrapped(original: Any, given: dict[str, Any]) -> Any:
    if NAME in str(given["backend"]):
        return original(**given)
    # A copy of torch's helper with one global changed, so that no other thread sees the change.
    names = original.__globals__ | {"ProcessGroup": _WrappedGroupClass()}
    helper = types.FunctionType(original.__code__, names, argdefs=original.__defaults__)
    group, store = helper(**given)
    if hasattr(group, "companion"):
        timeout = given.get("timeout") or c10d.default_pg_timeout
        group.accompany(given["global_ranks_in_group"], store, timeout)
    return group, store


@functools.cache
def _say(text: str) -> None:
    """Once for each host."""
    if os.environ.get("LOCAL_RANK", "0") == "0":
        logging.getLogger(NAME).warning("commbackend run: %s", text)


def _keep_exit_status() -> None:
    """A peer can fail over this rank's exit and be gone first. torchrun then ends this one too."""
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
