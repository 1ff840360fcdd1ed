"""Finds the line of the user's program that a call comes from."""

import functools
import gc
import sys
from types import FrameType

_PLUMBING = ("commbackend", "torch", "contextlib", "threading")


def call_site(frame: FrameType | None) -> str | None:
    """'file:line' of the first frame, from `frame` outwards, outside commbackend and torch."""
    while frame:
        module = frame.f_globals.get("__name__")
        if not is_plumbing(module):
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        if module == "commbackend._runtime.work" and frame.f_code.co_name == "_call_back":
            return None  # a future's callback: the frames beyond are whoever happened to end it
        frame = frame.f_back
    return None


@functools.cache
def is_plumbing(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    return package in _PLUMBING or package.startswith("commbackend_")


def frame_of(thread: int | None) -> FrameType | None:
    """The innermost frame of a thread, unless it has ended."""
    # These releases deadlock if a collection runs while they list the frames.
    pauses = (3, 11) <= sys.version_info < (3, 11, 9) and gc.isenabled()
    if pauses:
        gc.disable()
    try:
        return sys._current_frames().get(thread or 0)
    finally:
        if pauses:
            gc.enable()
