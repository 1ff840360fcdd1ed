"""All that the framework keeps about a group, behind one name that no plugin would choose."""

import collections
import dataclasses
import functools
import secrets
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from torch.distributed import PrefixStore, Store

from .._base.errors import CommError
from .._ops.primitives import Primitives
from .._runtime.group import GroupRuntime
from .._runtime.session import Session, current
from .._runtime.shortcuts import Entry
from . import leaving
from .bootstrap import LoneBootstrap, StoreBootstrap
from .exchange import Exchange
from .liveness import LivenessProbe


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where a group comes from. The framework fills it in; a group built by hand is a world."""

    ranks: tuple[int, ...]
    local_rank: int
    name: str = "world"
    spec: str = "auto"  # what its subgroups are built from
    backend: str = ""
    parent: Primitives | None = None
    inner: bool = False  # a part of another backend, which applies the switches and closes it
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # the common options
    #: What torch.distributed was given for an accelerator's backend, as options of that backend.
    device_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    liveness: LivenessProbe = dataclasses.field(default_factory=LivenessProbe)
    #: The store as the job was given it, where a new process can find the world.
    job_store: Store | None = None
    is_alone: bool = False  # in a replay: the other members do not exist
    #: A link and its subgroups keep apart from the default world, its switches and its end.
    link_session: Session | None = None


class JobView(Protocol):
    """What the ranks' status reports say about the job. A group that has no parent keeps it."""

    def absent_ranks(self, identity: str) -> list[int]:
        """The global ranks that this rank's calls on that group are waiting for."""

    def find_deadlock(self) -> str | None:
        """In words, why this rank's pending calls can never end."""

    def publish(self) -> None:
        """Writes this rank's report now."""

    def close(self) -> None: ...
    def reset_after_fork(self) -> None: ...


class WrappedGroup(Protocol):
    """Under `--wrap`, what can be seen of torch's group that this one stands beside."""

    def collectives(self) -> int:
        """How many this rank has begun."""

    def waits(self) -> Iterator[tuple[Hashable, str, None, list[int] | None]]:
        """As `GroupRuntime.waits`, though it may miss some."""


class GroupState(GroupRuntime):
    #: Stands in for `destroy` on a world that torch.distributed may be using too.
    on_destroy: Callable[[], None] | None = None
    #: The same on all members, and unlike any other group's.
    identity = ""
    reporter: JobView | None = None
    wrapped: WrappedGroup | None = None

    def __init__(self, group: Primitives, origin: Origin) -> None:
        self.group, self.origin = group, origin
        self.backend_name = origin.backend or type(group).__name__
        self.subgroup_counts: collections.Counter[tuple[int, ...]] = collections.Counter()
        self.monitored_barriers = 0
        #: The backend for each device type, if the group only routes calls to them.
        self.routes: Mapping[str, Primitives] = {}
        #: Its inner backends that have all its members.
        self.built_on: list[Primitives] = []
        store = PrefixStore("setup", group.store)
        self.bootstrap = (LoneBootstrap if origin.is_alone else StoreBootstrap)(
            store, group.rank, origin.ranks, origin.name, group.timeout, origin.liveness
        )

    def connect(self) -> None:
        group, origin = self.group, self.origin
        is_member = group.rank >= 0
        network = origin.liveness.network
        if is_member:
            network.enter(self)
            try:
                with self.bootstrap:
                    group.do_connect()
                    self.identity = self.bootstrap.share(secrets.token_hex(6))[0]
            except BaseException:
                network.leave(self)
                group.do_close()
                raise
        session = state_of(origin.parent).session if origin.parent else current.session
        transports = self.routes or dict.fromkeys((*group.device_types, group.device.type), group)
        session = Session() if origin.inner else origin.link_session or session
        self.open(group, session, self.backend_name, transports, origin.inner)
        if is_member:
            session.groups[group] = self.refresh
            if not origin.inner:  # its owner fails it
                network.enter(self, self.identity)
                self.health.reconsider = functools.partial(network.reconsider, self)

    def general_entries(self) -> dict[str, Entry]:
        def all_gather_bytes(frame: bytes, name: str) -> list[bytes]:
            return Exchange(self, name).gather_frames(frame)

        return super().general_entries() | {"all_gather_bytes": all_gather_bytes}

    def end(self) -> None:
        """What `destroy_process_group` does."""
        (self.on_destroy or self.destroy)()

    def destroy(self) -> None:
        session = self.session
        is_world = session.world is self.group
        self.finish_pending_calls(states_in(session) if is_world else [self])
        if is_world:
            session.set_world(None)
            for state in reversed(states_in(session)):
                state.end()
        try:
            self.close(leaving.send_seconds())
        finally:
            session.groups.pop(self.group, None)
            self.origin.liveness.network.leave(self)
            if reporter := vars(self).pop("reporter", None):
                reporter.close()

    def finish_pending_calls(self, groups: Sequence[GroupRuntime]) -> None:
        view = self._job_view()
        leaving.finish_pending_calls(groups, view.find_deadlock if view else lambda: None)

    def absent_ranks(self) -> list[int]:
        view = self._job_view()
        return super().absent_ranks() or (view.absent_ranks(self.identity) if view else [])

    def _job_view(self) -> JobView | None:
        parent = self.origin.parent
        return self.reporter or (state_of(parent)._job_view() if parent else None)

    def reset_after_fork(self, cause: CommError) -> None:
        super().reset_after_fork(cause)
        if self.reporter:
            self.reporter.reset_after_fork()


def state_of(group: Primitives) -> GroupState:
    return group._commbackend  # type: ignore[attr-defined, no-any-return]


def states_in(session: Session) -> list[GroupState]:
    """Oldest first."""
    return [*map(state_of, list(session.groups))]
