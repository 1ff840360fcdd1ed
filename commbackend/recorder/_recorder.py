"""One rank's recorder: the observer that feeds a log per group, a timeline and the tallies."""

import collections
import threading
import time
import weakref
import zlib
from collections.abc import Iterable
from pathlib import Path

from torch.profiler import record_function

from .._base.torch_internals import is_profiling
from .._group.backend import Backend
from .._group.objects import from_each_rank
from .._ops.call import Call
from .._ops.primitives import Primitives
from .._ops.transport import Shortcuts
from .._runtime.observers import Ending, Observer
from .._runtime.session import Session
from ._entries import export
from ._log import GroupLog, new_tallies
from ._publisher import CallLogPublisher
from ._ring import Ring
from ._timeline import Part

DEFAULT_CAPACITY = 50_000


class Recorder(Observer):
    def __init__(self) -> None:
        self.tallies = new_tallies()
        self._timeline = Ring(DEFAULT_CAPACITY)
        self._logs: dict[Primitives, GroupLog] = {}
        self._publishers: dict[Primitives, CallLogPublisher] = {}
        self._namesakes: collections.Counter[str] = collections.Counter()
        self._clock_shift = time.time_ns() - time.perf_counter_ns()
        self._muted = threading.local()

    def start(self, session: Session, capacity: int | None = None) -> None:
        if capacity and capacity != self._timeline.capacity:
            earlier, self._timeline = self._timeline.entries(), Ring(capacity)
            for entry in earlier:
                self._timeline.add(entry)
            for log in self._logs.values():
                log.timeline = self._timeline
        # Those of groups that ended while it was stopped.
        self._logs = {group: log for group, log in self._logs.items() if group in session.groups}
        session.detach(self)  # in case it was on, with shortcuts that hold the earlier ring
        session.attach(self)

    def stop(self, session: Session) -> None:
        session.detach(self)
        while self._publishers:
            self._publishers.popitem()[1].close(None)

    def reset(self) -> None:
        self._timeline.clear()
        for by_size in list(self.tallies.values()):
            for tally in by_size:
                tally[:] = 0, 0, 0  # in place: the shortcuts hold them

    def part(self) -> Part:
        """This rank's share of the timeline, on the wall clock."""
        in_flight = [entry for log in self._logs.copy().values() for entry in log.in_flight()]
        entries = [export(raw, self._clock_shift) for raw in in_flight + self._timeline.entries()]
        distinct = {(entry.name, entry.start): entry for entry in entries}  # one may have ended
        now = time.perf_counter_ns() + self._clock_shift
        return Part([*distinct.values()], now, _clock_name(), self._clock_shift)

    def gather_parts(self, group: Backend) -> dict[int, Part]:
        own = self.part()
        self._muted.on = True
        try:
            return dict(zip(group.ranks, from_each_rank(group, own), strict=True))
        finally:
            self._muted.on = False

    def shortcuts(self, group: Primitives, shortcuts: Shortcuts) -> Shortcuts:
        if group not in self._logs:
            # Members make their groups in one order, so they count namesakes alike.
            identity = f"{zlib.crc32(repr(group.ranks).encode()):x}:{group.group_name}"
            self._namesakes[identity] += 1
            key = f"{self._namesakes[identity]}.{identity}"
            self._logs[group] = GroupLog(key, group.ranks, self._timeline, self.tallies)
        if group not in self._publishers:
            first = next(iter(self._publishers.values()), None)
            self._publishers[group] = CallLogPublisher(
                group, self._logs[group], lambda: list(self._in_flight_outside(group)), first
            )
        return self._logs[group].wrap(shortcuts)

    def admit(self, group: Primitives, call: Call, deferred: bool) -> bool:
        if deferred and is_profiling():
            # The profiler does not see the thread that will run it.
            with record_function(f"commbackend::{call.name} (start)"):
                pass
        return not getattr(self._muted, "on", False)

    def begin(self, group: Primitives, call: Call) -> Ending:
        end = self._logs[group].begin(call)
        outlives_caller = call.family == "p2p" and call.name not in ("send", "recv")
        if outlives_caller or not is_profiling():
            return end
        span = record_function(f"commbackend::{call.name}").__enter__()

        def end_with_range(error: BaseException | None) -> None:
            span.__exit__(None, None, None)
            end(error)

        return end_with_range

    def explain(self, group: Primitives, failed: bool) -> str:
        publisher = self._publishers.get(group)
        return publisher.line_up(ask=failed) if publisher else ""

    def close(self, group: Primitives, failed: bool) -> None:
        if publisher := self._publishers.pop(group, None):
            publisher.close("" if failed else "has left the group")
        if log := self._logs.pop(group, None):
            for entry in log.in_flight():
                self._timeline.add(entry)

    def _in_flight_outside(self, group: Primitives) -> Iterable[str]:
        for other, log in self._logs.copy().items():
            if other is not group:
                for entry in log.in_flight()[:2]:
                    yield f"{export(entry).describe()} on group {other.group_name!r}"


def _clock_name() -> str:
    """The same for all the processes that share a monotonic clock; empty where that is unknown."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return ""
    offsets = Path("/proc/self/timens_offsets")  # a container can have its own
    return boot + (offsets.read_text() if offsets.exists() else "")


_recorders: weakref.WeakKeyDictionary[Session, Recorder] = weakref.WeakKeyDictionary()


def recorder_of(session: Session) -> Recorder:
    if session not in _recorders:
        _recorders[session] = Recorder()
    return _recorders[session]
