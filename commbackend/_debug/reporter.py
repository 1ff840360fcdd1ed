"""Keeps a rank's report fresh for `commbackend status`, and logs who holds the rank up.

A thread looks at what the calls note anyway, so they pay nothing for it.
"""

import contextlib
import functools
import itertools
import logging
import os
import socket
import sys
import threading
import time
from collections.abc import Hashable, Iterable

from torch.distributed import Store, TCPStore

from .._base.sites import whereabouts
from .._base.store import unprefixed
from .._base.ticker import Ticker
from .._group.state import GroupState, states_in
from .._status import sources
from .._status.finding import Job
from .._status.report import Group, Report, Wait, spans
from .pace import Pace

logger = logging.getLogger("commbackend")

_TICK_SECONDS = 0.5
#: A wait that has lasted this long is logged.
_LOG_SECONDS = 60.0
# The peers are first looked at after this, and then each time that the wait has doubled.
_FIRST_LOOK_SECONDS = 1.0
_MOST_WAITS = 16

_spans = functools.lru_cache(256)(spans)


def report_on(root: GroupState) -> None:
    """For a group that is made from no other, and those made from it, until it ends."""
    if sys.platform == "linux":
        # With no descriptor or thread to spare, or an old libc, the job goes without its report.
        with contextlib.suppress(OSError, RuntimeError, AttributeError):
            root.reporter = Reporter(root)


class Reporter:
    def __init__(self, root: GroupState) -> None:
        group, liveness = root.group, root.origin.liveness
        self._root, self._rank, self._program = root, group.ranks[group.rank], threading.get_ident()
        self._pids = liveness.pids(group.ranks) | {self._rank: os.getpid()}
        self._place = (_spans(group.ranks), spans(self._pids), socket.gethostname(), os.getpid())
        self._command = " ".join(sys.argv)[:200]
        #: When each call in flight, and the present count of calls, was first seen.
        self._since: dict[Hashable, float] = {}
        self._next_look, self._quiet_ticks, self._logged = _FIRST_LOOK_SECONDS, 0, False
        self._finding: str | None = None
        self._pace, self._chances_to_post = Pace(), itertools.count(1)
        self._page = sources.Page()
        self._report = self._look()
        self._page.write(self._report)
        self._tickers = [Ticker("status", _TICK_SECONDS, self._tick)]
        self._store: Store | None = None
        self._posted_idle = False
        if len(self._pids) < group.size and root.origin.job_store:
            self._store = unprefixed(root.origin.job_store)
            # A thread of its own, since a store can stall.
            self._tickers.append(Ticker("relay", sources.posting_seconds(group.size), self._relay))
        for ticker in self._tickers:
            ticker.start()

    def close(self) -> None:
        for ticker in self._tickers:
            ticker.stop()
        self._page.close()
        if self._finding and _was_interrupted():
            logger.warning("rank %d was interrupted in a wait. %s", self._rank, self._finding)

    def reset_after_fork(self) -> None:
        """A child that kept the page would pass for the rank."""
        self._tickers, self._finding = [], None
        self._page.close()

    def absent_ranks(self, identity: str) -> list[int]:
        report = self._look()
        job = self._job(report, always_ask=True)
        waits = [wait for wait in report.waits if wait.group == identity]
        return sorted({rank for wait in waits for rank in job.awaited(self._rank, wait)})

    def find_deadlock(self) -> str | None:
        return self._job(self._report, always_ask=True).deadlock_of(self._rank)

    def publish(self) -> None:
        self._report = self._look()
        with contextlib.suppress(ValueError):  # it has been closed
            self._page.write(self._report)

    def _tick(self) -> None:
        self._pace.sample(states_in(self._root.session))
        self.publish()
        report = self._report
        longest = max((wait.seconds for wait in report.waits), default=0.0)
        if longest < _FIRST_LOOK_SECONDS:
            self._next_look, self._logged = _FIRST_LOOK_SECONDS, False
            # Ctrl-C ends the wait a moment before it ends the group, and the culprit may be gone.
            self._quiet_ticks += 1
            if self._quiet_ticks > 2 and not any(group.failure for group in report.groups):
                self._finding = None
        elif longest >= self._next_look:
            self._quiet_ticks, self._next_look = 0, min(2 * longest, longest + _LOG_SECONDS)
            if longest < _LOG_SECONDS:
                self._next_look = min(self._next_look, _LOG_SECONDS)
            self._investigate(longest)

    def _job(self, own: Report, always_ask: bool = False) -> Job:
        nearby = sources.on_this_host(set(self._pids.values()))
        nearby = [each for each in nearby if each.report and each.report.job == own.job]
        job = Job(nearby := [*nearby, sources.Sighting("running", own)])
        # To spare the store, only the first waiting rank on each host asks it routinely.
        asks = always_ask or _first_waiting(job) == self._rank
        if (store := self._store) and asks and _answers(store):
            with contextlib.suppress(RuntimeError):
                posted = sources.in_store(store)
                ours = [each for each in posted if each.report and each.report.job == job.first.job]
                job = Job([*ours, *nearby], with_store=True) if ours else job
        return job

    def _investigate(self, seconds: float) -> None:
        job = self._job(self._report)
        self._finding = job.finding().sentence
        if seconds >= _LOG_SECONDS and not self._logged:
            self._logged = True
            if _first_waiting(job) == self._rank:
                logger.warning(
                    "rank %d has waited for %.0f s. %s", self._rank, seconds, self._finding
                )

    def _relay(self) -> None:
        report = self._report
        is_idle = report.idle_seconds >= sources.IDLE_SECONDS
        is_due = not (next(self._chances_to_post) % sources.BUSY_POSTS_APART or report.long_waits)
        if self._store and (is_idle or self._posted_idle or is_due) and _answers(self._store):
            sources.post(self._store, report)
            self._posted_idle = is_idle

    def _look(self) -> Report:
        root, now, earlier = self._root, time.monotonic(), self._since
        noted = root.origin.liveness.waits
        states = [each for each in states_in(root.session) if each.origin.liveness.waits is noted]
        self._since = {}

        def age(key: Hashable) -> float:
            return now - self._since.setdefault(key, earlier.get(key, now))

        groups = [_describe(state, self._pace.waited(state.identity)) for state in states]
        waits = [
            Wait(call, state.identity, age(key) if seconds is None else seconds, awaited)
            for state in states
            for key, call, seconds, awaited in [*state.waits()] or _waits_in_torch(state)
        ]
        waits += [Wait(call, None, now - start, ranks) for call, start, ranks in [*noted.values()]]
        waits.sort(key=lambda wait: -wait.seconds)
        place = whereabouts(self._program, threading.main_thread().ident or 0)
        return Report(
            root.identity,
            self._rank,
            *self._place,
            self._command,
            time.time(),
            age(tuple(group.calls for group in groups)),
            place.line,
            place.in_library,
            groups,
            waits[:_MOST_WAITS],
            place.in_debugger,
        )


