"""Reading arguments. Whatever is wrong with one becomes a one-line `UsageError`."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, TypeVar

T = TypeVar("T")


class UsageError(Exception):
    """The command cannot be done as typed. Nothing has been started."""


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def argument_type(parse: Callable[[str], T]) -> Callable[[str], T]:
    """Lets a parser's own message through, which argparse replaces for a ValueError."""

    def convert(text: str) -> T:
        try:
            return parse(text)
        except (ValueError, OSError) as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def parse_whole(text: str) -> int:
    """A whole number, which can be 0."""
    if not text.strip().isdecimal():
        raise ValueError(f"{text!r} is not a whole number")
    return int(text)


def parse_path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def require_writable(path: Path) -> None:
    """Tries the file itself, and leaves it as it was."""
    try:
        existed = os.path.lexists(path)
        path.open("ab").close()
        if not existed:
            path.unlink()
    except OSError as error:
        raise UsageError(f"cannot write {str(path)!r}: {error.strerror}") from None


def stop_at_script(
    parser: argparse.ArgumentParser, script_index: Callable[[list[str]], int]
) -> None:
    """argparse would first try every word as one of its flags, those after the script too."""
    parse = parser.parse_known_args

    def parse_up_to_script(words: list[str], namespace: Any) -> Any:
        end = script_index(words) + 1
        namespace, unknown = parse(words[:end], namespace)
        namespace.script_arguments = words[end:]
        return namespace, unknown

    parser.parse_known_args = parse_up_to_script  # type: ignore[assignment, method-assign]
