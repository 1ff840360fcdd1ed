"""Finds this process's rank, the world's size and a store, from arguments or from the launcher."""

import multiprocessing
import os
import socket
import warnings
from datetime import timedelta
from pathlib import Path
from typing import TypeAlias
from urllib.parse import parse_qsl, urlparse

import torch.distributed as dist
from torch.distributed import Store

from .._base.errors import CommTimeoutError, ConfigError
from .._base.store import poll
from .._base.torch_internals import default_store
from .._debug.connecting import reporting
from .._network.store_link import hung_up
from .._ops.transport import Rendezvous
from . import replaying, secret, tcp_store
from .launchers import TORCHRUN, Launcher, find_launcher, job_name, ranks_per_task

#: A URL, or the path of a file to meet in.
InitMethod: TypeAlias = str | os.PathLike[str]

_CONNECT_SECONDS = 2.0

# Kept for the life of the process: a rank that starts its next world early must not reach a
# server that rank 0 is about to take down.
_stores: dict[object, Store] = {}


def find(
    rank: int | None,
    size: int | None,
    init_method: InitMethod | None,
    store: Store | None,
    timeout: float,
) -> Rendezvous:
    if store is not None and init_method is not None:
        raise ValueError("pass init_method or store, not both")
    if stand_in := replaying.stand_in:
        if store is None or rank is None or size is None:
            return stand_in.place
        return Rendezvous(store, rank, size, stand_in.place.local_rank)
    if store is None and init_method is None and dist.is_initialized():
        rank = dist.get_rank() if rank is None else rank
        size = dist.get_world_size() if size is None else size
        store = default_store()
    method, launcher = _parse_method(init_method), find_launcher()
    query = {} if isinstance(method, Path) else dict(parse_qsl(urlparse(method).query))
    rank = _first(rank, query.get("rank"), launcher.rank)
    size = _first(size, query.get("world_size"), launcher.size)
    if rank is None and size is None and multiprocessing.parent_process():
        warnings.warn(
            "commbackend.init() in a worker process, such as one of mp.spawn, makes a world of "
            "that process alone. To join the workers, pass rank= and world_size=; to keep it "
            "alone, pass world_size=1",
            RuntimeWarning,
            stacklevel=3,
        )
    if rank is None and size in (None, 1):
        rank, size = 0, 1
    if rank is None or size is None:
        missing = "rank (RANK)" if rank is None else "world_size (WORLD_SIZE)"
        raise ConfigError(f"the {missing} is missing: pass it to init, or start with torchrun")
    if not 0 <= rank < size:
        raise ConfigError(f"rank {rank} does not exist in a world of size {size}")
    if store is None:
        store = _open_store(method, rank, size, launcher, timeout)
    return Rendezvous(store, rank, size, find_local_rank(rank, size))


def find_running_job(init_method: InitMethod | None, store: Store | None, timeout: float) -> Store:
    """Its store, for a process that is none of its ranks yet."""
    if store is not None and init_method is not None:
        raise ValueError("pass init_method or store, not both")
    if store is not None:
        return store
    return _open_store(_parse_method(init_method), -1, -1, TORCHRUN, timeout)


def find_link(address: InitMethod, rank: int, wait: float, timeout: float) -> Store:
    """The store of a link, which its rank 0 hosts. The others wait for it to appear."""
    if not isinstance(address, str | os.PathLike):
        raise TypeError(f"address must be text or a Path, not {address!r}")
    if isinstance(address, os.PathLike):
        return _file_store(Path(address), -1)
    scheme, _, place = address.strip().rpartition("://")
    if scheme.lower() == "file":
        return _file_store(Path(place), -1)
    host, _, port = place.rpartition(":")
    if scheme.lower() not in ("", "tcp") or not (host and _is_port(port)):
        raise ConfigError(f"the address must be host:port or file://path, unlike {address!r}")
    host, key = host.strip("[]"), ("link", os.getpid(), host, int(port))
    # A connection is never kept: when the link is opened again, its rank 0 may be a new process.
    if rank and not poll(lambda: _is_listening(host, int(port)), wait):
        raise CommTimeoutError(f"nothing listens at {address}", [0])
    with secret.shared_between_jobs(tcp_store.is_loopback(host)):
        if rank:
            # A short attempt, since it may have been a dying rank 0 that was still listening.
            store = tcp_store.connect(host, int(port), _CONNECT_SECONDS, f"rank {rank}")
            store.set_timeout(timedelta(seconds=timeout))
            return store
        if key not in _stores:
            # A killed rank 0 keeps its port for a moment after its peers have seen it die.
            if not poll(lambda: not _is_listening(host, int(port)), _CONNECT_SECONDS):
                raise ConfigError(
                    f"{address} is taken, by another program or by a job's own store; "
                    "give the link a free port"
                )
            _stores[key] = tcp_store.serve(host, int(port), timeout)
    return _stores[key]


