"""The backend for CPU jobs on several hosts: `shm` within each, and another engine between them."""

from ._backend import HybridBackend

__all__ = ["HybridBackend"]
