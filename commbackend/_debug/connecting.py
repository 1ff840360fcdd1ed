"""A rank's report for `commbackend status` while it has no group yet."""

import contextlib
import os
import socket
import sys
import time
from collections.abc import Iterator, Mapping, Sequence

from torch.distributed import Store, TCPStore

from .._base.sites import call_site
from .._base.store import attempt, unprefixed
from .._base.ticker import Ticker
from .._status import sources
from .._status.report import Report, Wait, spans

_TICK_SECONDS = 0.5


@contextlib.contextmanager
def reporting(
    doing: str,
    rank: int,
    ranks: Sequence[int],
    store: Store | str,
    waits: Mapping[int, tuple[str, float, list[int]]] | None = None,
) -> Iterator[None]:
    """`store` is the job's, or its "host:port". `doing` is shown while `waits` lists nothing."""
    reporter = _SetUpReporter(doing, rank, ranks, store, {} if waits is None else waits)
    with contextlib.ExitStack() as stack:
        stack.callback(reporter.close)
        for ticker in reporter.tickers if sys.platform == "linux" and len(ranks) > 1 else ():
            with contextlib.suppress(RuntimeError):  # with no thread to spare, there is no report
                ticker.start()
        yield


class _SetUpReporter:
    """It writes nothing until its first tick, so a quick start pays only for the threads."""

    def __init__(
        self,
        doing: str,
        rank: int,
        ranks: Sequence[int],
        store: Store | str,
        waits: Mapping[int, tuple[str, float, list[int]]],
    ) -> None:
        self._doing, self._rank, self._ranks, self._waits = doing, rank, ranks, waits
        self._started, self._line = time.monotonic(), call_site(sys._getframe())
        self._page: sources.Page | None = None
        self._has_posted = False
        self.tickers = [Ticker("status", _TICK_SECONDS, self._write)]
        if isinstance(store, str):
            self._job = store
        else:
            self._store = unprefixed(store)
            self._job = _name_of(self._store)
            # A thread of its own, since a store can stall.
            self.tickers.append(Ticker("relay", sources.posting_seconds(len(ranks)), self._post))

    def close(self) -> None:
        for ticker in self.tickers:
            ticker.stop()
        if self._page:
            self._page.close()
        if self._has_posted:
            attempt(lambda: sources.withdraw(self._store), _TICK_SECONDS)

    def _write(self) -> None:
        with contextlib.suppress(OSError, AttributeError):  # no descriptor, or an old libc
            self._page = self._page or sources.Page()
            self._page.write(self._look())

    def _post(self) -> None:
        if time.monotonic() - self._started > sources.IDLE_SECONDS:
            self._has_posted = True
            sources.post(self._store, self._look())

    def _look(self) -> Report:
        now = time.monotonic()
        waits = [*self._waits.values()] or [(self._doing, self._started, [])]
        return Report(
            job=self._job,
            rank=self._rank,
            ranks=spans(self._ranks),
            neighbours="",
            host=socket.gethostname(),
            pid=os.getpid(),
            command=" ".join(sys.argv)[:200],
            written=time.time(),
            idle_seconds=now - self._started,
            line=self._line,
            in_library=True,
            groups=[],
            waits=[Wait(call, None, now - start, awaited) for call, start, awaited in waits],
        )


def _name_of(store: Store) -> str:
    """What the ranks of a job have in common before they have met."""
    if isinstance(store, TCPStore):
        return f"{store.host}:{store.port}"
    return getattr(store, "path", f"the store of {os.getpid()}")
