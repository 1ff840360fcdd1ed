"""Programs that know only torch.distributed. Each returns what its rank has seen."""

from . import calls, handles, memory, training  # noqa: F401 (importing one adds its programs)
from .common import MEASUREMENTS, NEED_A_BACKEND, PROGRAMS, W

__all__ = ["MEASUREMENTS", "NEED_A_BACKEND", "PROGRAMS", "W"]
