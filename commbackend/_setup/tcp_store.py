"""Hosts a job's TCP store, or connects to it. One for this host alone stays closed to others."""

import errno
import ipaddress
import socket
from datetime import timedelta
from typing import Any

from torch.distributed import DistStoreError, TCPStore

from .._base.errors import CommError, CommTimeoutError, ConfigError
from .._network.addresses import family_of
from . import secret

LOOPBACK = "127.0.0.1"
# However short the timeout of `init`, a TLS handshake on a busy host gets this long.
_HANDSHAKE_SECONDS = 2.0


def is_loopback(host: str) -> bool:
    """No name is resolved: on Debian a host's own leads to 127.0.1.1, yet other hosts use it."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def listen_on_loopback(host: str = LOOPBACK, port: int = 0) -> socket.socket:
    address = LOOPBACK if host.lower() == "localhost" else host
    return socket.create_server((address, port), family=family_of(host), backlog=socket.SOMAXCONN)


def serve_on(listener: socket.socket, timeout: float = 300) -> TCPStore:
    """Given no socket, torch would listen on every address, whatever host it is told."""
    host, port = listener.getsockname()[:2]
    return _serve(host, port, timeout, master_listen_fd=listener.detach())


def serve(host: str, port: int, timeout: float) -> TCPStore:
    if not is_loopback(host):
        return _serve(host, port, timeout)
    try:
        listener = listen_on_loopback(host, port)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise ConfigError(f"cannot host the store at {host}:{port}: {error}") from error
        # torch shares the server if this process has it already, and otherwise fails as we did.
        return _serve(host, port, timeout)
    with listener:
        secret.use_users_secret()
        return serve_on(listener, timeout)


def connect(host: str, port: int, timeout: float, who: str) -> TCPStore:
    try:
        return _open(host, port, timeout)
    except RuntimeError as error:
        if not (isinstance(error, DistStoreError) and "TLS" in str(error)):
            text = f"{who} did not reach the store of rank 0 at {host}:{port}: {error}"
            raise CommTimeoutError(text, [0]) from error
        if secret.is_configured() or not is_loopback(host):
            raise ConfigError(
                f"{who} needs the job's secret for the store at {host}:{port}: set {secret.KEY}, "
                f"or torch's other TLS variables, as the job has them. {error}"
            ) from error
    secret.use_users_secret()
    try:
        return connect(host, port, timeout, who)
    except CommError:
        secret.forget_users_secret()
        raise


def _serve(host: str, port: int, timeout: float, **options: Any) -> TCPStore:
    try:
        # With multi_tenant, torch.distributed and torchrun share the server that they find.
        return _open(host, port, timeout, is_master=True, multi_tenant=True, **options)
    except RuntimeError as error:
        raise ConfigError(f"cannot host the store on port {port}: {error}") from error


def _open(host: str, port: int, timeout: float, **options: Any) -> TCPStore:
    # It does not wait for the workers: the first meeting does, and names who is missing.
    limit = timedelta(seconds=max(timeout, _HANDSHAKE_SECONDS))
    return TCPStore(host, port, timeout=limit, wait_for_workers=False, **options)
