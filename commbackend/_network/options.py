"""The options `interface`, `ports` and `patience`."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from .._base.values import parse_duration

# Linux counts keepalive in whole seconds, and a connection's patience in 31 bits of milliseconds.
_LEAST_PATIENCE, _MOST_PATIENCE = 2.0, 86400.0


@dataclass(frozen=True)
class NetworkOptions:
    #: The only interfaces to use, and the option or variable that names them.
    interfaces: tuple[str, ...] = ()
    named_by: str = ""
    ports: range | None = None
    patience: float = 30.0


def parse_interfaces(text: str) -> tuple[str, ...]:
    """In a config string, a comma would start the next option."""
    if not (names := text.replace(",", " ").replace("+", " ").split()):
        raise ValueError("expected the name of a network interface, such as eth0 or eth0+eth1")
    return tuple(names)


def parse_ports(text: str) -> range:
    match = re.fullmatch(r"([0-9]{1,5})(?:\s*(?:-|\u2013|:|\.\.)\s*([0-9]{1,5}))?", text.strip())
    first, last = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    if not 0 < first <= last < 1 << 16:
        raise ValueError(f"{text!r} is not a range of TCP ports; write it like 24000-24063")
    return range(first, last + 1)


def parse_patience(text: str) -> float:
    if not _LEAST_PATIENCE <= (seconds := parse_duration(text)) <= _MOST_PATIENCE:
        raise ValueError(f"{text!r} is not from 2s to 24h")
    return seconds


def spell_ports(ports: range) -> str:
    return f"{ports[0]}-{ports[-1]}"


NETWORK_OPTIONS: Mapping[str, Callable[[str], Any]] = {
    "interface": parse_interfaces,
    "ports": parse_ports,
    "patience": parse_patience,
}
