"""Where `commbackend replay` takes the place of the job's other ranks, as groups are made."""

from typing import Protocol

from torch.distributed import Store

from .._group.backend import Backend
from .._group.state import Origin
from .._ops.transport import Rendezvous


class StandIn(Protocol):
    #: The recorded rank's place in its job, with a store that only this process uses.
    place: Rendezvous

    def build(self, store: Store, rank: int, timeout: float, origin: Origin) -> Backend:
        """A group that meets nobody, whatever backend the program has asked for."""


stand_in: StandIn | None = None
