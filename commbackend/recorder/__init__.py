"""See what the ranks do: statistics, a timeline, profiler ranges, fuller errors, and hooks."""

from ._api import add_hook, reset, save_trace, start, statistics, stop
from ._hooks import CallInfo, Hook
from ._statistics import Row, Statistics

__all__ = [
    "CallInfo",
    "Hook",
    "Row",
    "Statistics",
    "add_hook",
    "reset",
    "save_trace",
    "start",
    "statistics",
    "stop",
]
