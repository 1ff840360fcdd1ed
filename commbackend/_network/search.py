"""The hosts try each other's addresses, before any transport does.

One rank of each host listens on all of its addresses, and greets each caller with a random token.
A caller sends nothing, and the token shows that it has reached that very host.
"""

import asyncio
import contextlib
import errno
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch.distributed import Store

from .._base.errors import NoRouteError
from .addresses import Endpoint, listen, own_addresses
from .choice import Trials, explain
from .event_loop import LINK_ERRORS, EventLoop, Reader, Writer, describe_failure
from .hosts import Host, Share, host_of_each_rank
from .options import NetworkOptions
from .store_link import store_addresses

# The first round tries only each host's best guess, and the others try all that has not worked yet.
# Two short ones keep a silent guess cheap. The long ones outlast lost packets and busy hosts.
_ROUND_SECONDS = (0.35, 0.35, 2.0, 4.5)
_MOST_ADDRESSES = 16
_MOST_CALLS_AT_ONCE = 256  # a process often has only 1024 descriptors


@dataclass(frozen=True)
class Meeting:
    """A group's members while they connect, as one of them sees it. Ranks are global."""

    group_name: str
    rank: int
    ranks: Sequence[int]
    hosts: Sequence[Host]
    options: NetworkOptions
    timeout: float
    store: Store
    share: Share
    #: Shows in `commbackend status` what this rank is doing, and for which ranks it waits.
    showing: Callable[[str, list[int]], contextlib.AbstractContextManager[None]]

    def require_none(self, problem: str | None) -> None:
        require_none(self.ranks, self.share(problem))


def require_none(ranks: Sequence[int], problems: Sequence[str | None]) -> None:
    if failed := {rank: text for rank, text in zip(ranks, problems, strict=True) if text}:
        raise NoRouteError(failed[min(failed)], failed)


def search(meeting: Meeting) -> tuple[list[Endpoint], list[set[str]]]:
    """Every member calls this together. It gives each host's endpoint, and all of its addresses."""
    with contextlib.ExitStack() as stack:
        return _Search(meeting, stack).run()


