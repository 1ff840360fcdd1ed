"""The backend on UCX, for ranks on any Linux hosts."""

from ._backend import UcxBackend

__all__ = ["UcxBackend"]
