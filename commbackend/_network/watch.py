"""Notices that a rank has died, or that its host has vanished, whatever the transport is doing.

Each rank keeps an idle TCP connection to a few others, with keepalive. It is the peer's kernel that
answers those probes, so a rank that is busy or stopped is never taken for lost. What a rank finds
out, it tells those who watch it, and they pass it on.

A connection opens with a line of JSON from the caller: the listener's token, and either null or the
identity of a group to ask about. All further lines come from the listener.
"""

import asyncio
import contextlib
import hmac
import json
import math
import secrets
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import Any, NamedTuple

from .addresses import Endpoint, listen
from .choice import advise, no_route
from .event_loop import LINK_ERRORS, EventLoop, Reader, Writer, describe_failure
from .hosts import host_of_each_rank
from .search import Meeting, require_none

_FIRST_CALL_SECONDS = 6.0
# Once the patience has run out, one more call covers the time between two keepalive probes.
_CALL_SECONDS = 2.5
_ANSWER_SECONDS = 1.5
# Every host is watched from this many on either side of it, and from each power of two beyond.
_NEAR_HOSTS = 4
_HELLO, _GOODBYE = "hello", "goodbye"
# What another thread gets from a loop that is closing.
_CLOSED = (RuntimeError, futures.CancelledError, futures.TimeoutError)


class News(NamedTuple):
    """`witness` has found that `rank` "died", is "refusing" calls, or is "silent" with its host.

    Or a transport's connection between the two "broke", in the group with the identity `group`.
    """

    kind: str
    rank: int
    witness: int
    group: str = ""


