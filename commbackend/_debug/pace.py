"""For how much of the recent past a rank's collectives have waited. A straggler's wait least."""

import collections
import itertools
import time
from collections.abc import Iterable

from .._group.state import GroupState
from .._status.report import PACE_SECONDS

_LEAST_SAMPLES = 7


class Pace:
    def __init__(self) -> None:
        #: By a group's identity: moments, each with the seconds that it had waited until then.
        self._samples: dict[str, collections.deque[tuple[float, float]]] = {}

    def sample(self, groups: Iterable[GroupState]) -> None:
        now, kept = time.monotonic(), {}
        for group in groups:
            samples = self._samples.get(group.identity) or collections.deque()
            samples.append((now, sum(each.seconds_waited() for each in group.engines.values())))
            while now - samples[0][0] > PACE_SECONDS:
                samples.popleft()
            kept[group.identity] = samples
        self._samples = kept

    def waited(self, identity: str) -> list[float]:
        """The share of each third of that time, or nothing if the group is too new."""
        samples = [*self._samples.get(identity, ())]
        if len(samples) < _LEAST_SAMPLES:
            return []
        bounds = [samples[third * (len(samples) - 1) // 3] for third in range(4)]
        return [
            round((after - before) / (end - start), 3)
            for (start, before), (end, after) in itertools.pairwise(bounds)
        ]
