"""The first rank of each host times sends to the others, on the backend that a job would get."""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.distributed import PrefixStore

from ..._base.errors import NoRouteError
from ..._group.backend import Backend
from ..._group.bootstrap import StoreBootstrap
from ..._group.liveness import LivenessProbe
from ..._group.state import Origin
from ..._network.hosts import group_by_host, host_of_each_rank
from ..._ops.transport import Rendezvous
from ..._setup import rendezvous
from ..._setup.config import for_device
from ..._setup.namespace import fresh_namespace
from ..._setup.world import build_root
from .findings import Finding, Link, Survey, find_slow

_PINGS, _PING_SECONDS = 30, 0.1
# Messages grow until one lasts long enough to hide the latency and TCP's slow start.
_SIZES = (128 << 10, 512 << 10, 2 << 20, 8 << 20, 32 << 20)
_ENOUGH_SECONDS, _ENOUGH_ROUND_TRIPS = 0.07, 20
_DONE = -1


def survey_hosts(spec: str, rounds: int, timeout: float) -> Survey:
    """Every rank calls this together. The hosts that cannot connect are left out in turn."""
    place = rendezvous.find(None, None, None, None, timeout)
    store, _ = fresh_namespace(place, timeout)
    ranks = range(place.size)
    with StoreBootstrap(store, place.rank, ranks, "probe", timeout, LivenessProbe()) as meeting:
        hosts = group_by_host(meeting.share, ranks)
        host_of, leaders = host_of_each_rank(hosts), [host.ranks[0] for host in hosts]
        blocked: list[tuple[int, int]] = []
        findings: list[Finding] = []
        while len(leaders) > 1:
            apart = dataclasses.replace(place, store=PrefixStore(f"of {len(leaders)}", store))
            with contextlib.ExitStack() as stack:
                own = _take_part(spec, apart, leaders, rounds, timeout, stack)
                reports = [*filter(None, meeting.share(own))]
            if not (failures := [report for report in reports if "error" in report]):
                links = [
                    Link(host_of[sender], host_of[receiver], *figures)
                    for report in reports
                    for sender, receiver, *figures in report["links"]
                ]
                findings += find_slow(hosts, links)
                return Survey(reports[0]["backend"], hosts, links, blocked, findings)
            failure = max(failures, key=lambda report: len(report["blocked"]))
            blocked += [(host_of[caller], host_of[called]) for caller, called in failure["blocked"]]
            at_fault = sorted({host_of[rank] for rank in failure["ranks"] or leaders})
            findings.append(Finding("blocked", at_fault, f"Blocked: {failure['error']}"))
            leaders = [rank for rank in leaders if host_of[rank] not in at_fault]
        return Survey(None, hosts, [], blocked, findings)


def _take_part(
    spec: str,
    place: Rendezvous,
    leaders: Sequence[int],
    rounds: int,
    timeout: float,
    stack: contextlib.ExitStack,
) -> dict[str, Any] | None:
    """This rank's report. Its group lasts as long as `stack`."""
    if place.rank not in leaders:
        return None
    place = dataclasses.replace(place, rank=leaders.index(place.rank), size=len(leaders))
    origin = Origin(tuple(leaders), place.local_rank, "probe")
    try:
        group = build_root(for_device(spec, "cpu"), place, timeout, origin)
    except NoRouteError as error:
        return {"error": str(error), "ranks": error.ranks, "blocked": error.links}
    stack.callback(group.destroy_process_group)
    me, data, links = leaders[group.rank], torch.zeros(_SIZES[-1], dtype=torch.uint8), []
    for partner in partners(group.rank, group.size, rounds):
        peer = leaders[partner]
        for sender in sorted((me, peer)):
            if sender == me:
                links.append((me, peer, *_time_link(group, peer, data)))
            else:
                _answer(group, peer, data)
    return {"backend": group.get_backend(), "links": links}


def partners(host: int, count: int, rounds: int) -> Iterator[int]:
    """A round-robin tournament, in which no host is in two pairs at once. Past `rounds`, a sample.

    In round r, a meets b if a + b = r on a ring of an odd size. That leaves one host over, who
    meets the host outside the ring, if there is one.
    """
    ring = count - 1 + count % 2
    rounds = min(rounds, ring)
    for turn in (step * ring // rounds for step in range(rounds)):
        left_over = turn * (ring + 1) // 2 % ring
        partner = left_over if host == ring else ring if host == left_over else (turn - host) % ring
        if partner < count:
            yield partner


def _time_link(group: Backend, peer: int, data: torch.Tensor) -> tuple[float, float]:
    """The latency and the bandwidth. Each is the best of its tries, since noise only adds time."""
    header = torch.zeros(1, dtype=torch.int64)

    def deliver(size: int) -> float:
        header.fill_(size)
        started = time.perf_counter()
        group.send(header, peer)
        if size:
            group.send(data[:size], peer)
        group.recv(header, peer)
        return time.perf_counter() - started

    deliver(0)  # it waits for the peer's last round, and may have to connect
    deadline = time.perf_counter() + _PING_SECONDS
    tries = itertools.takewhile(lambda n: n < 3 or time.perf_counter() < deadline, range(_PINGS))
    round_trip = min(deliver(0) for _ in tries)
    enough = max(_ENOUGH_SECONDS, _ENOUGH_ROUND_TRIPS * round_trip)
    for size in _SIZES:
        seconds = deliver(size)
        if seconds > enough or size == _SIZES[-1]:
            seconds = min(seconds, deliver(size))
        if seconds > enough:
            break
    group.send(header.fill_(_DONE), peer)
    return round_trip / 2, size / seconds


def _answer(group: Backend, peer: int, data: torch.Tensor) -> None:
    header = torch.zeros(1, dtype=torch.int64)
    while True:
        group.recv(header, peer)
        if (size := int(header)) == _DONE:
            return
        if size:
            group.recv(data[:size], peer)
        group.send(header, peer)
