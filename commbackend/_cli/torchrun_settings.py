"""Checks the settings that `commbackend run` gives torchrun, and keeps its store on loopback."""

import argparse
import math
import uuid
from collections.abc import Callable

from torch.distributed import Store

from .._base.errors import CommError
from .._setup import secret, tcp_store
from .usage import UsageError, parse_whole

_TORCHRUN_PORT = 29500


def check_values(settings: argparse.Namespace) -> None:
    """torchrun would find these only once it runs, and then not say which flag is wrong."""
    from torch.distributed.elastic.multiprocessing import Std

    parsers: dict[str, Callable[[str], object]] = {
        "nnodes": _parse_hosts,
        "node-rank": parse_whole,
        "max-restarts": parse_whole,
        "master-port": _parse_port,
        "monitor-interval": _parse_interval,
        "rdzv-endpoint": _parse_endpoint if _meets_in_tcp_store(settings) else str,
        "redirects": Std.from_str,
        "tee": Std.from_str,
    }
    for flag, parse in parsers.items():
        try:
            parse(str(getattr(settings, flag.replace("-", "_"))))
        except ValueError as error:
            raise UsageError(f"argument --{flag}: {error}") from None
    if settings.rdzv_backend == "static" and settings.node_rank >= _parse_hosts(settings.nnodes):
        raise UsageError(f"--node-rank {settings.node_rank} needs a larger --nnodes")


def check_replaceable(settings: argparse.Namespace, wraps: bool) -> None:
    if wraps:
        raise UsageError("--replace cannot go with --wrap: only commbackend's own world can grow")
    if settings.max_restarts:
        raise UsageError("--replace keeps the survivors, and --max-restarts ends them; choose one")
    if len({*map(parse_whole, settings.nnodes.split(":"))}) > 1:
        raise UsageError(f"--replace needs a fixed number of hosts, not --nnodes {settings.nnodes}")
    if _parse_hosts(settings.nnodes) == 1 and settings.nproc_per_node.strip() == "1":
        raise UsageError("--replace needs two ranks or more, so that one survives")


def _parse_hosts(text: str) -> int:
    """The most hosts that N or MIN:MAX allows."""
    counts = [*map(parse_whole, text.split(":"))]
    if len(counts) > 2 or not 0 < counts[0] <= counts[-1]:
        raise ValueError(f"{text!r} is neither a number above zero nor a range such as 2:4")
    return counts[-1]


def _parse_port(text: str) -> None:
    if parse_whole(text) > 65535:
        raise ValueError(f"{text} is not a port number")


def _parse_interval(text: str) -> None:
    if not 0 < float(text) < math.inf:
        raise ValueError(f"{text} is not a number of seconds above zero")


def _parse_endpoint(text: str) -> tuple[str, int]:
    """The port is 0 where there is none."""
    from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint

    return parse_rendezvous_endpoint(text, 0)


def _meets_in_tcp_store(settings: argparse.Namespace) -> bool:
    """Any other rendezvous reads its endpoint in its own way."""
    in_file = "store_type=file" in settings.rdzv_conf.replace(" ", "").lower()
    return settings.rdzv_backend in ("static", "c10d") and not in_file


def host_store(settings: argparse.Namespace) -> Store | None:
    """Opens the store of a job that meets on loopback, and points torchrun's `settings` at it.

    torchrun's own stores listen on every address. But its static rendezvous opens only one, and
    shares a server that the process already has on that port.
    """
    is_alone = settings.standalone or _parse_hosts(settings.nnodes) == 1
    is_static = settings.rdzv_backend == "static" and not settings.standalone
    if is_alone:
        secret.use_new_secret()
    host, port = "", 0
    if settings.standalone:
        host = tcp_store.LOOPBACK
    elif _meets_in_tcp_store(settings) and (is_static or is_alone):
        host, port = _parse_endpoint(settings.rdzv_endpoint)
        if not settings.rdzv_endpoint:
            host, port = settings.master_addr, settings.master_port
    if not tcp_store.is_loopback(host):
        settings.master_port = settings.master_port or _TORCHRUN_PORT
        return None
    if not is_static:
        port = 0  # several c10d jobs may name one endpoint, and their ranks never see its port
    if is_alone:
        settings.standalone, settings.rdzv_backend = False, "static"
        settings.nnodes, settings.node_rank = "1", 0
        if settings.rdzv_id == "none":
            settings.rdzv_id = str(uuid.uuid4())
    else:
        port = port or _TORCHRUN_PORT
        secret.use_users_secret()
    store = None
    if settings.node_rank == 0:
        try:
            store = tcp_store.serve_on(tcp_store.listen_on_loopback(host, port))
        except OSError as error:
            raise CommError(f"cannot host the store at {host}:{port}: {error.strerror}") from None
        host, port = store.host, store.port
    settings.rdzv_endpoint = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    return store
