"""Runs functions on several ranks, and checks any backend against the documented results."""

from ._run_ranks import run_ranks

__all__ = ["run_ranks"]
