"""What one rank's groups share: the default world, the process-wide switches and the observers."""

import threading
import weakref
from collections.abc import Callable

from .._ops.primitives import Primitives
from .coalescing import Queue
from .gate import Gate
from .observers import Observer
from .switches import Switches


class Session:
    def __init__(self) -> None:
        self.world: Primitives | None = None
        #: The default world's gate, which the module's functions call directly.
        self.gate: Gate | None = None
        #: Each group, oldest first, with its callback for a change of switches or observers.
        self.groups: dict[Primitives, Callable[[], None]] = {}
        #: They see no call twice: a backend's inner groups each have a session of their own.
        self.observers: tuple[Observer, ...] = ()
        self.warned: set[str] = set()
        self.switches = Switches(self.refresh, self.warned)
        self.off_by_environment: frozenset[str] = frozenset()
        #: The queues of the open coalescing blocks, by thread and group.
        self.blocks: dict[tuple[int, Primitives], Queue] = {}
        sessions.add(self)

    def set_world(self, world: Primitives | None) -> None:
        self.world, self.gate = world, None
        self.refresh()

    def attach(self, observer: Observer) -> None:
        """Shows it the calls of all the session's groups, present and future."""
        self.observers = (*self.observers, observer)
        self.refresh()

    def detach(self, observer: Observer) -> None:
        self.observers = tuple(other for other in self.observers if other is not observer)
        self.refresh()

    def refresh(self) -> None:
        for refresh in list(self.groups.values()):
            refresh()


sessions: "weakref.WeakSet[Session]" = weakref.WeakSet()
process = Session()


class _Current(threading.local):
    """The process has one session, unless its ranks are threads: each of those sets its own."""

    session = process


current = _Current()
