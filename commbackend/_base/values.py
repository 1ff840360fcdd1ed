"""Reads values as people type them. Each function raises with the cause."""

import contextlib
import math
import operator
import re
from collections.abc import Callable
from datetime import timedelta
from fractions import Fraction
from typing import Any

from .errors import unknown_name

Timeout = timedelta | float | str

_QUANTITY = re.compile(r"((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?)\s*([a-zµμ]*)")
_BYTES = {"": 1, "b": 1, "byte": 1, "bytes": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_SECONDS = {
    unit: seconds
    for units, seconds in (
        (("ns", "nsec", "nanosecond", "nanoseconds"), Fraction(1, 10**9)),
        (("us", "µs", "μs", "usec", "microsecond", "microseconds"), Fraction(1, 10**6)),
        (("ms", "msec", "millisecond", "milliseconds"), Fraction(1, 1000)),
        (("", "s", "sec", "secs", "second", "seconds"), Fraction(1)),
        (("m", "min", "mins", "minute", "minutes"), Fraction(60)),
        (("h", "hr", "hour", "hours"), Fraction(3600)),
    )
    for unit in units
}
_LONGEST_SECONDS = 365 * 86400  # far inside what locks, futexes and torch can count


def parse_size(text: str | int) -> int:
    """Bytes from '512', '32MiB', '32M' (powers of 1024), '1.5GB' or '32mb' (powers of 1000)."""
    match = _QUANTITY.fullmatch(str(text).strip().lower().replace("_", ""))
    if not match or match[2] not in _BYTES:
        raise ValueError(f"{text!r} is not a size; write it like 512, 32MiB or 1.5GB")
    return int(Fraction(match[1]) * _BYTES[match[2]])


def parse_duration(value: Timeout) -> float:
    """Seconds from a timedelta, a number of seconds, or text like '30s' and '5m'."""
    if isinstance(value, str):
        match = _QUANTITY.fullmatch(value.strip().lower())
        if not match or match[2] not in _SECONDS:
            raise ValueError(f"{value!r} is not a time; write it like 500ms, 30s or 5m")
        seconds = float(Fraction(match[1]) * _SECONDS[match[2]])
    else:
        try:
            seconds = value.total_seconds() if isinstance(value, timedelta) else float(value)
        except TypeError:
            raise TypeError(f"{value!r} is not a time; pass seconds or a timedelta") from None
    if math.isnan(seconds) or seconds <= 0:
        raise ValueError(f"a time must be above zero, not {value!r}")
    return min(seconds, _LONGEST_SECONDS)


def as_integer(value: Any, label: str) -> int:
    """NumPy's integers and torch's count, and a bool does not."""
    if not isinstance(value, bool):
        with contextlib.suppress(TypeError):
            return operator.index(value)
    raise TypeError(f"{label} must be an integer, not {value!r}")


def parse_count(text: str) -> int:
    """A whole number, at least 1."""
    if not text.strip().isdecimal() or int(text) < 1:
        raise ValueError(f"{text!r} is not a whole number above zero")
    return int(text)


def parse_bool(text: str) -> bool:
    """True for true, yes, on and 1; False for false, no, off and 0."""
    word = text.strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError(f"{text!r} is neither true nor false")
    return word in ("true", "yes", "on", "1")


def one_of(*words: str) -> Callable[[str], str]:
    """A parser that accepts these lower-case words, in any case."""

    def parse(text: str) -> str:
        word = text.strip().lower()
        if word not in words:
            raise ValueError(unknown_name("value", word, words))
        return word

    return parse
