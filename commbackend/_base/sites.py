"""Finds the line of the user's program that a call comes from."""

from types import FrameType

_PLUMBING = ("commbackend", "torch", "contextlib", "threading")


def call_site(frame: FrameType | None) -> str | None:
    """'file:line' of the first frame, from `frame` outwards, outside commbackend and torch."""
    while frame:
        module = frame.f_globals.get("__name__") or ""
        if module == "commbackend._runtime.work" and frame.f_code.co_name == "_call_back":
            return None  # a future's callback: the frames beyond are whoever happened to end it
        package = module.partition(".")[0]
        if package not in _PLUMBING and not package.startswith("commbackend_"):
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return None
