"""Backends that stand in front of another: `compress` and `delay`."""

from ._compress import CompressBackend
from ._delay import DelayBackend

__all__ = ["CompressBackend", "DelayBackend"]
