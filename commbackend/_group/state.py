"""All that the framework keeps about a group, behind one name that no plugin would choose."""

import collections
import dataclasses
import secrets
from collections.abc import Callable, Mapping
from typing import Any

from torch.distributed import PrefixStore, Store

from .._base.errors import CommError
from .._ops.primitives import Primitives
from .._runtime.dispatcher import Dispatcher
from .._runtime.session import Session, current
from .bootstrap import StoreBootstrap
from .lookout import Lookout


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where a group comes from. The framework fills it in; a group built by hand is a world."""

    ranks: tuple[int, ...]
    local_rank: int
    name: str = "world"
    spec: str = "auto"  # what its subgroups are built from
    backend: str = ""
    parent: Any = None
    inner: bool = False  # a part of another backend, which applies the switches and closes it
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # the common options
    #: What torch.distributed was given for an accelerator's backend, as options of that backend.
    device_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    lookout: Lookout = dataclasses.field(default_factory=Lookout)
    #: The store as the job was given it, where a new process can find the world.
    job_store: Store | None = None


class GroupState(Dispatcher):
    #: Stands in for `destroy` on a world that torch.distributed may be using too.
    on_destroy: Callable[[], None] | None = None
    #: The same on all members, and unlike any other group's.
    identity = ""
    reporter: Any = None  # a `Reporter`, which is a layer above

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
        self.bootstrap = StoreBootstrap(
            store, group.rank, origin.ranks, origin.name, group.timeout, origin.lookout
        )

    def connect(self) -> None:
        group, origin = self.group, self.origin
        is_member = group.rank >= 0
        if is_member:
            try:
                with self.bootstrap:
                    group.do_connect()
                    self.identity = self.bootstrap.share(secrets.token_hex(6))[0]
            except BaseException:
                group.do_close()
                raise
        session = state_of(origin.parent).session if origin.parent else current.session
        engines = self.routes or dict.fromkeys((*group.device_types, group.device.type), group)
        session = Session() if origin.inner else session
        self.open(group, session, self.backend_name, engines, may_be_native=not origin.inner)
        if is_member:
            session.groups[group] = self.refresh

    def end(self) -> None:
        """What `destroy_process_group` does."""
        (self.on_destroy or self.destroy)()

    def destroy(self) -> None:
        session = self.session
        if session.world is self.group:
            session.set_world(None)
            for state in reversed(states_in(session)):
                state.end()
        try:
            self.close()
        finally:
            session.groups.pop(self.group, None)
            if reporter := vars(self).pop("reporter", None):
                reporter.close()

    def reset_after_fork(self, cause: CommError) -> None:
        super().reset_after_fork(cause)
        if self.reporter:
            self.reporter.reset_after_fork()


def state_of(group: Any) -> GroupState:
    return group._commbackend  # type: ignore[no-any-return]


def states_in(session: Session) -> list[GroupState]:
    """Oldest first."""
    return [*map(state_of, list(session.groups))]
