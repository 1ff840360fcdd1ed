"""A link's latency and bandwidth, and the time that each collective needs on such links."""

import math
import re
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from commbackend.plugin import parse_duration, parse_size

_RATE = re.compile(r"([\d._e+-]+)\s*([kmgt]i?)?\s*(bits?|bytes?|be?)\s*(ps|/\s*s(?:ec)?)?", re.I)


def parse_latency(text: str) -> float:
    """Seconds, which can be zero."""
    return 0.0 if re.fullmatch(r"0+\.?0*\s*([a-zµμ]?s)?", text, re.I) else parse_duration(text)


def parse_bandwidth(text: str) -> float:
    """Bytes a second. Case tells `Gb/s` from `GB/s`, and a spelling that does not is refused."""
    problem = f"{text!r} is not a rate in bits or in bytes; write it like 10Gbit/s or 1.25GB/s"
    if not (match := _RATE.fullmatch(text.strip())):
        raise ValueError(problem)
    number, prefix, unit, per_second = match.groups("")
    if (unit == "b" and prefix.islower() and per_second != "ps") or unit + per_second == "BPS":
        raise ValueError(problem)
    in_bytes = unit == "B" or unit.lower().startswith("byte")
    rate = parse_size(f"{number}{prefix}b") / (1 if in_bytes else 8)
    if not rate:
        raise ValueError(f"a rate must be above zero, not {text!r}")
    return rate


@dataclass(frozen=True)
class Link:
    """Each rank has one, which carries `bandwidth` bytes a second in each direction at once."""

    latency: float = 0.0
    bandwidth: float = math.inf

    def seconds(self, primitive: str, arguments: tuple[Any, ...], rank: int, size: int) -> float:
        """What the best algorithm would take: a tree's hops, and a ring's bytes."""
        if size == 1:
            return 0.0
        op = primitive.removeprefix("do_").removesuffix("_coalesced").removesuffix("_list")
        hops, whole = math.ceil(math.log2(size)), max(map(_bytes, arguments), default=0)
        moved: int = whole
        if op == "all_to_all":
            hops, moved = 1, max(_bytes(parts) - parts[rank].nbytes for parts in arguments)
        elif op == "all_to_all_single":
            hops, moved = 1, whole * (size - 1) // size
        elif op == "all_reduce":
            moved = 2 * whole * (size - 1) // size
        elif op in ("all_gather", "reduce_scatter"):
            moved = whole * (size - 1) // size
        elif op in ("gather", "scatter"):  # all wait for the root's link
            moved = arguments[op == "gather"].nbytes * (size - 1)
        return hops * self.latency + moved / self.bandwidth


def _bytes(argument: Any) -> int:
    if isinstance(argument, list | tuple):
        return sum(tensor.nbytes for tensor in argument)
    return argument.nbytes if isinstance(argument, Tensor) else 0
