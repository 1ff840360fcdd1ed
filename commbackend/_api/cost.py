"""`comm_cost`."""

from collections.abc import Callable

from .._debug.cost import CommCost, measure_cost
from .world import GroupLike, group_or_widest


def comm_cost(
    step: Callable[[], object], *, repeats: int = 7, warmup: int = 2, group: GroupLike = None
) -> CommCost:
    """Times `step()` as it is, with each family that it uses off, and with all of them off.

    Every rank of `group` calls it and gets the same answer, which the first prints. The step runs
    many times, mostly on wrong data: throw away its results and whatever state it changed.
    """
    if not callable(step):
        raise TypeError(f"step must be a function of no arguments, not {step!r}")
    for name, count, least in (("repeats", repeats, 1), ("warmup", warmup, 0)):
        if type(count) is not int or count < least:
            raise ValueError(f"{name} must be a whole number, at least {least}, not {count!r}")
    members = group_or_widest(group)
    cost = measure_cost(members, step, repeats, warmup)
    if members.rank == 0:
        print(cost, flush=True)
    return cost
