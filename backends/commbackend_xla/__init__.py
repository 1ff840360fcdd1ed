"""The `xla` backend: torch-xla's own collectives, for XLA tensors."""

from ._backend import XLABackend

__all__ = ["XLABackend"]