class _Search:
    def __init__(self, meeting: Meeting, stack: contextlib.ExitStack) -> None:
        self._meeting, hosts = meeting, meeting.hosts
        self._own = host_of_each_rank(hosts)[meeting.rank]
        self._leaders = [meeting.ranks.index(host.ranks[0]) for host in hosts]
        self._loop: EventLoop | None = None
        if hosts[self._own].ranks[0] == meeting.rank:
            self._loop = stack.enter_context(contextlib.closing(EventLoop("search")))

    def run(self) -> tuple[list[Endpoint], list[set[str]]]:
        meeting = self._meeting
        offers = self._from_leaders(self._offer)
        require_none([host.ranks[0] for host in meeting.hosts], [o["problem"] for o in offers])
        self._tokens = [offer["token"].encode() for offer in offers]
        # On the store's own host, the best guess is where the others have reached the store.
        guesses = {offer["store"] for offer in offers}
        trials = Trials(
            [
                sorted(
                    map(Endpoint._make, offer["endpoints"]), key=lambda e: e.address not in guesses
                )
                for offer in offers
            ]
        )
        for number, seconds in enumerate(_ROUND_SECONDS if all(trials.endpoints) else ()):
            self._try(
                trials, 1 if number == 0 else _MOST_ADDRESSES, min(seconds, meeting.timeout / 2)
            )
            if chosen := trials.choose(one_network=number == 0):
                return chosen, [{e.address for e in each} for each in trials.endpoints]
        raise explain(trials, meeting.hosts, meeting.group_name, meeting.options)

    def _from_leaders(self, answer: Callable[[EventLoop], Any]) -> list[Any]:
        answers = self._meeting.share(answer(self._loop) if self._loop else None)
        return [answers[leader] for leader in self._leaders]

    def _offer(self, loop: EventLoop) -> dict[str, Any]:
        options, host = self._meeting.options, self._meeting.hosts[self._own]
        token, endpoints, problem = secrets.token_hex(16), [], None

        async def greet(reader: Reader, writer: Writer) -> None:
            writer.write(token.encode())
            await reader.read(1)  # whoever closes first keeps its port in TIME_WAIT

        source, store = store_addresses(self._meeting.store) or (None, None)
        addresses = sorted(own_addresses(options.interfaces), key=lambda own: own[1] != source)
        for interface, address in addresses[:_MOST_ADDRESSES]:
            try:
                listener = listen(address, options.ports)
            except OSError as error:
                if error.errno != errno.EADDRNOTAVAIL:  # an IPv6 address that is not ready yet
                    problem = f"{host} cannot listen on {address}: {error.strerror}"
            else:
                endpoints.append(Endpoint(interface, address, listener.getsockname()[1]))
                loop.serve(listener, greet)
        if options.interfaces and not addresses:
            problem = (
                f"the other hosts cannot reach {host}: {options.named_by} keeps it to "
                f"{', '.join(options.interfaces)}, which is loopback, is down or has no address. "
                "Without it, the hosts find an interface by themselves"
            )
        return {"token": token, "endpoints": endpoints, "store": store, "problem": problem}

    def _try(self, trials: Trials, count: int, seconds: float) -> None:
        """One round, on up to `count` endpoints of each host."""
        targets = [(host, e) for host, each in enumerate(trials.endpoints) for e in each[:count]]

        def call_others(loop: EventLoop) -> list[tuple[int, bool, str]]:
            due = {
                number: (host, endpoint)
                for number, (host, endpoint) in enumerate(targets)
                if host != self._own and self._own in trials.failures.get(endpoint, [self._own])
            }
            with self._meeting.showing(*self._describe([*due.values()])):
                results = loop.start(self._call_all(loop, [*due.values()], seconds)).result()
            # Every rank reads this, so a success is listed only where its source address matters.
            return [
                (number, reached, detail)
                for (number, (host, _)), (reached, detail) in zip(due.items(), results, strict=True)
                if host == 0 or not reached
            ]

        reports = self._from_leaders(call_others)
        trials.failures.update({endpoint: {} for _, endpoint in targets})
        for caller, report in enumerate(reports):
            for number, reached, detail in report:
                if reached:
                    trials.sources[targets[number][1], caller] = detail
                else:
                    trials.failures[targets[number][1]][caller] = detail

    def _describe(self, targets: list[tuple[int, Endpoint]]) -> tuple[str, list[int]]:
        hosts = self._meeting.hosts
        places = [f"{hosts[host].name} at {endpoint}" for host, endpoint in targets[:3]]
        more = f" and {len(targets) - 3} more" if targets[3:] else ""
        awaited = sorted({hosts[host].ranks[0] for host, _ in targets})
        return f"trying to reach {', '.join(places)}{more}", awaited

    async def _call_all(
        self, loop: EventLoop, targets: list[tuple[int, Endpoint]], seconds: float
    ) -> list[tuple[bool, str]]:
        """For each target: whether it was reached, and from which address or why not."""
        slots = asyncio.Semaphore(_MOST_CALLS_AT_ONCE)

        async def call(host: int, endpoint: Endpoint) -> tuple[bool, str]:
            async with loop.dial(endpoint, seconds) as (reader, writer):
                with contextlib.suppress(EOFError):
                    if await reader.readexactly(len(self._tokens[host])) == self._tokens[host]:
                        return True, writer.get_extra_info("sockname")[0]
                return False, "leads to another program"

        async def call_in_turn(host: int, endpoint: Endpoint) -> tuple[bool, str]:
            try:
                async with slots:
                    return await asyncio.wait_for(call(host, endpoint), seconds)
            except LINK_ERRORS as error:
                return False, describe_failure(error)

        return await asyncio.gather(*(call_in_turn(*target) for target in targets))
