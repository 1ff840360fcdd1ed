"""What becomes of the groups when their process exits or forks."""

import atexit
import ctypes
import multiprocessing.util
import os
import sys

from .._base.errors import CommError
from .._runtime.session import sessions
from .state import GroupState, states_in


def _all_groups() -> list[GroupState]:
    return [state for session in list(sessions) for state in reversed(states_in(session))]


@atexit.register
def _end_groups() -> None:
    # After a crash, waiting for async calls could take the whole timeout; the peers want the cause.
    crash = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    # An inner group must outlast its owner, whose pending calls still use it.
    for state in sorted(_all_groups(), key=lambda state: state.origin.inner):
        if state.health.closed:
            continue
        if crash is not None:
            state.health.abort_local(f"exited on {crash!r}")
        state.end()


def end_groups_with_worker_process() -> None:
    """multiprocessing's forked workers skip atexit. Without this, their exit looks like a death."""
    if multiprocessing.parent_process():
        multiprocessing.util.Finalize(None, _end_groups, exitpriority=0)


def _reset_after_fork() -> None:
    for state in _all_groups():
        group = state.group
        me = group.ranks[group.rank]
        text = f"group {group.group_name!r} belongs to rank {me}; its forked child cannot use it"
        state.reset_after_fork(CommError(text))
        # Never freed: a transport's destructor would join threads that only the parent has.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_reset_after_fork)
