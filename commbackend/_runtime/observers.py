"""The one seam through which the recorder, hooks and debug checks see a group's calls."""

from collections.abc import Callable, Sequence

from .._ops.call import Call
from .._ops.primitives import Primitives
from .._ops.transport import NO_SHORTCUTS, Shortcuts

#: Told that a call has ended, with its error or None.
Ending = Callable[[BaseException | None], None]
#: Makes a blocking call, given its raw arguments.
Repeat = Callable[..., object]


class Observer:
    """Each method's default does nothing, except that the shortcuts close."""

    #: Whether it has a `repeat`.
    repeats = False

    def repeat(self, group: Primitives, call: Call, run: Repeat) -> Repeat:
        """What makes later calls like this one, in place of `admit`, `begin` and `run`.

        It must not keep `call`, which holds tensors.
        """
        return run

    def shortcuts(self, group: Primitives, shortcuts: Shortcuts) -> Shortcuts:
        """What to use in place of `shortcuts`, whose calls reach none of the other methods."""
        return NO_SHORTCUTS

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
        if self._endings:
            try:
                self._endings.pop()(error)
            finally:
                self.end(error)

    def __enter__(self) -> "Watch":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self.end(error)


def follow(group: Primitives, call: Call, observers: Sequence[Observer], deferred: bool) -> None:
    """Settled as the call is made, so that ranks agree on it however far their queues lag."""
    if willing := [observer for observer in observers if observer.admit(group, call, deferred)]:
        call.watch = Watch(group, willing)
