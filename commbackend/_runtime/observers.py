"""The one seam through which the recorder, hooks and debug checks see a group's calls.

While a group has an observer, all its calls take the general path.
"""

from collections.abc import Callable, Sequence

from .._ops.call import Call
from .._ops.primitives import Primitives

#: Told that a call has ended, with its error or None.
Ending = Callable[[BaseException | None], None]


class Observer:
    """Each method's default does nothing."""

    def open(self, group: Primitives) -> None:
        """The observer will see the group's calls from now on. It may be told more than once."""

    def admit(self, group: Primitives, call: Call, deferred: bool) -> bool:
        """On the caller's thread: whether to follow the call. A deferred one ends later."""
        return True

    def begin(self, group: Primitives, call: Call) -> Ending | None:
        """On the thread that runs the call, which may by now be several calls fused."""
        return None

    def explain(self, group: Primitives, failed: bool) -> str:
        """Lines to add to an error, which has ended the group if `failed`."""
        return ""

    def close(self, group: Primitives, failed: bool) -> None:
        """The group has made its last call."""


class Watch:
    """The observers that follow one call. Leaving its `with` block ends the call."""

    def __init__(self, group: Primitives, observers: Sequence[Observer]) -> None:
        self._group, self._observers = group, observers
        self._endings: list[Ending] = []

    def begin(self, call: Call) -> None:
        for observer in self._observers:
            if ending := observer.begin(self._group, call):
                self._endings.append(ending)

    def end(self, error: BaseException | None) -> None:
        endings = self._endings
        if endings:
            try:
                endings.pop()(error)
            finally:
                if endings:
                    self.end(error)

    def __enter__(self) -> "Watch":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self.end(error)


def follow(group: Primitives, call: Call, observers: Sequence[Observer], deferred: bool) -> None:
    """Settled as the call is made, so that ranks agree on it however far their queues lag."""
    willing = []
    for observer in observers:
        if observer.admit(group, call, deferred):
            willing.append(observer)
    if willing:
        call.watch = Watch(group, willing)
