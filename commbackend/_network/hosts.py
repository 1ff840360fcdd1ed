"""Which ranks share a host, which here means a network namespace."""

import secrets
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from .._status.report import name_spans

#: Gives every member's JSON value, by group rank.
Share = Callable[[Any], list[Any]]


@dataclass(frozen=True)
class Host:
    name: str
    #: Global ranks, in the group's order. The first one tries the other hosts' addresses.
    ranks: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.name} ({name_spans(self.ranks)})"


def group_by_host(share: Share, ranks: Sequence[int]) -> list[Host]:
    """Every member calls this together.

    Host names and boot ids are no proof, since containers and cloned machines share them. An
    abstract socket's name is seen in exactly one network namespace, as loopback is.
    """
    name = f"\0commbackend-{secrets.token_hex(16)}"
    with _datagram_socket() as own, _datagram_socket() as caller:
        own.bind(name)
        sockets, host_names = zip(*share([name, socket.gethostname()]), strict=True)
        leaders = share(next(n for n, each in enumerate(sockets) if caller.connect_ex(each) == 0))
    members: dict[int, list[int]] = {}
    for rank, leader in zip(ranks, leaders, strict=True):
        members.setdefault(leader, []).append(rank)
    return [Host(host_names[leader], tuple(each)) for leader, each in members.items()]


def host_of_each_rank(hosts: Sequence[Host]) -> dict[int, int]:
    return {rank: index for index, host in enumerate(hosts) for rank in host.ranks}


def _datagram_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