class Watch:
    def __init__(
        self,
        meeting: Meeting,
        place: Endpoint,
        on_news: Callable[[], None],
        answer: Callable[[str], Any],
    ) -> None:
        """Every member makes one together. `answer` is for a peer that asks about a group."""
        self.hosts, self.patience = meeting.hosts, meeting.options.patience
        self.host_of = host_of_each_rank(self.hosts)
        #: All that has been found out, here or elsewhere, with when it was first heard.
        self.news: dict[News, float] = {}
        #: The ranks that this one has a connection to, or is trying to reach again.
        self.watched: set[int] = set()
        self.rank, self._on_news, self._answer = meeting.rank, on_news, answer
        self._token = secrets.token_hex(16)
        self._subjects: set[tuple[object, ...]] = set()
        self._watchers: set[Writer] = set()
        self._loop = EventLoop("watch")
        try:
            self._connect(meeting, place)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._loop.close()

    def ask(self, rank: int, group: str) -> Any:
        """From another thread: what a rank's `answer` gives, or None if it does not answer."""

        async def ask() -> Any:
            async with self._loop.dial(self._peers[rank][0], _ANSWER_SECONDS) as (reader, writer):
                _send(writer, [self._peers[rank][1], group])
                return json.loads(await reader.readline())

        with contextlib.suppress(*LINK_ERRORS, *_CLOSED):
            return self._loop.start(asyncio.wait_for(ask(), _ANSWER_SECONDS)).result(
                2 * _ANSWER_SECONDS
            )
        return None

    def tell(self, news: News) -> None:
        """From another thread."""

        async def tell() -> None:
            self._hear(news)

        with contextlib.suppress(*_CLOSED):
            self._loop.start(tell()).result(_ANSWER_SECONDS)

    def _connect(self, meeting: Meeting, place: Endpoint) -> None:
        problem = None
        try:
            listener = listen(place.address, meeting.options.ports)
        except OSError as error:
            problem = f"rank {self.rank} cannot listen on {place.address}: {error.strerror}"
            problem += ". Each rank of a host needs two ports" if meeting.options.ports else ""
        else:
            _keep_alive(listener, self.patience)  # its connections inherit that
            place = place._replace(port=listener.getsockname()[1])
            self._loop.serve(listener, self._attend)
        places, tokens, problems = zip(*meeting.share([place, self._token, problem]), strict=True)
        require_none(meeting.ranks, problems)
        self._peers = {
            rank: (Endpoint(*each), token)
            for rank, each, token in zip(meeting.ranks, places, tokens, strict=True)
        }
        rows = [*self._rows_to_watch()]
        self._require_reachable(meeting, [row[0] for row in rows])
        for row in rows:
            self._loop.start(self._watch_in_turn(row))

    def _rows_to_watch(self) -> Iterator[Sequence[int]]:
        """For this host and some others, the ranks there. The first one still there is watched."""
        own, count = self.host_of[self.rank], len(self.hosts)
        steps = {*range(_NEAR_HOSTS + 1), *(1 << power for power in range(count.bit_length()))}
        position = self.hosts[own].ranks.index(self.rank)
        for host in {(own + sign * step) % count for step in steps for sign in (1, -1)}:
            ranks = self.hosts[host].ranks
            first = position % len(ranks)
            if row := [rank for rank in ranks[first:] + ranks[:first] if rank != self.rank]:
                yield row

    def _require_reachable(self, meeting: Meeting, ranks: list[int]) -> None:
        """A firewall that admits only some ports must not look like a vanished host later."""

        async def call(rank: int) -> tuple[int, str] | None:
            endpoint = self._peers[rank][0]
            try:
                async with self._loop.dial(endpoint, min(_FIRST_CALL_SECONDS, meeting.timeout / 2)):
                    return None
            except LINK_ERRORS as error:
                return self.host_of[rank], f"{endpoint} {describe_failure(error)}"

        calls = [self._loop.start(call(rank)) for rank in ranks]
        reports = meeting.share([*filter(None, (each.result() for each in calls))])
        failures = {
            (self.host_of[rank], host): outcome
            for rank, report in zip(meeting.ranks, reports, strict=True)
            for host, outcome in report
        }
        if failures:
            hosts, advice = self.hosts, advise(failures.values(), meeting.options)
            lines = [f"{hosts[a]} cannot reach {hosts[b]}: {t}" for (a, b), t in failures.items()]
            raise no_route(meeting.group_name, hosts, [*failures], lines, advice)

    async def _attend(self, reader: Reader, writer: Writer) -> None:
        line = await asyncio.wait_for(reader.readline(), self.patience)
        if not hmac.compare_digest(line[: len(self._token) + 2], f'["{self._token}'.encode()):
            return
        if (group := json.loads(line)[1]) is not None:
            _send(writer, self._answer(group))
            return
        for each in (_HELLO, *self.news):
            _send(writer, each)
        self._watchers.add(writer)
        try:
            await reader.read(1)
        except asyncio.CancelledError:  # this rank is leaving
            _send(writer, _GOODBYE)
            raise
        finally:
            self._watchers.discard(writer)

    async def _watch_in_turn(self, row: Sequence[int]) -> None:
        for rank in row:
            self.watched.add(rank)
            if kind := await self._await_end(rank):
                self._hear(News(kind, rank, self.rank))
            self.watched.discard(rank)
            if kind == "silent":
                return

    async def _await_end(self, rank: int) -> str | None:
        """The kind of its end. None if it has said goodbye, or was gone before it was called.

        A connection that ends proves nothing by itself, so the rank is called again.
        """
        endpoint, token = self._peers[rank]
        deadline = time.monotonic() + self.patience
        if_refused = None
        while True:
            is_connected = is_greeted = False
            try:
                async with self._loop.dial(endpoint, _CALL_SECONDS) as (reader, writer):
                    is_connected = True
                    _keep_alive(writer.get_extra_info("socket"), self.patience)
                    _send(writer, [token, None])
                    async for line in reader:
                        if (message := json.loads(line)) == _GOODBYE:
                            return None
                        if message == _HELLO:
                            is_greeted, if_refused = True, "refusing"
                        else:
                            self._hear(News(*message))
                if not is_greeted:
                    return if_refused
                if_refused, deadline = "died", time.monotonic() + self.patience
            except (ConnectionRefusedError, ValueError, TypeError):  # or another program answers
                return if_refused
            except LINK_ERRORS as error:
                if is_connected:
                    was_reset = isinstance(error, ConnectionError)
                    deadline = time.monotonic() + (self.patience if was_reset else _CALL_SECONDS)
                elif time.monotonic() > deadline:
                    return "silent"
            await asyncio.sleep(0.1)

    def _hear(self, news: News) -> None:
        if (subject := self._subject(news)) not in self._subjects:
            self._subjects.add(subject)
            self.news = {**self.news, news: time.monotonic()}  # other threads read the old one
            for writer in self._watchers:
                _send(writer, news)
            self._on_news()

    def _subject(self, news: News) -> tuple[object, ...]:
        """A second witness of the same thing is no news."""
        if news.kind == "silent":
            return news.kind, self.host_of[news.rank]
        return (news.kind, news.group) if news.kind == "broke" else ("gone", news.rank)


def _send(writer: Writer, message: object) -> None:
    if not writer.is_closing():
        writer.write(json.dumps(message).encode() + b"\n")


def _keep_alive(link: socket.socket, patience: float) -> None:
    """The connection then fails once the peer's host has not answered for that long."""
    period = math.ceil(patience / 30)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, period)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, period)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, round(patience * 1000))
