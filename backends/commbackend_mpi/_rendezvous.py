"""A store for the ranks of an mpirun. Rank 0 hosts it, and sends its address through MPI."""

import functools
import os
import secrets
import socket
import time
from datetime import timedelta
from typing import Any

from torch.distributed import TCPStore

from commbackend import CommTimeoutError, ConfigError
from commbackend.plugin import Rendezvous

from ._library import load
from ._link import end_job_at_exit, keep_forever, pause

_LOOPBACK = "127.0.0.1"

# Kept for the life of the process, so that its later worlds meet in the same store.
_place: Rendezvous | None = None


def find(timeout: float) -> Rendezvous | None:
    """None where MPI has one rank, as it does under another launcher."""
    global _place
    world = load().COMM_WORLD
    if _place is None and world.size > 1:
        _wait_for_everyone(world, timeout)
        neighbours = world.Split_type(load().COMM_TYPE_SHARED)
        local_rank, one_host = neighbours.rank, neighbours.size == world.size
        neighbours.Free()
        _place = Rendezvous(
            _open_store(world, one_host, timeout), world.rank, world.size, local_rank
        )
    return _place


def _wait_for_everyone(world: Any, timeout: float) -> None:
    request, started = world.Ibarrier(), time.monotonic()
    while not request.Test():
        waited = time.monotonic() - started
        if waited > timeout:
            keep_forever(request)
            end_job_at_exit()
            raise CommTimeoutError(
                f"rank {world.rank} waited {timeout:g} s for the other ranks of the MPI job to "
                "call init"
            )
        pause(waited)


def _new_secret() -> dict[str, Any]:
    """The store's TLS option, unless the user has set their own or this torch has none."""
    names = ("PSK", "PSK_FILE", "CERT", "KEY", "CA")
    is_set = any(f"TORCH_TCPSTORE_TLS_{name}" in os.environ for name in names)
    is_known = "tls_psk" in (TCPStore.__init__.__doc__ or "")
    return {"tls_psk": secrets.token_hex(32)} if is_known and not is_set else {}


def _open_store(world: Any, one_host: bool, timeout: float) -> TCPStore:
    connect = functools.partial(
        TCPStore, timeout=timedelta(seconds=timeout), wait_for_workers=False
    )
    if world.rank == 0:
        named = os.environ.get("MASTER_ADDR", "").strip() or socket.gethostname()
        listener = socket.create_server((_LOOPBACK if one_host else "", 0), backlog=world.size)
        port = listener.getsockname()[1]
        tls = _new_secret()
        store = connect(_LOOPBACK, port, is_master=True, master_listen_fd=listener.detach(), **tls)
        world.bcast((_LOOPBACK if one_host else named, port, tls))
        return store
    host, port, tls = world.bcast(None)
    try:
        socket.create_connection((host, port), timeout).close()  # the store would keep retrying
        return connect(host, port, **tls)
    except (OSError, RuntimeError) as error:
        end_job_at_exit()
        raise ConfigError(
            f"rank {world.rank} cannot reach the store of rank 0 at {host}:{port} ({error}); "
            "set MASTER_ADDR to an address of rank 0's host"
        ) from error
