"""`comm_cost`: the time that each family of calls adds to a step."""

import contextlib
import dataclasses
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from tabulate import tabulate

from ._backend import Backend
from ._calls import Barrier, Call
from ._checks import Checks
from ._group import Group
from ._objects import from_each_rank
from ._observers import Observer, attach, detach, group_or_widest
from ._primitives import NO_SHORTCUTS, Shortcuts
from ._switches import FAMILIES, shortcuts_of

ObserverT = TypeVar("ObserverT", bound=Observer)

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


def comm_cost(
    step: Callable[[], object], *, repeats: int = 7, warmup: int = 2, group: Any = None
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
    trial = _Trial(members, step)
    with trial.observed_by(_Census()) as census:
        trial.sample(frozenset(), runs=1)
    used = frozenset().union(*from_each_rank(members, census.families))
    cases = list(dict.fromkeys([frozenset(), *(frozenset([f]) for f in sorted(used)), used]))
    for case in cases * warmup:
        trial.sample(case, runs=1)
    one_run = max(1e-6, *from_each_rank(members, trial.sample(cases[0], runs=1)))
    runs = max(1, round(_SAMPLE_SECONDS / one_run))
    # The cases take turns, so that a machine whose speed drifts treats them alike.
    own = [[trial.sample(case, runs) for case in cases] for _ in range(repeats)]
    by_rank = from_each_rank(members, own)
    slowest = {
        case: [max(rounds[number][index] for rounds in by_rank) for number in range(repeats)]
        for index, case in enumerate(cases)
    }
    cost = _summarise(slowest, used)
    if members.rank == 0:
        print(cost, flush=True)
    return cost


def _summarise(samples: Mapping[frozenset[str], Sequence[float]], used: frozenset[str]) -> CommCost:
    on = samples[frozenset()]
    step = statistics.median(on)

    def added(families: frozenset[str]) -> float:
        saved = statistics.median(a - b for a, b in zip(on, samples[families], strict=True))
        return min(max(saved, 0.0), step)

    families = {family: added(frozenset([family])) for family in FAMILIES if family in used}
    total = max(added(used), *families.values(), 0.0)  # less than one family's is only noise
    return CommCost(step, families, total, statistics.median(abs(each - step) for each in on))


class _Trial:
    def __init__(self, group: Backend, step: Callable[[], object]) -> None:
        self._group, self._step, self._session = group, step, group._dispatcher.session

    def sample(self, off: frozenset[str], runs: int) -> float:
        """Seconds per step with these families off."""
        with self._switched_off(off), self.observed_by(_OffTimer(off)) as timer:
            self._group._dispatcher.submit_internal(Barrier(Checks(self._group, "comm_cost")))
            start = time.perf_counter()
            for _ in range(runs):
                self._step()
            for group in list(self._session.groups):
                group._dispatcher.drain()
            return (time.perf_counter() - start - timer.seconds) / runs

    @contextlib.contextmanager
    def observed_by(self, observer: ObserverT) -> Iterator[ObserverT]:
        attach(self._session, observer)
        try:
            yield observer
        finally:
            detach(self._session, observer)

    def _switched_off(self, families: frozenset[str]) -> contextlib.AbstractContextManager[None]:
        return self._session.switches.hold(families, on_trial=True)


class _Census(Observer):
    def __init__(self) -> None:
        self.families: set[str] = set()

    def admit(self, group: Group, call: Call, deferred: bool) -> bool:
        if not call.internal and not call.off:
            self.families.add(call.family)
        return False


class _OffTimer(Observer):
    """Takes out the time of blocking calls that are off, which can exceed a shortcut's when on."""

    def __init__(self, off: frozenset[str]) -> None:
        self.seconds, self._off, self._thread = 0.0, off, threading.get_ident()
        self._timing = False

    def admit(self, group: Group, call: Call, deferred: bool) -> bool:
        return False

    def shortcuts(self, group: Group, shortcuts: Shortcuts) -> Shortcuts:
        timed = {name: self._timed(getattr(group, name)) for name in shortcuts_of(self._off)}
        dispatcher = group._dispatcher
        if dispatcher.session.observers == (self,):  # any other must see each call
            # Even timing a call costs as much as a shortcut, and these have nothing to write.
            for name in timed.keys() & {"all_reduce", "broadcast"}:
                if getattr(dispatcher.plugin_shortcuts, name) != getattr(NO_SHORTCUTS, name):
                    timed[name] = _skipper(Checks(group, name).engine([]))
        return dataclasses.replace(shortcuts, **timed)

    def _timed(self, method: Callable[..., object]) -> Callable[..., bool]:
        def run(*arguments: Any) -> bool:
            start = time.perf_counter()
            if self._timing or threading.get_ident() != self._thread:
                return False
            self._timing = True
            try:
                method(*arguments)
            finally:
                self._timing = False
            self.seconds += time.perf_counter() - start
            return True

        return run


def _skipper(engine: Group) -> Callable[..., bool]:
    note_skip = engine.do_skip

    def skip(tensor: Any, other: Any) -> bool:
        if not getattr(tensor, "is_cpu", False):
            return False
        note_skip()
        return True

    return skip
