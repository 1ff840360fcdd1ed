"""What the framework and a plugin hand each other."""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.distributed import Store

# The tag of the transfers that the default collectives make. Users' tags are never negative.
COLLECTIVE_TAG = -1


class Transfer(abc.ABC):
    """A send or receive that has started, and that moves on without being waited for."""

    @abc.abstractmethod
    def wait(self) -> int | None:
        """Blocks until it is done. A receive from any source returns the sender. Called once."""

    def poll(self) -> bool | None:
        """Whether `wait` would return or raise at once; None if the transport cannot tell."""
        return None


@dataclass(frozen=True)
class Message:
    """One send or receive of a batch. A receive from any source has no peer."""

    is_send: bool
    tensor: Tensor
    peer: int | None
    tag: int
    #: For torch.distributed's receives: fewer bytes, of any dtype, may fill the tensor's front.
    at_most: bool = False


def _decline(*arguments: Any) -> bool:
    return False


@dataclass(frozen=True, slots=True)
class Shortcuts:
    """Optional entries that see a blocking call's arguments before the framework does.

    Nothing has been checked, and the arguments can be anything. A shortcut runs the call and
    returns True, or returns False having done nothing, and the call takes the usual path. It must
    look to its peers exactly like the `do_` method, since they may have declined. If the transport
    fails, it returns False, and the `do_` method raises the cause. Outputs come before inputs.
    """

    all_reduce: Callable[[Any, Any], bool] = _decline
    all_reduce_coalesced: Callable[[Any, Any], bool] = _decline
    broadcast: Callable[[Any, Any], bool] = _decline  # the source is a global rank
    all_gather_single: Callable[[Any, Any], bool] = _decline
    reduce_scatter_single: Callable[[Any, Any, Any], bool] = _decline
    all_to_all_single: Callable[[Any, Any], bool] = _decline  # even splits only


@dataclass(frozen=True)
class Rendezvous:
    """A rank's place in the job, and a store that all the ranks reach."""

    store: Store
    rank: int
    size: int
    local_rank: int
    #: Whether the ranks are threads of one process, each of which needs a default world of its own.
    ranks_are_threads: bool = False
