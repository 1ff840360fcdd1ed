"""Finds the line of the user's program that a call comes from."""

import functools
import gc
import os
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import NamedTuple, TypeVar

T = TypeVar("T")

_PLUMBING = ("commbackend", "torch", "contextlib", "threading")
#: The functions in which pdb, and the IDEs' pydevd, wait for their user.
_DEBUGGER_WAITS = ("interaction", "do_wait_suspend")
_DEBUGGERS = ("pdb", "bdb", "ipdb", "IPython", "pydevd", "_pydev", "debugpy")

_looking = threading.RLock()
if sys.platform != "win32":  # or a child could begin with its collector off
    os.register_at_fork(
        before=_looking.acquire, after_in_parent=_looking.release, after_in_child=_looking.release
    )


def call_back(callback: Callable[[T], None], argument: T) -> None:
    """Hides the frames beyond from `call_site`: they are whoever happened to end some call."""
    callback(argument)


def call_site(frame: FrameType | None) -> str | None:
    """'file:line' of the first frame, from `frame` outwards, outside commbackend and torch."""
    while frame:
        if not is_plumbing(frame.f_globals.get("__name__")):
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        if frame.f_code is call_back.__code__:
            return None
        frame = frame.f_back
    return None


@functools.cache
def is_plumbing(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    return package in _PLUMBING or package.startswith("commbackend_")


class Whereabouts(NamedTuple):
    line: str | None
    #: Whether that line has called into torch or commbackend.
    in_library: bool
    in_debugger: bool = False


def whereabouts(*threads: int) -> Whereabouts:
    """Of the first of `threads` that lives."""
    return look_at(_locate, *threads)


def look_at(read: Callable[[FrameType | None], T], *threads: int) -> T:
    """What `read` makes of the innermost frame of the first of `threads` that lives."""
    # Python 3.11 can collect while it makes another thread's frame objects. That can deadlock, or
    # let the thread run on and free the frames, which crashes.
    with _looking:
        pauses = sys.version_info[:2] == (3, 11) and gc.isenabled()
        try:
            if pauses:
                gc.disable()
            # In no local: one of the frames is this one, and a cycle would keep the callers' alive.
            return read(next(filter(None, map(sys._current_frames().get, threads)), None))
        finally:
            if pauses:
                gc.enable()


def _locate(innermost: FrameType | None) -> Whereabouts:
    frame = innermost
    while frame and not (frame.f_code.co_name in _DEBUGGER_WAITS and _is_debuggers(frame)):
        frame = frame.f_back
    if frame is None:
        in_library = innermost is not None and is_plumbing(innermost.f_globals.get("__name__"))
        return Whereabouts(call_site(innermost), in_library)
    while frame and (_is_debuggers(frame) or is_plumbing(frame.f_globals.get("__name__"))):
        frame = frame.f_back
    return Whereabouts(call_site(frame), False, True)


def _is_debuggers(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(_DEBUGGERS)
