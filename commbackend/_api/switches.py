"""The switches of all of this rank's groups, present and future."""

import contextlib

from .._runtime.session import current
from .._runtime.switches import comm_off_in, parse_families


def comm_off(*families: str) -> "contextlib._GeneratorContextManager[None]":
    """A context manager and decorator within which these families, or all, send nothing."""
    return comm_off_in(lambda: current.session.switches, parse_families(families or ["all"]))


def all_reduce_comm_off(flag: bool) -> None:
    """Switches every form of all_reduce off, or on again."""
    current.session.switches.set(parse_families(["all_reduce"]), flag)


def all_gather_comm_off(flag: bool) -> None:
    """Switches every form of all_gather off, or on again."""
    current.session.switches.set(parse_families(["all_gather"]), flag)


def reduce_scatter_comm_off(flag: bool) -> None:
    """Switches every form of reduce_scatter off, or on again."""
    current.session.switches.set(parse_families(["reduce_scatter"]), flag)


def broadcast_comm_off(flag: bool) -> None:
    """Switches broadcast off, or on again."""
    current.session.switches.set(parse_families(["broadcast"]), flag)


def reduce_comm_off(flag: bool) -> None:
    """Switches reduce off, or on again."""
    current.session.switches.set(parse_families(["reduce"]), flag)


def backward_comm_off(flag: bool) -> None:
    """Switches all_gather and reduce_scatter off, or on again."""
    current.session.switches.set(parse_families(["backward"]), flag)
