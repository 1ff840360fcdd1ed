"""The part of `Backend` that does not communicate: who is in a group, its switches, and its end."""

import contextlib
from collections.abc import Mapping
from typing import Any, final

from torch.distributed import Store

from .._base.values import Timeout, parse_duration
from .._ops.primitives import Primitives
from .._runtime.switches import comm_off_in, parse_families
from .state import GroupState, Origin

DEFAULT_TIMEOUT = 1800.0


class Membership(Primitives):
    #: The parsed options of its config string.
    options: Mapping[str, Any]
    #: This process's rank among those on its host.
    local_rank: int

    @final
    def __init__(
        self,
        store: Store,
        rank: int,
        size: int,
        timeout: Timeout = DEFAULT_TIMEOUT,
        options: Mapping[str, Any] | None = None,
        *,
        _origin: Origin | None = None,
    ) -> None:
        """Every member calls this together. A plugin's set-up goes in `do_connect`."""
        origin = _origin or Origin(tuple(range(size)), rank)
        self.store, self.rank, self.size = store, rank, size
        self.timeout, self.options = parse_duration(timeout), dict(options or {})
        self.ranks, self.group_name = origin.ranks, origin.name
        self.local_rank, self.parent = origin.local_rank, origin.parent
        self._commbackend = GroupState(self, origin)
        self._commbackend.connect()

    def __repr__(self) -> str:
        return f"<{self.get_backend()} group {self.group_name!r}, rank {self.rank} of {self.size}>"

    def share(self, value: Any) -> list[Any]:
        """For `do_connect`: every member's JSON value, by group rank. It raises if one fails."""
        return self._commbackend.bootstrap.share(value)

    def get_rank(self) -> int:
        """This process's rank within the group."""
        return self.rank

    def get_world_size(self) -> int:
        """The number of ranks in the group."""
        return self.size

    def get_local_rank(self) -> int:
        """This process's rank among those on its host."""
        return self.local_rank

    def get_global_rank(self, group_rank: int) -> int:
        """The global rank of a member."""
        if not 0 <= group_rank < len(self.ranks):
            raise ValueError(f"group {self.group_name!r} has no group rank {group_rank}")
        return self.ranks[group_rank]

    def get_group_rank(self, global_rank: int) -> int:
        """The rank within the group of a global rank."""
        if global_rank not in self.ranks:
            raise ValueError(f"rank {global_rank} is not in group {self.group_name!r}")
        return self.ranks.index(global_rank)

    def get_backend(self) -> str:
        """The backend's name, such as 'shm' or 'cpu:shm,cuda:nccl'."""
        return self._commbackend.backend_name

    def abort(self) -> None:
        """Fails the group on every rank, and wakes any thread that is blocked in its calls."""
        self._commbackend.health.abort_local("called abort")

    def destroy_process_group(self) -> None:
        """Finishes this rank's async calls and frees the group. It does not wait for the peers.

        Destroying the default world destroys every group.
        """
        self._commbackend.end()

    def comm_off(self, *families: str) -> "contextlib._GeneratorContextManager[None]":
        """A context manager and decorator within which these families, or all, send nothing."""
        return comm_off_in(lambda: self._commbackend.switches, parse_families(families or ["all"]))

    def all_reduce_comm_off(self, flag: bool) -> None:
        """Switches every form of all_reduce off, or on again."""
        self._commbackend.switches.set(parse_families(["all_reduce"]), flag)

    def all_gather_comm_off(self, flag: bool) -> None:
        """Switches every form of all_gather off, or on again."""
        self._commbackend.switches.set(parse_families(["all_gather"]), flag)

    def reduce_scatter_comm_off(self, flag: bool) -> None:
        """Switches every form of reduce_scatter off, or on again."""
        self._commbackend.switches.set(parse_families(["reduce_scatter"]), flag)

    def broadcast_comm_off(self, flag: bool) -> None:
        """Switches broadcast off, or on again."""
        self._commbackend.switches.set(parse_families(["broadcast"]), flag)

    def reduce_comm_off(self, flag: bool) -> None:
        """Switches reduce off, or on again."""
        self._commbackend.switches.set(parse_families(["reduce"]), flag)

    def backward_comm_off(self, flag: bool) -> None:
        """Switches all_gather and reduce_scatter off, or on again."""
        self._commbackend.switches.set(parse_families(["backward"]), flag)
