"""The shared-memory backend, for ranks on one Linux host."""

from ._backend import ShmBackend, simd_levels
from ._handover import find_hosts

__all__ = ["ShmBackend", "find_hosts", "simd_levels"]
