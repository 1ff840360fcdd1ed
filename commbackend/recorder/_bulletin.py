"""Keeps a rank's last calls in the store, where the peers find them even once it is dead."""

import json
import sys
import threading
from collections.abc import Callable
from typing import Any

from torch.distributed import PrefixStore

from .._group import Group
from .._sites import call_site
from .._store import attempt, poll, read_present
from ._entries import Entry, export
from ._lineup import Report, line_up
from ._log import GroupLog
from ._ticker import Ticker

_STORE_SECONDS = 1.0


class Bulletin:
    """A rank posts its calls as they change, and once more when a failed peer asks for them."""

    def __init__(self, group: Group, log: GroupLog, elsewhere: Callable[[], list[str]]) -> None:
        self._name, self._rank, self._ranks = group.group_name, group.rank, group.ranks
        self._store = PrefixStore("recorder", group.store)
        self._log, self._elsewhere = log, elsewhere
        self._program = threading.get_ident()
        self._posted, self._lock = "", threading.Lock()
        self._ticker = Ticker(group.size, self._tick)
        self._ticker.start()

    def close(self, last_word: str | None) -> None:
        self._ticker.stop()
        attempt(lambda: self._post(last_word), _STORE_SECONDS)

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
        self._post(self._whereabouts() if self._store.check(["asked"]) else None)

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
        log = self._log
        # In this order, a call that ends meanwhile is seen twice rather than never.
        raw = [*log.in_flight(), *log.collectives.copy(), *log.transfers.copy()]
        entries = {(entry.name, entry.start): entry for entry in map(export, raw)}
        recent = sorted(entries.values(), key=lambda entry: entry.start)
        calls = [entry for entry in recent if entry.number]
        transfers = [entry for entry in recent if not entry.number]
        return Report(calls + transfers[-6:], self._elsewhere(), answer)

    def _whereabouts(self) -> str:
        if any(export(entry).number for entry in self._log.in_flight()):
            return ""  # it is in the collective, as it should be
        site = call_site(sys._current_frames().get(self._program))
        return f"is at {site}" if site else ""


def _read(post: Any) -> Report | None:
    return Report([Entry(*entry) for entry in post[0]], *post[1:]) if post else None
