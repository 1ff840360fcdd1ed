"""A barrier with a timeout of its own, whose error names every rank that is missing."""

from .._base.errors import CommTimeoutError, PeerError, name_ranks
from .._base.values import Timeout
from .._ops.primitives import Primitives
from .state import GroupState

# This timeout must expire before the transport's, which may not know who is missing.
_MARGIN = 0.9


def barrier_within(state: GroupState, name: str, timeout: Timeout) -> None:
    group, health, seconds = state.group, state.health, state.checks[name].seconds(timeout)
    call = state.check("barrier", True, name=name)
    state.flush_block()
    state.monitored_barriers += 1

    def missing() -> list[int]:
        reached = health.detector.notes("barrier") or {0: None}
        return [rank for rank, count in reached.items() if count != state.monitored_barriers]

    spare = 0.0
    if call.family not in state.off:
        health.detector.note("barrier", state.monitored_barriers)
        if type(call.transport).do_set_timeout is not Primitives.do_set_timeout:
            call.timeout = seconds / _MARGIN if seconds > group.timeout else None
        elif seconds > group.timeout:  # the transport's timeout is fixed, so wait the excess here
            spare = seconds - _MARGIN * group.timeout
            try:
                state.origin.liveness.asking(state).wait(
                    f"{name} on group {group.group_name!r}",
                    lambda: health.has_failed_anywhere() or not missing(),
                    spare,
                    group.ranks,
                )
            except PeerError as lost:
                health.fail_all(lost)
            if cause := health.detector.first_cause():
                health.fail(cause)
    work = state.submit(call, async_op=True, may_queue=False)
    if work and not work.wait_for(seconds - spare):
        absent = missing()
        text = (
            f"{name_ranks(absent) or 'a rank'} did not reach {name} on group {group.group_name!r}"
        )
        health.fail_all(CommTimeoutError(f"{text} within {seconds:g} s", absent))
        health.raise_if_failed()
