"""What one rank's groups share: the default world, the process-wide switches, and their end."""

import atexit
import ctypes
import multiprocessing.util
import os
import sys
import threading
import weakref
from typing import TYPE_CHECKING

from ._errors import CommError
from ._primitives import NO_SHORTCUTS
from ._switches import Switchable, Switches

if TYPE_CHECKING:
    from ._backend import Backend
    from ._coalescing import Queue
    from ._group import Group
    from ._observers import Observer


class Session:
    def __init__(self) -> None:
        self.world: Backend | None = None
        #: The world's, where the module functions reach them without another call.
        self.shortcuts = NO_SHORTCUTS
        self.groups: list[Group] = []
        #: An inner group has a session of its own, so they do not see its calls a second time.
        self.observers: tuple[Observer, ...] = ()
        self.warned: set[str] = set()
        self.switches = Switches(self.refresh, self.warned)
        self.off_by_environment: frozenset[str] = frozenset()
        #: The open coalescing blocks, by thread and group.
        self.queues: dict[tuple[int, Group], Queue] = {}
        _sessions.add(self)

    def refresh(self) -> None:
        for group in list(self.groups):
            group._dispatcher.refresh()


_sessions: "weakref.WeakSet[Session]" = weakref.WeakSet()


process = Session()


class _Current(threading.local):
    """The process has one session, unless its ranks are threads: each of those sets its own."""

    session = process


current = _Current()


class ProcessSwitches(Switchable):
    def _own_switches(self) -> Switches:
        return current.session.switches


def _all_groups() -> "list[Group]":
    return [group for session in list(_sessions) for group in reversed(session.groups)]


@atexit.register
def _end_groups() -> None:
    # After a crash, waiting for async calls could take the whole timeout; the peers want the cause.
    crash = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    for group in _all_groups():
        if crash is not None:
            group._dispatcher.abandon(f"exited on {crash!r}")
        group.destroy_process_group()


def end_groups_with_worker_process() -> None:
    """multiprocessing's forked workers skip atexit. Without this, their exit looks like a death."""
    if multiprocessing.parent_process():
        multiprocessing.util.Finalize(None, _end_groups, exitpriority=0)


def _disown_groups() -> None:
    process.shortcuts = NO_SHORTCUTS
    for group in _all_groups():
        me = group.ranks[group.rank]
        text = f"group {group.group_name!r} belongs to rank {me}; its forked child cannot use it"
        group._dispatcher.disown(CommError(text))
        # Never freed: a transport's destructor would join threads that only the parent has.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_disown_groups)
