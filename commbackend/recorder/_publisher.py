"""Keeps a rank's last calls in the store, where the peers find them even once it is dead."""

import json
import os
import threading
from collections.abc import Callable
from typing import Any

from torch.distributed import PrefixStore, Store, TCPStore

from .._base.sites import whereabouts
from .._base.store import attempt, poll, read_present, unprefixed
from .._base.ticker import Ticker
from .._ops.primitives import Primitives
from ._entries import Entry
from ._journal import GroupJournal
from ._lineup import Report, line_up

_STORE_SECONDS = 1.0


def store_ticker(group_size: int, action: Callable[[], None]) -> Ticker:
    """Slower in a large group, which keeps the store's load bounded."""
    return Ticker("recorder", max(0.1, group_size / 500), action)


class CallLogPublisher:
    """A rank posts its calls as they change, and once more when a failed peer asks for them."""

    def __init__(
        self,
        group: Primitives,
        log: GroupJournal,
        elsewhere: Callable[[], list[str]],
        first: "CallLogPublisher | None",
    ) -> None:
        """`first` is that of the rank's oldest group, which learns when the store will go."""
        self._name, self._rank, self._ranks = group.group_name, group.rank, group.ranks
        self._store = PrefixStore("recorder", group.store)
        self._log, self._elsewhere = log, elsewhere
        self._program = threading.get_ident()
        self._posted, self._lock = "", threading.Lock()
        self._watches_host = not first and group.ranks[0] == 0 and _is_in_rank_0(group.store)
        self._host_left: threading.Event = first._host_left if first else threading.Event()
        self._ticker = store_ticker(group.size, self._tick)
        self._ticker.start()

    def close(self, last_word: str | None) -> None:
        """With a last word the group has ended; without, only the recording has."""

        def sign_off() -> None:
            self._post(last_word)
            if self._watches_host and last_word is not None:
                self._store.set(f"quiet/{self._rank}", "yes")
                if self._rank == 0:
                    # torch logs a C++ stack trace for each use of a store whose host has left.
                    others = [f"quiet/{rank}" for rank in range(len(self._ranks))]
                    poll(lambda: self._store.check(others), 4 * self._ticker.seconds)

        self._ticker.stop()
        if not self._host_left.is_set():
            attempt(sign_off, _STORE_SECONDS + 4 * self._ticker.seconds)

    def line_up(self, ask: bool) -> str:
        patience = 4 * self._ticker.seconds if ask else 0.0
        posts = attempt(lambda: self._collect(patience), _STORE_SECONDS + 2 * patience)
        if posts is None:
            own = {self._ranks[self._rank]: self._report(None)}
            silent = "\n  the store, hosted by rank 0 or the launcher, is silent about the others"
            return line_up(self._name, own, asked=False) + silent
        return line_up(self._name, dict(zip(self._ranks, map(_read, posts), strict=True)), ask)

    def _collect(self, patience: float) -> list[Any]:
        self._post("" if patience else None)
        ranks = range(len(self._ranks))
        if patience:
            self._store.set("asked", "yes")
            poll(lambda: self._store.check([f"answer/{rank}" for rank in ranks]), patience)
        answers = read_present(self._store, [f"answer/{rank}" for rank in ranks])
        return [
            (patience and answer) or read_present(self._store, [f"post/{rank}"])[0]
            for rank, answer in enumerate(answers)
        ]

    def _tick(self) -> None:
        if self._host_left.is_set():
            return
        self._post(self._whereabouts() if self._store.check(["asked"]) else None)
        if self._watches_host and self._store.check(["quiet/0"]):
            self._host_left.set()
            self._store.set(f"quiet/{self._rank}", "yes")

    def _post(self, answer: str | None) -> None:
        with self._lock:
            report = self._report(answer)
            text = json.dumps(report)
            if text != self._posted:
                if answer is None or not self._store.check([f"answer/{self._rank}"]):
                    self._store.set(f"post/{self._rank}", text)
                    if answer is not None:  # the first one stands, so that all ranks read the same
                        self._store.set(f"answer/{self._rank}", text)
                self._posted = text

    def _report(self, answer: str | None) -> Report:
        recent = self._log.last_calls()
        calls = [entry for entry in recent if entry.number]
        transfers = [entry for entry in recent if not entry.number]
        return Report(calls + transfers[-6:], self._elsewhere(), answer)

    def _whereabouts(self) -> str:
        if any(entry.number for entry in self._log.in_flight()):
            return ""  # it is in the collective, as it should be
        site = whereabouts(self._program).line
        return f"is at {site}" if site else ""


def _is_in_rank_0(store: Store) -> bool:
    is_tcp = isinstance(unprefixed(store), TCPStore)
    return is_tcp and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"


def _read(post: Any) -> Report | None:
    return Report([Entry(*entry) for entry in post[0]], *post[1:]) if post else None
