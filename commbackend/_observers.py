"""The one seam through which the recorder, hooks and debug checks see a group's calls."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ._calls import Call
from ._primitives import NO_SHORTCUTS, Shortcuts
from ._session import Session, current

if TYPE_CHECKING:
    from ._backend import Backend
    from ._group import Group

#: Told that a call has ended, with its error or None.
Ending = Callable[[BaseException | None], None]


class Observer:
    """Each method's default does nothing, except that the shortcuts close."""

    def shortcuts(self, group: "Group", shortcuts: Shortcuts) -> Shortcuts:
        """What to use in place of `shortcuts`, whose calls reach none of the other methods."""
        return NO_SHORTCUTS

    def admit(self, group: "Group", call: Call, deferred: bool) -> bool:
        """On the caller's thread: whether to follow the call. A deferred one ends later."""
        return True

    def begin(self, group: "Group", call: Call) -> Ending | None:
        """On the thread that runs the call, which may by now be several calls fused."""
        return None

    def explain(self, group: "Group", failed: bool) -> str:
        """Lines to add to an error, which has ended the group if `failed`."""
        return ""

    def close(self, group: "Group", failed: bool) -> None:
        """The group has made its last call."""


class Watch:
    """The observers that follow one call. Leaving its `with` block ends the call."""

    def __init__(self, group: "Group", observers: Sequence[Observer]) -> None:
        self._group, self._observers = group, observers
        self._endings: list[Ending] = []

    def begin(self, call: Call) -> None:
        for observer in self._observers:
            if ending := observer.begin(self._group, call):
                self._endings.append(ending)

    def end(self, error: BaseException | None) -> None:
        if self._endings:
            try:
                self._endings.pop()(error)
            finally:
                self.end(error)

    def __enter__(self) -> "Watch":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self.end(error)


def follow(group: "Group", call: Call, observers: Sequence[Observer], deferred: bool) -> None:
    """Settled as the call is made, so that ranks agree on it however far their queues lag."""
    if willing := [observer for observer in observers if observer.admit(group, call, deferred)]:
        call.watch = Watch(group, willing)


def attach(session: Session, observer: Observer) -> None:
    """Shows it the calls of all the session's groups, present and future."""
    session.observers = (*session.observers, observer)
    session.refresh()


def detach(session: Session, observer: Observer) -> None:
    session.observers = tuple(other for other in session.observers if other is not observer)
    session.refresh()


def group_or_widest(group: Any) -> "Backend":
    """By default the world or, under torch.distributed alone, the group that was built first."""
    from ._world import resolve  # it builds groups, so it imports this module

    session = current.session
    if group is None and session.world is None and session.groups:
        group = session.groups[0]
    return resolve(group)
