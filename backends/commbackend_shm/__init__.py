"""The C++ core, and the shared-memory backend for ranks on one Linux host."""

from ._backend import ShmBackend, simd_levels
from ._handover import find_hosts
from ._native import NativeBackend

__all__ = ["NativeBackend", "ShmBackend", "find_hosts", "simd_levels"]
