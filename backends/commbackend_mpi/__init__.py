"""The MPI backend, on mpi4py."""

from ._backend import MPIBackend

__all__ = ["MPIBackend"]
