"""See what the ranks do: recordings, statistics, a timeline, fuller errors, and hooks."""

from . import _job_trace  # noqa: F401  (it offers itself to the groups that COMMBACKEND_TRACE covers)
from ._api import add_hook, record, reset, save_trace, start, statistics, stop
from ._hooks import CallInfo, Hook
from ._statistics import Row, Statistics

__all__ = [
    "CallInfo",
    "Hook",
    "Row",
    "Statistics",
    "add_hook",
    "record",
    "reset",
    "save_trace",
    "start",
    "statistics",
    "stop",
]
