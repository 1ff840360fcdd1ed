"""Runs functions on several ranks, and checks any backend against the documented results."""

from ._conformance import check_backend, check_group
from ._report import Report
from ._run_ranks import run_ranks

__all__ = ["Report", "check_backend", "check_group", "run_ranks"]
