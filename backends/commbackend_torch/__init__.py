"""Backends over torch's own process groups: Gloo, NCCL and XCCL."""

from ._accelerators import TorchNCCLBackend, TorchXCCLBackend
from ._gloo import TorchGlooBackend

__all__ = ["TorchGlooBackend", "TorchNCCLBackend", "TorchXCCLBackend"]
