"""A group's identity and lifetime: who is in it, how it is built, and how it ends."""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, final

import torch
from torch.distributed import PrefixStore, Store

from ._checks import Checks
from ._dispatch import Dispatcher
from ._meeting import Meeting
from ._primitives import NO_SHORTCUTS, Primitives
from ._session import Session, current
from ._switches import Switchable, Switches
from ._values import Timeout, parse_duration

if TYPE_CHECKING:
    from ._backend import Backend

DEFAULT_TIMEOUT = 1800.0


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where a group comes from. The framework fills it in; a group built by hand is a world."""

    ranks: tuple[int, ...]
    local_rank: int
    name: str = "world"
    spec: str = "auto"  # what its subgroups are built from
    backend: str = ""
    parent: "Backend | None" = None
    inner: bool = False  # a part of another backend, which applies the switches and closes it
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # the common options


class Group(Primitives, Switchable):
    #: A store that only this group's members use.
    store: Store
    #: The members' global ranks, in group order.
    ranks: tuple[int, ...]
    #: Seconds that a call may wait for a peer.
    timeout: float
    #: The parsed options of its config string.
    options: Mapping[str, Any]
    #: The group's name in messages.
    group_name: str
    #: This process's rank among those on its host.
    local_rank: int
    #: The group that this one was made from, if any.
    parent: "Backend | None"

    _dispatcher: Dispatcher
    #: Stands in for `_destroy` on a world that torch.distributed may be using too.
    _on_destroy: Callable[[], None] | None = None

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
        self._origin = origin = _origin or Origin(tuple(range(size)), rank)
        self.store, self.rank, self.size = store, rank, size
        self.timeout, self.options = parse_duration(timeout), dict(options or {})
        self.ranks, self.group_name = origin.ranks, origin.name
        self.local_rank, self.parent = origin.local_rank, origin.parent
        self._subgroup_counts: collections.Counter[tuple[int, ...]] = collections.Counter()
        self._shortcuts = NO_SHORTCUTS
        self._connect()

    def __repr__(self) -> str:
        return f"<{self.get_backend()} group {self.group_name!r}, rank {self.rank} of {self.size}>"

    def share(self, value: Any) -> list[Any]:
        """For `do_connect`: every member's JSON value, by group rank. It raises if one fails."""
        return self._meeting.share(value)

    def dead_ranks(self) -> Sequence[int]:
        """For a plugin to override: the group ranks that it knows to have died."""
        return ()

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
        return self._origin.backend or type(self).__name__

    def abort(self) -> None:
        """Fails the group on every rank, and wakes any thread that is blocked in its calls."""
        self._dispatcher.abandon("called abort")

    def destroy_process_group(self) -> None:
        """Finishes this rank's async calls and frees the group. It does not wait for the peers.

        Destroying the default world destroys every group.
        """
        if self._on_destroy:
            self._on_destroy()
        else:
            self._destroy()

    def _destroy(self) -> None:
        session = self._dispatcher.session
        if session.world is self:
            session.world, session.shortcuts = None, NO_SHORTCUTS
            for group in reversed(session.groups[:]):
                group.destroy_process_group()
        try:
            self._dispatcher.close()
        finally:
            if self in session.groups:
                session.groups.remove(self)

    def _connect(self) -> None:
        setup_store = PrefixStore("setup", self.store)
        self._meeting = Meeting(setup_store, self.rank, self.ranks, self.group_name, self.timeout)
        try:
            with self._meeting:
                self.do_connect()
                self.share("connected")
        except BaseException:
            self.do_close()
            raise
        parent = self.parent
        session = parent._dispatcher.session if parent else current.session
        self._dispatcher = Dispatcher(self, Session() if self._origin.inner else session)
        if not self._origin.inner:
            session.groups.append(self)
        self._dispatcher.refresh()

    def _engine_for(self, device: torch.device, checks: Checks) -> "Group":
        """The backend whose primitives serve tensors on `device`."""
        if device != self.device:
            if device.type not in self.device_types:
                text = f"{self.get_backend()} takes {' and '.join(self.device_types)} tensors"
                raise ValueError(checks.problem(f"the tensor is on {device}, but {text}"))
            if device.type == self.device.type and self.device.index is not None:
                text = f"the tensor is on {device}, but this rank is bound to {self.device}"
                raise ValueError(checks.problem(text))
        return self

    def _own_switches(self) -> Switches:
        return self._dispatcher.switches
