"""From what the hosts have tried to an address for each, or to the reason why there is none."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Sequence

from .._base.errors import NoRouteError
from .addresses import Endpoint, family_of
from .event_loop import SILENT
from .hosts import Host
from .options import NetworkOptions, spell_ports

_MOST_LINES = 8


class Trials:
    """What every rank knows of the attempts so far. Hosts are given by their index."""

    def __init__(self, offers: Sequence[Sequence[Endpoint]]) -> None:
        """`offers` has each host's endpoints, best first."""
        uses = collections.Counter(a for offer in offers for a in {e.address for e in offer})
        #: Such an address, as of Docker's bridge, leads each host that has it to itself.
        self.ambiguous = [[e for e in offer if uses[e.address] > 1] for offer in offers]
        self.endpoints = [[e for e in offer if uses[e.address] == 1] for offer in offers]
        #: By endpoint and calling host, what went wrong. An endpoint that is absent is untried.
        self.failures: dict[Endpoint, dict[int, str]] = {}
        #: By an endpoint of host 0 and the calling host, the address that it called from.
        self.sources: dict[tuple[Endpoint, int], str] = {}

    def choose(self, one_network: bool) -> list[Endpoint] | None:
        """Endpoints of one address family, each of which every other host has reached.

        A transport also sends from its own address. So with several networks, the hosts should all
        take the same one: that over which they reach host 0's endpoint. `one_network` requires it.
        """
        usable = [[e for e in each if self.failures.get(e) == {}] for each in self.endpoints]
        for strict, anchor in itertools.product(
            [True] if one_network else [True, False], usable[0]
        ):
            chosen = [anchor]
            for host, endpoints in enumerate(usable[1:], start=1):
                source = self.sources.get((anchor, host))
                alike = [e for e in endpoints if family_of(e.address) == family_of(anchor.address)]
                chosen += ([e for e in alike if e.address == source] or ([] if strict else alike))[
                    :1
                ]
            if len(chosen) == len(usable):
                return chosen
        return None

    def blocked(self) -> list[tuple[int, int]]:
        """The pairs of hosts of which the first has reached no endpoint of the second."""
        return [
            (caller, host)
            for caller, host in itertools.permutations(range(len(self.endpoints)), 2)
            if all(caller in self.failures.get(each, {}) for each in self.endpoints[host])
        ]

    def outcomes(self, caller: int, host: int) -> str:
        failed = [(e, self.failures.get(e, {}).get(caller)) for e in self.endpoints[host]]
        return "; ".join(f"{endpoint} {failure}" for endpoint, failure in failed if failure)


def explain(
    trials: Trials, hosts: Sequence[Host], group_name: str, options: NetworkOptions
) -> NoRouteError:
    blocked = trials.blocked()
    if lacking := [host for host, endpoints in enumerate(trials.endpoints) if not endpoints]:
        lines = [_lack(hosts[host], trials.ambiguous[host]) for host in lacking]
        advice = (
            "Give each host an address of its own. Containers need a network that spans the hosts, "
            "or the host's own, as with 'docker run --network host'"
        )
        return no_route(group_name, hosts, blocked, lines, advice, lacking)
    pairs = blocked or [
        pair for pair in itertools.permutations(range(len(hosts)), 2) if trials.outcomes(*pair)
    ]
    lines = [
        f"{hosts[caller]} cannot reach {hosts[host]}: {trials.outcomes(caller, host)}"
        for caller, host in pairs
    ]
    advice = (
        advise((trials.outcomes(*pair) for pair in blocked), options)
        if blocked
        else "Each host needs one address that all the others reach, all IPv4 or all IPv6"
    )
    return no_route(group_name, hosts, pairs, lines, advice)


def advise(outcomes: Iterable[str], options: NetworkOptions) -> str:
    if any(SILENT in each or "refused" in each for each in outcomes):
        if options.ports:
            advice = (
                f"Let the firewall admit TCP ports {spell_ports(options.ports)} between the hosts"
            )
        else:
            advice = (
                "A firewall is the likely cause. Admit all TCP between the hosts, or admit one "
                "range and name it, as in COMMBACKEND='auto(ports=24000-24063)'"
            )
    else:
        advice = "Put the hosts on one network, or add routes between theirs"
    if options.interfaces:
        named = ", ".join(options.interfaces)
        advice += f". Only {named} was tried, because of {options.named_by}"
    return advice


def no_route(
    group_name: str,
    hosts: Sequence[Host],
    pairs: Sequence[tuple[int, int]],
    lines: Sequence[str],
    advice: str,
    at_fault: Iterable[int] = (),
) -> NoRouteError:
    """`pairs` are the calling and the called host of each link that failed."""
    more = [f"and {len(lines) - _MOST_LINES} more"] if lines[_MOST_LINES:] else []
    details = "".join(f"\n  {line}" for line in (*lines[:_MOST_LINES], *more))
    ranks = sorted(rank for host in at_fault or _cover(pairs) for rank in hosts[host].ranks)
    error = NoRouteError(
        f"the hosts of group {group_name!r} cannot all reach each other{details}\n{advice}.", ranks
    )
    error.links = [(hosts[caller].ranks[0], hosts[host].ranks[0]) for caller, host in pairs]
    return error


def _cover(pairs: Sequence[tuple[int, int]]) -> Iterator[int]:
    """Few hosts without which no link of these is left. Host 0, with the store, goes last."""
    while pairs:
        counts = collections.Counter(itertools.chain(*pairs))
        yield (worst := max(counts, key=lambda host: (counts[host], host)))
        pairs = [pair for pair in pairs if worst not in pair]


def _lack(host: Host, ambiguous: Sequence[Endpoint]) -> str:
    if not ambiguous:
        return f"{host} has only loopback addresses"
    addresses = ", ".join(f"{each.address} ({each.interface})" for each in ambiguous)
    return f"{host} has only addresses that another host has too: {addresses}"