def find_local_rank(rank: int, size: int = 1) -> int:
    launcher = find_launcher()
    local_rank = _first(None, None, launcher.local_rank)
    if local_rank is None:
        return rank
    siblings = ranks_per_task(launcher, rank, size)
    return local_rank * siblings + rank % siblings


def _parse_method(init_method: InitMethod | None) -> str | Path:
    if isinstance(init_method, os.PathLike):
        return Path(init_method)
    if not isinstance(init_method, str | None):
        raise TypeError(f"init_method must be a URL or a Path, not {init_method!r}")
    method = (init_method or "env://").strip()
    try:
        urlparse(method)
    except ValueError as error:
        raise ConfigError(f"init_method {method!r} is not a URL: {error}") from None
    return method


def _first(argument: int | None, query: str | None, variable: str) -> int | None:
    if argument is not None:
        if isinstance(argument, bool) or not isinstance(argument, int):
            raise TypeError(f"rank and world_size must be integers, not {argument!r}")
        return argument
    text = query or os.environ.get(variable)
    try:
        return int(text) if text else None
    except ValueError:
        raise ConfigError(
            f"{'init_method' if query else variable} holds {text!r}, not a number"
        ) from None


def _open_store(
    method: str | Path, rank: int, size: int, launcher: Launcher, timeout: float
) -> Store:
    if isinstance(method, Path):
        return _file_store(method, size)
    url = urlparse(method)
    if url.scheme == "file":
        return _file_store(Path(url.netloc + url.path), size)
    if url.scheme == "tcp":
        host, _, port = url.netloc.rpartition(":")
        return _tcp_store(host.strip("[]"), port, rank, size, timeout)
    if url.scheme != "env":
        raise ConfigError(
            f"init_method must start with env://, tcp:// or file://, unlike {method!r}"
        )
    if size == 1:
        return dist.HashStore()
    host, port = os.environ.get("MASTER_ADDR", "").strip(), os.environ.get("MASTER_PORT", "")
    if host and port:
        return _tcp_store(host, port, rank, size, timeout)
    if launcher is not TORCHRUN and os.environ.get(launcher.local_size) == str(size):
        return _file_store(secret.private_folder() / job_name(launcher), size)
    raise ConfigError(
        "the ranks have nowhere to meet: set MASTER_ADDR and MASTER_PORT to rank 0's host "
        "and a free port, or pass init_method or store"
    )


def _is_port(text: str) -> bool:
    return text.strip().isdecimal() and 0 < int(text) < 65536


def _is_listening(host: str, port: int) -> bool:
    """torch's own wait for a store ignores Ctrl-C, backs off for long, and logs each attempt."""
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except OSError:
        return False
    return True


def _tcp_store(host: str, port: str, rank: int, size: int, timeout: float) -> Store:
    if not host or not _is_port(port):
        raise ConfigError(f"the store needs a host and a port number, not {host!r} and {port!r}")
    key = (os.getpid(), host, int(port))
    if key in _stores and _stores[key] not in hung_up:
        return _stores[key]
    has_agent = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    is_agents = has_agent and os.environ.get("MASTER_PORT", "").strip() == str(int(port))
    had_secret = secret.is_configured()
    if rank == 0 and not is_agents:
        _stores[key] = tcp_store.serve(host, int(port), timeout)
    else:
        who = f"rank {rank}" if rank >= 0 else "join"
        place = f"{host}:{int(port)}"
        with reporting(f"trying to reach the store at {place}", rank, range(size), place):
            _stores[key] = tcp_store.connect(host, int(port), timeout, who)
    if has_agent and not had_secret:  # or torch could no longer reach torchrun's store
        secret.forget_users_secret()
    return _stores[key]


def _file_store(path: Path, size: int) -> Store:
    key = (os.getpid(), path)
    if key not in _stores or not os.path.exists(path):
        _create_private_file(path)
        _stores[key] = dist.FileStore(str(path), size)  # the last rank to exit removes the file
    return _stores[key]


def _create_private_file(path: Path) -> None:
    """torch would let every user read the file, and would keep retrying one that cannot exist."""
    if not os.path.isdir(path.parent):
        raise ConfigError(f"the store's folder {str(path.parent)!r} does not exist")
    if os.path.exists(path) and not os.path.isfile(path):
        kind = "a folder" if path.is_dir() else "a special file"
        raise ConfigError(f"the store needs an ordinary file, but {str(path)!r} is {kind}")
    try:
        os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot write the store's file {str(path)!r}: {error}") from None
