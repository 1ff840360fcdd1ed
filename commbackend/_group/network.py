"""What a job's groups share of the network: the addresses that work, and news of lost ranks.

It lasts as long as one of those groups does. The transports notice most failures by themselves, so
this acts only on the rest.
"""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass

from torch.distributed import Store

from .._base.errors import CommError, PeerError, name_ranks
from .._base.store import poll
from .._base.ticker import Ticker
from .._network.addresses import Endpoint
from .._network.options import NetworkOptions
from .._network.store_link import hang_up_on_store
from .._network.watch import News, Watch
from .._runtime.group import GroupRuntime

_TICK_SECONDS = 0.25
# Hosts that vanish together are found within a keepalive period, and get one error.
_GATHER_SECONDS = 1.0
# A rank that has died may have sent all that a call needs, which is then still being copied.
_DEATH_GRACE_SECONDS = 4.0
_NEWS_SECONDS = 1.5
# How the transports and the roll call blame a rank of which they know only that its link is gone.
_PRESUMED_DEAD = re.compile(r"(rank \d+|\d+ more)(, which died or left| died while)")


@dataclass(frozen=True)
class Way:
    """What one search has found."""

    name: str  # the same on all of its ranks
    options: NetworkOptions
    #: By host, the address that was chosen, and all that it has.
    endpoints: Sequence[Endpoint]
    addresses: Sequence[set[str]]
    store: Store
    watch: Watch

    @property
    def own(self) -> Endpoint:
        return self.endpoints[self.watch.host_of[self.watch.rank]]