def _describe(state: GroupState, waited: list[float]) -> Group:
    group, failure, wrapped = state.group, state.health.failure, state.wrapped
    return Group(
        state.identity,
        group.group_name,
        state.backend_name,
        _spans(group.ranks),
        wrapped.collectives() if wrapped else state.health.collectives,
        str(failure).partition("\n")[0] if failure else None,
        [*failure.ranks] if failure else [],
        bool(wrapped) or any(transport.async_mode != "thread" for transport in state.engines),
        waited,
    )


def _waits_in_torch(state: GroupState) -> Iterable[tuple[Hashable, str, None, list[int] | None]]:
    return wrapped.waits() if (wrapped := state.wrapped) else ()


def _first_waiting(job: Job) -> int | None:
    running = (rank for rank, state in job.states.items() if state == "running")
    return next((rank for rank in running if job.reports[rank].long_waits), None)


def _answers(store: Store) -> bool:
    """torch logs a C++ stack trace for each use of a store whose host has left."""
    try:
        if isinstance(store, TCPStore):
            socket.create_connection((store.host, store.port), _TICK_SECONDS).close()
    except OSError:
        return False
    return True


def _was_interrupted() -> bool:
    error = sys.exc_info()[1] or getattr(sys, "last_value", None)
    for _ in range(8):  # a peer's Ctrl-C can come first, as a PeerError
        if error is None or isinstance(error, KeyboardInterrupt):
            break
        error = error.__context__
    return isinstance(error, KeyboardInterrupt)
