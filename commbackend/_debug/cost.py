"""`comm_cost`: the time that each family of calls adds to a step."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

from tabulate import tabulate

from .._group.backend import Backend
from .._group.objects import from_each_rank
from .._group.state import state_of, states_in
from .._ops.call import Call
from .._ops.primitives import Primitives
from .._ops.table import FAMILIES
from .._runtime.observers import Observer

# A shorter step is run several times per sample, or the ranks' skew at the start would swamp it.
_SAMPLE_SECONDS = 0.005


@dataclasses.dataclass(frozen=True)
class CommCost:
    """Seconds per step, on the slowest rank. `str` gives a table."""

    #: The step with its communication on.
    step: float
    #: What each family that it uses adds, and what all of them add together.
    families: Mapping[str, float]
    total: float
    #: How much the step's time varied. A smaller cost is not told apart from none.
    noise: float

    def __str__(self) -> str:
        costs = [*sorted(self.families.items(), key=lambda item: -item[1]), ("all", self.total)]
        rows = [
            [
                name,
                cost * 1e3,
                f"{cost / self.step:.0%}",
                "" if cost > self.noise else "in the noise",
            ]
            for name, cost in costs
        ]
        table = tabulate(rows, ["family", "adds (ms)", "of the step", ""], floatfmt=",.4f")
        return f"One step takes {self.step * 1e3:,.4f} ms +- {self.noise * 1e3:,.4f}.\n\n{table}"


def measure_cost(
    members: Backend, step: Callable[[], object], repeats: int, warmup: int
) -> CommCost:
    sample, census = functools.partial(_sample, members, step), _Census()
    session = state_of(members).session
    session.attach(census)
    try:
        sample(frozenset(), runs=1)
    finally:
        session.detach(census)
    used = frozenset().union(*from_each_rank(members, census.families))
    cases = list(dict.fromkeys([frozenset(), *(frozenset([f]) for f in sorted(used)), used]))
    for case in cases * warmup:
        sample(case, runs=1)
    one_run = max(1e-6, *from_each_rank(members, sample(cases[0], runs=1)))
    runs = max(1, round(_SAMPLE_SECONDS / one_run))
    # The cases take turns, so that a machine whose speed drifts treats them alike.
    own = [[sample(case, runs) for case in cases] for _ in range(repeats)]
    by_rank = from_each_rank(members, own)
    slowest = {
        case: [max(rounds[number][index] for rounds in by_rank) for number in range(repeats)]
        for index, case in enumerate(cases)
    }
    return _summarise(slowest, used)


def _summarise(samples: Mapping[frozenset[str], Sequence[float]], used: frozenset[str]) -> CommCost:
    on = samples[frozenset()]
    step = statistics.median(on)

    def added(families: frozenset[str]) -> float:
        saved = statistics.median(a - b for a, b in zip(on, samples[families], strict=True))
        return min(max(saved, 0.0), step)

    families = {family: added(frozenset([family])) for family in FAMILIES if family in used}
    total = max(added(used), *families.values(), 0.0)  # less than one family's is only noise
    return CommCost(step, families, total, statistics.median(abs(each - step) for each in on))


def _sample(group: Backend, step: Callable[[], object], off: frozenset[str], runs: int) -> float:
    """Seconds per step with these families off."""
    state = state_of(group)
    with state.session.switches.hold(off, on_trial=True):
        state.run_internal(state.check("barrier", False, name="comm_cost"))
        start = time.perf_counter()
        for _ in range(runs):
            step()
        for each in states_in(state.session):
            for engine in each.engines.values():
                engine.drain()
        return (time.perf_counter() - start) / runs


class _Census(Observer):
    def __init__(self) -> None:
        self.families: set[str] = set()

    def admit(self, group: Primitives, call: Call, deferred: bool) -> bool:
        if not call.internal and not call.off:
            self.families.add(call.family)
        return False