class JobNetwork:
    def __init__(self) -> None:
        self.ways: list[Way] = []
        #: The groups that use it. Those that are connected have an identity.
        self._groups: dict[GroupRuntime, str] = {}
        self._stalled_since: dict[GroupRuntime, float] = {}
        self._hung_up_on: set[News] = set()
        self._has_lost_store = False
        self._ticker: Ticker | None = None
        self._ended: list[Way] = []

    def enter(self, group: GroupRuntime, identity: str = "") -> None:
        self._groups[group] = identity

    def leave(self, group: GroupRuntime) -> None:
        self._groups.pop(group, None)
        self._stalled_since.pop(group, None)
        if not self._groups and self.ways:
            self._ended, self.ways = self.ways, []  # `shrink` still asks who was lost
            for way in self._ended:
                way.watch.close()
            if self._ticker:
                self._ticker.stop()
                self._ticker = None

    def lost(self, ranks: Sequence[int]) -> list[int]:
        """Those of these global ranks that have died, or whose hosts have vanished."""
        gone = {rank for way, news, _ in self._news() for rank in _victims(way.watch, news)}
        return [rank for rank in ranks if rank in gone]

    def loss(self, what: str, ranks: Sequence[int]) -> PeerError:
        """The error of `what`, which needs these lost ranks."""
        return self._loss(what, ranks, "silent") or PeerError(
            f"{what} lost {name_ranks(ranks)}, which died or left", ranks
        )

    def on_news(self) -> None:
        if not self._ticker:
            self._ticker = Ticker("losses", _TICK_SECONDS, self._fail_groups)
            self._ticker.start()

    def answer(self, identity: str) -> list[int] | None:
        """For a peer: whom this rank's transport takes for dead. None if the group has ended."""
        for state, each in [*self._groups.items()]:
            if each == identity and not state.health.closed:
                return [state.group.ranks[rank] for rank in state.group.dead_ranks()]
        return None

    def reconsider(self, state: GroupRuntime, error: CommError) -> CommError:
        """A transport takes a rank whose connection has broken for dead, but it may be alive."""
        group, identity = state.group, self._groups.get(state, "")
        if not (isinstance(error, PeerError) and _PRESUMED_DEAD.search(str(error))):
            return error
        rank, what = error.ranks[0], f"group {group.group_name!r}"
        me = group.ranks[group.rank]
        watch = next((way.watch for way in self.ways if rank in way.watch.host_of), None)
        if not watch:
            return error
        if vanished := self._loss(what, group.ranks, "silent"):
            return vanished
        if rank == me:  # a peer's verdict, which that peer is correcting too
            poll(lambda: bool(self._broken_link(watch, identity)), _NEWS_SECONDS)
        elif not (self._broken_link(watch, identity) or self._has_died(rank)):
            if (its_dead := watch.ask(rank, identity)) is None:
                poll(lambda: rank not in watch.watched, _NEWS_SECONDS)
            else:
                watch.tell(News("broke", rank, (its_dead or [me])[0], identity))
        if news := self._broken_link(watch, identity):
            ends = " and ".join(_place(watch, end) for end in sorted((news.rank, news.witness)))
            return PeerError(f"{what} lost the link between {ends}, which are both alive")
        return self._loss(what, group.ranks if rank == me else error.ranks, "refusing") or error

    def _broken_link(self, watch: Watch, identity: str) -> News | None:
        return next((news for news in watch.news if news.group == identity), None)

    def _has_died(self, rank: int) -> bool:
        return any(news[:2] == ("died", rank) for _, news, _ in self._news())

    def _news(self) -> list[tuple[Way, News, float]]:
        ways = self.ways or self._ended
        return [(way, *entry) for way in ways for entry in way.watch.news.items()]

    def _fail_groups(self) -> None:
        now = time.monotonic()
        silences = [entry for entry in self._news() if entry[1].kind == "silent"]
        if silences and now - max(since for *_, since in silences) < _GATHER_SECONDS:
            return
        for way, news, _ in silences:
            if news not in self._hung_up_on:
                self._hung_up_on.add(news)
                addresses = way.addresses[way.watch.host_of[_victims(way.watch, news)[0]]]
                self._has_lost_store |= hang_up_on_store(way.store, addresses)
        for state, identity in [*self._groups.items()]:
            if identity and not state.health.failure and (cause := self._cause_for(state, now)):
                (state.health.fail if self._has_lost_store else state.health.fail_all)(cause)

    def _cause_for(self, state: GroupRuntime, now: float) -> PeerError | None:
        """A death ends only a call that waits for that rank, as it does on one host."""
        group = state.group
        name = f"group {group.group_name!r}"
        if vanished := self._loss(name, group.ranks, "silent"):
            return vanished
        dead = self.lost(group.ranks)
        for _, call, _, awaited in state.waits() if dead else ():
            if missed := [rank for rank in dead if awaited is None or rank in awaited]:
                if now - self._stalled_since.setdefault(state, now) < _DEATH_GRACE_SECONDS:
                    return None
                what = f"{call} on {name}"
                return self._loss(what, missed, "refusing") or self.loss(what, missed)
        self._stalled_since.pop(state, None)
        return None

    def _loss(self, what: str, ranks: Sequence[int], kind: str) -> PeerError | None:
        """If there is news of this kind about any of these ranks."""
        blamed, lines = set(), []
        for way, news, _ in self._news():
            if news.kind == kind and (victims := {*_victims(way.watch, news)} & {*ranks}):
                blamed |= victims
                lines.append(f"\n  {_describe(way.watch, news)}")
        text = f"{what} lost {name_ranks(sorted(blamed))}{''.join(lines[:8])}"
        return PeerError(text, sorted(blamed)) if blamed else None


def _victims(watch: Watch, news: News) -> Sequence[int]:
    """Where two hosts cannot reach each other, the other one is lost to each of them."""
    if news.kind == "broke":
        return ()
    if news.kind != "silent":
        return [news.witness if news.rank == watch.rank else news.rank]
    is_about_us = watch.host_of[news.rank] == watch.host_of[watch.rank]
    return watch.hosts[watch.host_of[news.witness if is_about_us else news.rank]].ranks


def _describe(watch: Watch, news: News) -> str:
    if news.kind == "silent":
        host, witness = (watch.hosts[watch.host_of[rank]] for rank in (news.rank, news.witness))
        return (
            f"{host} has not answered {witness} for {watch.patience:g} s (the option patience=): "
            "it is down, or a link between them is"
        )
    return (
        f"the link between {_place(watch, news.witness)} and {_place(watch, news.rank)} was "
        "reset, and a new one is refused: a firewall broke it, or that host has restarted"
    )


def _place(watch: Watch, rank: int) -> str:
    return f"rank {rank} on {watch.hosts[watch.host_of[rank]].name}"
