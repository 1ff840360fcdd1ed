"""How long a rank that is ending its groups waits for their pending calls.

A healthy rank waits for peers that are only late. One that is failing must not: its own error is
shown only once it has left, and its peers may be waiting for it in another call.
"""

import sys
from collections.abc import Callable, Sequence

from .._base.store import poll
from .._runtime.group import GroupRuntime

# How long a send that nobody waited for may take to be received.
_SEND_SECONDS = 10.0
# How long a failing rank waits, so that calls which its peers have begun can still end well.
_FAILING_SECONDS = 2.0


def error_in_flight() -> BaseException | None:
    """The exception that is being handled or propagated now, unless it is a clean exit."""
    error = sys.exc_info()[1]
    is_success = isinstance(error, SystemExit) and error.code in (None, 0)
    return None if is_success or isinstance(error, GeneratorExit) else error


def send_seconds() -> float:
    return _SEND_SECONDS if error_in_flight() is None else _FAILING_SECONDS


def finish_pending_calls(
    groups: Sequence[GroupRuntime], find_deadlock: Callable[[], str | None]
) -> None:
    """Returns once closing the groups would not block, or after failing those where it would.

    After `sys.exit`, Python does not say with which status it is exiting. So a rank that shows no
    error waits until `find_deadlock` says that its calls can never end.
    """

    def busy() -> list[GroupRuntime]:
        return [each for each in groups if not (each.health.failure or each.is_idle())]

    try:
        while not poll(lambda: not busy(), _FAILING_SECONDS):
            error = error_in_flight()
            if why := find_deadlock() if error is None else f"on {_first_cause(error)!r}":
                for group in busy():
                    group.health.abort_local(f"left with calls pending, {why}")
    except BaseException as interrupt:  # or the next attempt, at exit, would wait all over again
        for group in busy():
            group.health.abort_local(f"left with calls pending, on {interrupt!r}")
        raise


def _first_cause(error: BaseException) -> BaseException:
    """torch's workers turn their exception into an exit status."""
    return error.__context__ or error if isinstance(error, SystemExit) else error
