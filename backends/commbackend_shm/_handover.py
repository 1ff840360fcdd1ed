"""Hands a file descriptor to the ranks on this host, which also proves that they are on it.

The socket is abstract: it leaves no file behind, and does not cross network namespaces. Both ends
check that the other is the same user, and the taker must show a token that only the group knows.
"""

import contextlib
import hmac
import os
import secrets
import socket
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from commbackend import Backend

#: A socket's name and its token.
Ticket = Sequence[str]
Share = Callable[[Any], list[Any]]

_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid
_MOST_FILES = 2


@contextlib.contextmanager
def offering(fds: Sequence[int]) -> Iterator[Ticket]:
    name, token = f"commbackend-{secrets.token_hex(16)}", secrets.token_hex(32)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind("\0" + name)
        listener.listen(socket.SOMAXCONN)
        listener.dup().close()  # raises here if the server would have no descriptor to accept with
        server = threading.Thread(target=_serve, args=(listener, token, fds), daemon=True)
        server.start()
        try:
            yield name, token
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            server.join()


def fetch(ticket: Ticket, timeout: float) -> list[int]:
    """The offered descriptors. Raises OSError if the offer is out of reach or is refused."""
    name, token = ticket
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as link:
        link.settimeout(None)  # with a timeout, connect fails at once while the backlog is full
        link.connect("\0" + name)
        link.settimeout(timeout)
        if not _is_same_user(link):
            raise PermissionError("it belongs to another user")
        link.send(token.encode())
        answer, fds, _, _ = socket.recv_fds(link, 1, _MOST_FILES)
    for fd in fds:
        os.set_inheritable(fd, False)
    if not answer:
        raise PermissionError("it refused the token")
    return fds


def find_hosts(group: Backend) -> list[list[int]]:
    """For `do_connect`: the group ranks, divided into those that can share memory."""
    with offering([]) as own:
        tickets = group.share(own)
        leader = next(
            rank for rank, ticket in enumerate(tickets) if _reaches(ticket, group.timeout)
        )
        leaders = group.share(leader)
    hosts: dict[int, list[int]] = {}
    for rank, leader in enumerate(leaders):
        hosts.setdefault(leader, []).append(rank)
    return list(hosts.values())


def _reaches(ticket: Ticket, timeout: float) -> bool:
    try:
        fetch(ticket, timeout)
    except OSError:
        return False
    return True


def _serve(listener: socket.socket, token: str, fds: Sequence[int]) -> None:
    while True:
        try:
            link, _ = listener.accept()
        except TimeoutError:  # the program has set a default timeout for sockets
            continue
        except OSError:
            return
        with link, contextlib.suppress(OSError):
            link.settimeout(10)
            if _is_same_user(link) and hmac.compare_digest(link.recv(256), token.encode()):
                socket.send_fds(link, [b"+"], fds)


def _is_same_user(link: socket.socket) -> bool:
    credentials = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(credentials)[1] == os.geteuid())
