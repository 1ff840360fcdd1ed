"""A barrier with a timeout of its own, whose error names every rank that is missing."""

from .._base.errors import CommTimeoutError, name_ranks
from .._base.store import poll
from .state import GroupState


def barrier_within(state: GroupState, name: str, seconds: float) -> None:
    group, health = state.group, state.health
    call = state.check("barrier", True, name=name)
    state.flush_block()
    state.monitored_barriers += 1

    def missing() -> list[int]:
        reached = health.detector.notes("barrier") or {0: None}
        return [rank for rank, count in reached.items() if count != state.monitored_barriers]

    # The transport gives up after the group's timeout, so any time beyond it passes here.
    spare = seconds - 0.9 * group.timeout if seconds > group.timeout else 0.0
    if call.family not in state.off:
        health.detector.note("barrier", state.monitored_barriers)
        if spare:
            poll(lambda: health.has_failed_anywhere() or not missing(), spare)
    work = state.submit(call, async_op=True, may_queue=False)
    if work and not work.wait_for(seconds - spare):
        absent = missing()
        text = (
            f"{name_ranks(absent) or 'a rank'} did not reach {name} on group {group.group_name!r}"
        )
        health.fail_all(CommTimeoutError(f"{text} within {seconds:g} s", absent))
        health.raise_if_failed()
