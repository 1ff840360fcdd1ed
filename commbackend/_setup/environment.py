"""The variables that turn on debugging aids, read whenever a group is built."""

import os
from pathlib import Path

from .._base.errors import ConfigError
from .._base.values import parse_bool
from .._runtime.session import Session
from .._runtime.switches import parse_families

#: The common options that a variable can set too, with their defaults.
DEBUG_OPTIONS = {"debug": False, "debug_sites": True, "debug_finite": False}


def debug_settings() -> dict[str, bool]:
    settings = {}
    for option in DEBUG_OPTIONS:
        variable = f"COMMBACKEND_{option.upper()}"
        if text := os.environ.get(variable, "").strip():
            try:
                settings[option] = parse_bool(text)
            except ValueError as error:
                raise ConfigError(f"{variable}: {error}") from None
    return settings


def apply_switches(session: Session) -> None:
    try:
        families = parse_families([os.environ.get("COMMBACKEND_OFF", "")])
    except ValueError as error:
        raise ConfigError(f"COMMBACKEND_OFF: {error}") from None
    if families != session.off_by_environment:  # a later group must not undo the program's setters
        session.switches.set(session.off_by_environment, False)
        session.switches.set(families, True)
        session.off_by_environment = families


def trace_path(check: bool) -> Path | None:
    text = os.environ.get("COMMBACKEND_TRACE", "").strip()
    if not text:
        return None
    path = Path(text).expanduser().absolute()
    if check and (path.is_dir() or not os.access(path.parent, os.W_OK)):
        raise ConfigError(f"COMMBACKEND_TRACE must name a file in a writable folder, not {text!r}")
    return path
