"""Finds this process's rank, the world's size and a store, from arguments or from the launcher."""

import os
import stat
import tempfile
from datetime import timedelta
from pathlib import Path
from urllib.parse import parse_qsl, urlparse

import torch.distributed as dist
from torch.distributed import Store

from .._base.errors import CommTimeoutError, ConfigError
from .._base.torch_internals import default_store
from .._ops.transport import Rendezvous
from .launchers import TORCHRUN, Launcher, find_launcher, job_name

# Kept for the life of the process: a rank that starts its next world early must not reach a
# server that rank 0 is about to take down.
_stores: dict[object, Store] = {}


def find(
    rank: int | None, size: int | None, init_method: str | None, store: Store | None, timeout: float
) -> Rendezvous:
    if store is not None and init_method is not None:
        raise ValueError("pass init_method or store, not both")
    if store is None and init_method is None and dist.is_initialized():
        rank = dist.get_rank() if rank is None else rank
        size = dist.get_world_size() if size is None else size
        store = default_store()
    url = urlparse((init_method or "env://").strip())
    launcher = find_launcher()
    query = dict(parse_qsl(url.query))
    rank = _first(rank, query.get("rank"), launcher.rank)
    size = _first(size, query.get("world_size"), launcher.size)
    if rank is None and size in (None, 1):
        rank, size = 0, 1
    if rank is None or size is None:
        missing = "rank (RANK)" if rank is None else "world_size (WORLD_SIZE)"
        raise ConfigError(f"the {missing} is missing: pass it to init, or start with torchrun")
    if not 0 <= rank < size:
        raise ConfigError(f"rank {rank} does not exist in a world of size {size}")
    if store is None:
        store = _open_store(url.geturl(), rank, size, launcher, timeout)
    return Rendezvous(store, rank, size, find_local_rank(rank))


def find_running_job(init_method: str | None, store: Store | None, timeout: float) -> Store:
    """Its store, for a process that is none of its ranks yet."""
    if store is not None and init_method is not None:
        raise ValueError("pass init_method or store, not both")
    if store is not None:
        return store
    return _open_store((init_method or "env://").strip(), -1, -1, TORCHRUN, timeout)


def find_local_rank(default: int) -> int:
    local_rank = _first(None, None, find_launcher().local_rank)
    return default if local_rank is None else local_rank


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


def _open_store(method: str, rank: int, size: int, launcher: Launcher, timeout: float) -> Store:
    url = urlparse(method)
    if url.scheme == "file":
        return _file_store(Path(url.netloc + url.path), size)
    if url.scheme == "tcp":
        host, _, port = url.netloc.rpartition(":")
        return _tcp_store(host.strip("[]"), port, rank, timeout)
    if url.scheme != "env":
        raise ConfigError(
            f"init_method must start with env://, tcp:// or file://, unlike {method!r}"
        )
    if size == 1:
        return dist.HashStore()
    host, port = os.environ.get("MASTER_ADDR", "").strip(), os.environ.get("MASTER_PORT", "")
    if host and port:
        return _tcp_store(host, port, rank, timeout)
    if launcher is not TORCHRUN and os.environ.get(launcher.local_size) == str(size):
        return _file_store(_job_file(launcher), size)
    raise ConfigError(
        "the ranks have nowhere to meet: set MASTER_ADDR and MASTER_PORT to rank 0's host "
        "and a free port, or pass init_method or store"
    )


def _tcp_store(host: str, port: str, rank: int, timeout: float) -> Store:
    if not host or not port.strip().isdecimal() or not 0 < int(port) < 65536:
        raise ConfigError(f"the store needs a host and a port number, not {host!r} and {port!r}")
    key = (os.getpid(), host, int(port))
    serves = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    if key not in _stores:
        try:
            _stores[key] = dist.TCPStore(
                host,
                int(port),
                is_master=serves,
                timeout=timedelta(seconds=timeout),
                wait_for_workers=False,  # the first meeting waits, and names who is missing
                multi_tenant=True,
            )
        except RuntimeError as error:
            if serves:
                raise ConfigError(
                    f"rank 0 cannot host the store on port {port}: {error}"
                ) from error
            who = f"rank {rank}" if rank >= 0 else "join"
            text = f"{who} did not reach the store of rank 0 at {host}:{port}: {error}"
            raise CommTimeoutError(text, [0]) from error
    return _stores[key]


def _file_store(path: Path, size: int) -> Store:
    if not path.parent.is_dir():
        raise ConfigError(f"the store's folder {str(path.parent)!r} does not exist")
    key = (os.getpid(), path)
    if key not in _stores or not path.exists():
        _stores[key] = dist.FileStore(str(path), size)  # the last rank to exit removes the file
    return _stores[key]


def _job_file(launcher: Launcher) -> Path:
    """Where the ranks of one mpirun or srun on one host meet, in a folder of this user's alone."""
    folder = Path(tempfile.gettempdir(), f"commbackend-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or stat.S_IMODE(status.st_mode) != 0o700:
        raise ConfigError(f"{folder} is not private to this user; remove it, or set MASTER_ADDR")
    return folder / job_name(launcher)
