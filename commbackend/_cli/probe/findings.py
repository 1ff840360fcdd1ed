"""What was measured, and which hosts and links stand out. Hosts are given by their index."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from ..._network.hosts import Host

# Healthy links differ by less, even with other traffic or another switch in between.
_SLOW_FACTOR = 3
_LATENCY_NOISE_SECONDS = 1e-3


@dataclass(frozen=True)
class Link:
    sender: int
    receiver: int
    latency_seconds: float
    bytes_per_second: float


@dataclass(frozen=True)
class Finding:
    kind: Literal["blocked", "slow host", "slow link"]
    hosts: Sequence[int]
    text: str


@dataclass(frozen=True)
class Survey:
    backend: str | None
    hosts: Sequence[Host]
    links: Sequence[Link]
    #: Each sender and receiver that could not connect.
    blocked: Sequence[tuple[int, int]]
    findings: Sequence[Finding]


def rate_text(bytes_per_second: float) -> str:
    bits = bytes_per_second * 8
    return f"{bits / 1e9:.1f} Gbit/s" if bits >= 1e9 else f"{bits / 1e6:.1f} Mbit/s"


def latency_text(seconds: float) -> str:
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} µs"


def find_slow(hosts: Sequence[Host], links: Sequence[Link]) -> list[Finding]:
    """A host or a link is named once, although it may be slow both ways and by both measures."""
    latencies = {(link.sender, link.receiver): link.latency_seconds for link in links}

    def latency(link: Link) -> float:
        """Both ends have timed the same round trip."""
        return min(link.latency_seconds, latencies[link.receiver, link.sender])

    by_rate = _Measure(lambda link: 1 / link.bytes_per_second, lambda cost: rate_text(1 / cost), 0)
    findings: dict[frozenset[int], Finding] = {}
    for measure in (by_rate, _Measure(latency, latency_text, _LATENCY_NOISE_SECONDS)):
        for finding in measure.outliers(hosts, links):
            if not any(named <= {*finding.hosts} for named in findings):
                findings[frozenset(finding.hosts)] = finding
    return [*findings.values()]


@dataclass(frozen=True)
class _Measure:
    cost: Callable[[Link], float]  # lower is better
    text: Callable[[float], str]
    noise: float

    def outliers(self, hosts: Sequence[Host], links: Sequence[Link]) -> Iterator[Finding]:
        """A host is judged by its best link, since one slow host slows a link of every other."""
        best: dict[tuple[int, str], float] = {}
        for link in sorted(links, key=self.cost):
            best.setdefault((link.sender, "sends"), self.cost(link))
            best.setdefault((link.receiver, "receives"), self.cost(link))
        usual = statistics.median_low(best.values())
        limit, others = max(_SLOW_FACTOR * usual, usual + self.noise), self.text(usual)
        # Between only two hosts, nothing tells the ends from the link.
        slow = {end for end, cost in best.items() if cost > limit and len(best) > 4}
        for host in sorted({host for host, _ in slow}):
            ends = [end for end in ((host, "sends"), (host, "receives")) if end in slow]
            how = " and ".join(f"{verb} at {self.text(best[host, verb])}" for _, verb in ends)
            text = f"{hosts[host]} is slow: at best it {how}, where most hosts reach {others}."
            yield Finding("slow host", [host], text)
        for link in sorted(links, key=self.cost, reverse=True):
            if self.cost(link) > limit:
                text = (
                    f"The link from {hosts[link.sender]} to {hosts[link.receiver]} is slow: "
                    f"{self.text(self.cost(link))}, where most hosts reach {others}."
                )
                yield Finding("slow link", [link.sender, link.receiver], text)
