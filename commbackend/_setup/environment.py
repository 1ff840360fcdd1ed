"""The variables that turn on debugging aids, read whenever a group is built."""

import os
import re
from collections.abc import Container, Iterable
from pathlib import Path
from typing import NamedTuple

from .._base.errors import ConfigError
from .._base.values import as_integer, parse_bool, parse_size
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
    try:
        path = Path(text).expanduser().absolute()
    except RuntimeError:
        raise ConfigError(f"COMMBACKEND_TRACE: {text!r} names an unknown home folder") from None
    in_writable_folder = os.path.isdir(path.parent) and os.access(path.parent, os.W_OK)
    if check and (os.path.isdir(path) or not in_writable_folder):
        raise ConfigError(f"COMMBACKEND_TRACE must name a file in a writable folder, not {text!r}")
    return path


DEFAULT_RECORD_LIMIT = "4GiB"
_LEAST_RECORD_LIMIT = 64 << 10
_MOST_RANKS = 1 << 20


class RecordSettings(NamedTuple):
    folder: Path
    #: The ranks that keep what they receive.
    data_ranks: Container[int]
    limit: int

    @classmethod
    def read(
        cls, folder: str | os.PathLike[str], data: str | Iterable[int], limit: str | int
    ) -> "RecordSettings":
        if not os.fspath(folder).strip():
            raise ValueError("a recording needs the name of a folder")
        if (size := parse_size(limit)) < _LEAST_RECORD_LIMIT:
            raise ValueError(f"a recording's limit must be at least 64KiB, not {limit!r}")
        if isinstance(data, str):
            ranks = parse_ranks(data)
        elif isinstance(data, Iterable):
            ranks = {as_integer(rank, "a rank") for rank in data}
        else:
            raise TypeError(f'data must be ranks, such as [2] or "all", not {data!r}')
        return cls(Path(os.path.expanduser(folder)).absolute(), ranks, size)

    def check_folder(self) -> None:
        nearest = next(filter(os.path.lexists, (self.folder, *self.folder.parents)))
        if not (os.path.isdir(nearest) and os.access(nearest, os.W_OK)):
            text = f"cannot record in {str(self.folder)!r}"
            raise ValueError(f"{text}: {str(nearest)!r} is not a writable folder")


def parse_ranks(text: str) -> set[int] | range:
    """From '2', '0-3, 8' or 'all'."""
    if text.strip().lower() == "all":
        return range(_MOST_RANKS)
    ranks: set[int] = set()
    for word in re.sub(r"\s*-\s*", "-", text).replace(",", " ").split():
        match = re.fullmatch(r"(\d+)(?:-(\d+))?", word)
        if not match or not int(match[1]) <= (last := int(match[2] or match[1])) < _MOST_RANKS:
            raise ValueError(f"{text!r} is not a list of ranks; write it like 2, 0-3,8 or all")
        ranks.update(range(int(match[1]), last + 1))
    return ranks


def record_settings() -> RecordSettings | None:
    folder, data, limit = (
        os.environ.get(f"COMMBACKEND_RECORD{suffix}", "").strip()
        for suffix in ("", "_DATA", "_LIMIT")
    )
    if not folder:
        if data:
            raise ConfigError("COMMBACKEND_RECORD_DATA needs a folder in COMMBACKEND_RECORD")
        return None
    try:
        settings = RecordSettings.read(folder, data, limit or DEFAULT_RECORD_LIMIT)
        settings.check_folder()
    except ValueError as error:
        raise ConfigError(f"COMMBACKEND_RECORD: {error}") from None
    return settings
