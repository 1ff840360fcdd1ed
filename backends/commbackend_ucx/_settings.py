"""The variables with which a worker of UCX's is made."""

import itertools
import math
import os
import socket
from collections.abc import Iterator
from pathlib import Path

from commbackend.plugin import Route
from commbackend_shm import _core

_DEVICES = "UCX_NET_DEVICES"
# The other ranks of a host may each take a port just as this one tries it.
_MOST_PORT_TRIES = 256


def interface_variable(on_one_host: bool) -> str:
    """The one that limits the search for a route. UCX's own can name RDMA devices instead."""
    if _names_interfaces(os.environ.get(_DEVICES, "")):
        return _DEVICES
    return "" if on_one_host else "GLOO_SOCKET_IFNAME"


def _names_interfaces(devices: str) -> bool:
    return set(devices.split(",")) <= {name for _, name in socket.if_nameindex()}


def network_settings(route: Route, over_rdma: bool) -> dict[str, str]:
    """The devices, ports and keepalive."""
    rdma_ports = sorted(Path("/sys/class/infiniband").glob("*/ports/*")) if over_rdma else []
    devices = ",".join([*(f"{p.parts[-3]}:{p.name}" for p in rdma_ports), *route.interfaces])
    given = os.environ.get(_DEVICES) or "all"
    if given != "all" and (over_rdma or not _names_interfaces(given)):
        devices = given
    # The framework names a host that has vanished. UCX gives up later, on links that it misses.
    period = math.ceil(route.patience / 10)
    defaults = {
        "UCX_TCP_PORT_RANGE": "0",
        "UCX_TCP_AF_PRIO": "inet6" if ":" in (route.address or "") else "inet,inet6",
        "UCX_TCP_BRIDGE_ENABLE": "y",
        "UCX_TCP_KEEPIDLE": "10s",
        "UCX_TCP_KEEPINTVL": f"{period}s",
        "UCX_TCP_KEEPCNT": str(math.ceil(route.patience / period)),
    }
    settings = {name: os.environ.get(name) or default for name, default in defaults.items()}
    if route.ports:
        settings["UCX_TCP_PORT_RANGE"] = f"{route.ports[0]}-{route.ports[-1]}"
    return settings | {_DEVICES: devices}


def port_choices(route: Route) -> Iterator[dict[str, str]]:
    """Settings to try in turn. Given a range with no free port, UCX would try it for ever."""
    if not route.ports:
        yield {}
        return
    free = (port for port in route.ports if _is_free(route.address or "", port))
    # The first port comes last as well, since a worker that the process has needs no free one.
    for port in itertools.chain(itertools.islice(free, _MOST_PORT_TRIES), route.ports[:1]):
        yield {"UCX_TCP_PORT_RANGE": str(port)}


def _is_free(address: str, port: int) -> bool:
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as trial:
        try:
            trial.bind((address, port))
        except OSError:
            return False
    return True


def protocol_settings(over_rdma: bool) -> dict[str, str]:
    """What the transport relies on, whatever the user has set for an MPI."""
    segment = str(_core.UCX_EAGER_BYTES + 1024)
    settings = {
        "UCX_MAX_EAGER_RAILS": "1",  # keeps the frames in order
        "UCX_RNDV_THRESH": "inf",  # the transport has its own flow control
        "UCX_TCP_CONN_NB": "y",  # or a silent host would block every group
        "UCX_TCP_TX_SEG_SIZE": segment,
        "UCX_TCP_RX_SEG_SIZE": segment,
    }
    if over_rdma:  # UCX's shared memory does not notice a dead peer
        return settings | {"UCX_TLS": os.environ.get("UCX_TLS", "^sm,self")}
    # Every frame is then a "short" message, which goes from the tensor straight to the socket.
    return settings | {"UCX_TLS": "tcp", "UCX_BCOPY_THRESH": segment, "UCX_ZCOPY_THRESH": "inf"}
