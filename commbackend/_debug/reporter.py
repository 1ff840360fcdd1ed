"""Keeps a rank's report fresh for `commbackend status`, and logs who holds the rank up.

A thread looks at what the calls note anyway, so they pay nothing for it.
"""

import contextlib
import functools
import logging
import os
import socket
import sys
import threading
import time
import weakref
from collections.abc import Hashable, Iterator

from torch.distributed import Store, TCPStore

from commbackend_status import sources
from commbackend_status.finding import Job
from commbackend_status.report import Group, Report, Wait, spans

from .._base.sites import whereabouts
from .._base.store import unprefixed
from .._base.ticker import Ticker
from .._group.state import GroupState, states_in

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
        group, lookout = root.group, root.origin.lookout
        self._root, self._rank, self._program = root, group.ranks[group.rank], threading.get_ident()
        self._pids = lookout.pids(group.ranks) | {self._rank: os.getpid()}
        self._place = (_spans(group.ranks), spans(self._pids), socket.gethostname(), os.getpid())
        self._command = " ".join(sys.argv)[:200]
        #: When each call in flight, and the present count of calls, was first seen.
        self._since: dict[Hashable, float] = {}
        self._next_look, self._quiet_ticks, self._logged = _FIRST_LOOK_SECONDS, 0, False
        self._finding: str | None = None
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

    def _tick(self) -> None:
        self._report = report = self._look()
        with contextlib.suppress(ValueError):  # it has been closed
            self._page.write(report)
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

    def _investigate(self, seconds: float) -> None:
        nearby = sources.on_this_host(set(self._pids.values()))
        nearby = [each for each in nearby if each.report and each.report.job == self._report.job]
        job = Job([sources.Sighting("running", self._report), *nearby])
        # The first waiting rank on each host asks the store, and the first of all speaks.
        if (store := self._store) and _first_waiting(job) == self._rank and _answers(store):
            with contextlib.suppress(RuntimeError):
                posted = sources.in_store(store)
                ours = [each for each in posted if each.report and each.report.job == job.first.job]
                job = Job([*ours, *nearby], with_store=True) if ours else job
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
        if self._store and (is_idle or self._posted_idle) and _answers(self._store):
            sources.post(self._store, report)
            self._posted_idle = is_idle

    def _look(self) -> Report:
        root, now, earlier = self._root, time.monotonic(), self._since
        noted = root.origin.lookout.waits
        states = [each for each in states_in(root.session) if each.origin.lookout.waits is noted]
        self._since = {}

        def age(key: Hashable) -> float:
            return now - self._since.setdefault(key, earlier.get(key, now))

        groups = [*map(_describe, states)]
        waits = [
            Wait(call, state.identity, age(key) if seconds is None else seconds, awaited)
            for state in states
            for key, call, seconds, awaited in _waits_on(state)
        ]
        waits += [Wait(call, None, now - start, ranks) for call, start, ranks in [*noted.values()]]
        waits.sort(key=lambda wait: -wait.seconds)
        return Report(
            root.identity,
            self._rank,
            *self._place,
            self._command,
            time.time(),
            age(tuple(group.calls for group in groups)),
            *whereabouts(self._program, threading.main_thread().ident or 0),
            groups,
            waits[:_MOST_WAITS],
        )


def _describe(state: GroupState) -> Group:
    group, failure = state.group, state.health.failure
    return Group(
        state.identity,
        group.group_name,
        state.backend_name,
        _spans(group.ranks),
        state.health.collectives,
        str(failure).partition("\n")[0] if failure else None,
        [*failure.ranks] if failure else [],
    )


def _waits_on(state: GroupState) -> Iterator[tuple[Hashable, str, float | None, list[int] | None]]:
    """Each with what tells it from the next, and its seconds and ranks where those are known."""
    group, health, native = state.group, state.health, state.executor.native
    if health.failure:
        return
    known = native.waits() if native else []
    for call, seconds, peers in known:
        yield None, call, seconds, [group.ranks[peer] for peer in peers]
    if not known and (running := health.running) is not None:
        yield (state.identity, health.collectives), str(running), None, None
    for transfer in [] if known else state.p2p.awaited():
        peers = [*group.ranks] if transfer.root is None else [group.ranks[transfer.root]]
        yield weakref.ref(transfer), str(transfer), None, peers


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
