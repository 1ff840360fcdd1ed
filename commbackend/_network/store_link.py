"""This process's connections to a TCP store, which torch does not show."""

import contextlib
import os
import socket
from collections.abc import Collection, Iterator
from pathlib import Path

from torch.distributed import Store, TCPStore

from .._base.store import unprefixed

#: The stores that are of no more use, although their hosts may come back.
hung_up: list[Store] = []


def store_addresses(store: Store) -> tuple[str, str] | None:
    """The address from which this rank reached the store, and the one at which it did."""
    for link, remote in _links(store):
        return _plain(link.getsockname()[0]), remote
    return None


def hang_up_on_store(store: Store, addresses: Collection[str]) -> bool:
    """Ends the connections to a store at one of these addresses, and says whether it is there.

    A call on a store whose host has vanished would block for a quarter of an hour, and torch has no
    way to cancel one. Now it raises, as it does when the store's process has died.
    """
    found = False
    for link, remote in _links(store):
        if remote in addresses:
            found = True
            with contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)
    if found:
        hung_up.append(unprefixed(store))
    return found


def _links(store: Store) -> Iterator[tuple[socket.socket, str]]:
    """A copy of each socket that is connected to the store's port, with the peer's address."""
    if not isinstance(client := unprefixed(store), TCPStore):
        return
    for entry in Path("/proc/self/fd").iterdir():
        try:
            if not os.readlink(entry).startswith("socket:"):
                continue
            # With this flag, Python leaves the socket's own blocking mode alone.
            kind = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
            link = socket.socket(socket.AF_INET6, kind, 0, fileno=os.dup(int(entry.name)))
        except OSError:  # another thread has closed it
            continue
        with link:
            try:
                peer = link.getpeername()
            except OSError:
                continue
            if isinstance(peer, tuple) and peer[1] == client.port:
                yield link, _plain(peer[0])


def _plain(address: str) -> str:
    """torch reaches an IPv4 host through an IPv6 socket."""
    return address.removeprefix("::ffff:") if "." in address else address
