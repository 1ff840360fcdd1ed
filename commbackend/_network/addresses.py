"""This host's addresses, and listening on them."""

import errno
import ipaddress
import socket
from collections.abc import Sequence
from typing import Any, NamedTuple

from .options import spell_ports


class Endpoint(NamedTuple):
    interface: str
    address: str
    port: int

    def __str__(self) -> str:
        address = f"[{self.address}]" if ":" in self.address else self.address
        return f"{address}:{self.port} ({self.interface})"


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def own_addresses(only: Sequence[str]) -> list[tuple[str, str]]:
    """The interfaces and addresses that another host might reach. IPv4 comes first."""
    import psutil  # type: ignore[import-untyped]  # a job on one host need not load it

    states, found = psutil.net_if_stats(), []
    for label, entries in psutil.net_if_addrs().items():
        interface = label.partition(":")[0]  # eth0:1 is a second address of eth0
        is_up = interface in states and states[interface].isup
        if is_up and (not only or interface in only or label in only):
            found += [(interface, each.address) for each in entries if _is_shareable(each)]
    return sorted(found, key=lambda entry: family_of(entry[1]))


def _is_shareable(entry: Any) -> bool:
    if entry.family not in (socket.AF_INET, socket.AF_INET6):
        return False
    address = ipaddress.ip_address(entry.address)
    # A link-local IPv6 address needs the caller's interface, which no transport's address carries.
    return not (address.is_loopback or (address.version == 6 and address.is_link_local))


def listen(address: str, ports: range | None) -> socket.socket:
    """On the highest free port, which leaves the lowest ones to the transport."""
    for port in reversed(ports or [0]):
        try:
            return socket.create_server(
                (address, port), family=family_of(address), backlog=socket.SOMAXCONN
            )
        except OSError as error:
            if error.errno != errno.EADDRINUSE or not ports:
                raise
    assert ports
    raise OSError(errno.EADDRINUSE, f"every port in {spell_ports(ports)} is taken")
