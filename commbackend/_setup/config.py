"""Config strings: `name`, `name(key=value, ...)`, or `cpu:shm(buffer=8MiB),cuda:nccl`."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from .._base.errors import ConfigError, unknown_name

AUTO = "auto"
NAME_PATTERN = r"[a-z_][\w.-]*"

_ENTRY = re.compile(
    rf"(?:(?P<device>\w+)\s*:\s*)?(?P<name>{NAME_PATTERN})\s*(?:\((?P<options>.*)\))?",
    re.IGNORECASE | re.DOTALL,
)


@dataclass(frozen=True)
class Choice:
    """One entry of a config string. Without a device, the backend serves all that it can."""

    device: str | None
    name: str
    options: Mapping[str, str]

    def parse_options(self, parsers: Mapping[str, Callable[[str], Any]]) -> dict[str, Any]:
        values = {}
        for key, text in self.options.items():
            if key not in parsers:
                raise ConfigError(unknown_name(f"{self.name} option", key, parsers))
            try:
                values[key] = parsers[key](text)
            except ValueError as error:
                raise ConfigError(f"{self.name} option {key!r}: {error}") from None
        return values


def parse_spec(spec: str) -> list[Choice]:
    if not isinstance(spec, str):
        raise TypeError(f"a backend is named by a string such as 'shm', not by {spec!r}")
    try:
        choices = [_parse_entry(entry) for entry in split_on_commas(spec)]
        devices = [choice.device for choice in choices]
        if not choices:
            raise ValueError("it names no backend")
        if len(choices) > 1 and None in devices:
            raise ValueError("several backends each need a device, as in 'cpu:shm,cuda:nccl'")
        if len(set(devices)) < len(devices):
            raise ValueError("it names a device twice")
    except ValueError as error:
        raise ConfigError(f"cannot read the config string {spec!r}: {error}") from None
    return choices


def for_device(spec: str, device: str) -> str:
    """The part of a config string that serves one device."""
    for entry, choice in zip(split_on_commas(spec), parse_spec(spec), strict=True):
        if choice.device in (None, device):
            return entry if choice.device else f"{device}:{entry}"
    raise ConfigError(f"the config string {spec!r} names no backend for {device}")


def _parse_entry(entry: str) -> Choice:
    match = _ENTRY.fullmatch(entry)
    if not match:
        raise ValueError(f"{entry!r} is not of the form name, name(key=value) or device:name")
    options = {}
    for option in split_on_commas(match["options"] or ""):
        key, _, value = (part.strip() for part in option.partition("="))
        key = key.lower().replace("-", "_")
        if not value:
            raise ValueError(f"the option {key!r} needs a value, as in {key}=...")
        if key in options:
            raise ValueError(f"the option {key!r} is given twice")
        options[key] = value.strip("'\"")
    return Choice(match["device"] and match["device"].lower(), match["name"].lower(), options)


def split_on_commas(text: str) -> list[str]:
    """Splits at the commas outside parentheses: an option's value can be a config string."""
    parts, depth = [""], 0
    for character in text:
        depth += (character == "(") - (character == ")")
        if depth < 0:
            break
        if character == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += character
    if depth:
        raise ValueError("its parentheses do not match")
    return [part.strip() for part in parts if part.strip()]
