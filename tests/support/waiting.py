"""For what a background thread is to bring about."""

import threading

from commbackend._base.store import poll
from commbackend._group.state import state_of


def eventually(condition):
    assert poll(condition, 60)
    return True


def once_blocked(group, action, *arguments):
    """Calls `action` on another thread, as soon as this rank is waiting for a peer of the group."""
    state = state_of(group)

    def is_over_or_blocked():
        return state.health.failure or state.origin.liveness.waits or any(state.waits())

    def watch():
        eventually(is_over_or_blocked)
        action(*arguments)

    threading.Thread(target=watch, daemon=True).start()
