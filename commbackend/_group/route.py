"""`find_route`: where a transport should listen, so that every member can reach it."""

import os
import secrets
import socket
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from .._base.errors import BackendUnavailableError, name_ranks, unknown_name
from .._network.choice import advise, no_route
from .._network.event_loop import SILENT
from .._network.hosts import Share, group_by_host, host_of_each_rank
from .._network.options import NetworkOptions, spell_ports
from .._network.search import Meeting, require_none, search
from .._network.watch import Watch
from .membership import Membership
from .network import Way
from .state import GroupState, state_of


@dataclass(frozen=True)
class Route:
    """Where this rank's transport listens and sends from."""

    #: Those that the user has named, or else the one that was found. Off Linux none is found.
    interfaces: tuple[str, ...]
    #: An address there that every member reaches. None if it is for the transport to choose.
    address: str | None
    #: The ports that it may listen on, if the option `ports` limits them.
    ports: range | None
    #: For how many seconds a host may be silent. The framework ends the group after that.
    patience: float
    _group: Membership
    _way: Way | None = None

    def require_reached(self, silent: Sequence[int]) -> None:
        """Every member calls this after its transport has tried to connect.

        `silent` are the global ranks that did not answer it. If any member has one, all raise as
        `find_route` does.
        """
        group, way = self._group, self._way
        reports = dict(zip(group.ranks, group.share([*silent]), strict=True))
        if not (unreached := sorted({rank for each in reports.values() for rank in each})):
            return
        backend, host_of = group.get_backend(), way.watch.host_of if way else {}
        links = {(host_of.get(a, 0), host_of.get(b, 0)) for a in reports for b in reports[a]}
        pairs = sorted((caller, host) for caller, host in links if caller != host)
        if not (way and pairs):
            text = f"{backend} cannot connect to {name_ranks(unreached)}"
            raise BackendUnavailableError(text, unreached)
        hosts, ports = (
            way.watch.hosts,
            f"ports {spell_ports(self.ports)}" if self.ports else "a port of its own",
        )
        lines = [
            f"{hosts[caller]} cannot reach {hosts[host]}: {way.endpoints[host].address} answers, "
            f"but {backend} there {SILENT} on {ports}"
            for caller, host in pairs
        ]
        raise no_route(group.group_name, hosts, pairs, lines, advise([SILENT], way.options))


def find_route(group: Membership, variable: str = "") -> Route:
    """For `do_connect`, on every member: tries the hosts' addresses, and takes ones that work.

    The option `interface` decides where it is given, or else the environment variable of this name.
    If there is no route, every member raises, and `auto` tries no other backend.
    """
    state = state_of(group)
    options = _options(state, variable)
    known = [
        way
        for way in state.origin.liveness.network.ways
        if way.options == options and all(rank in way.watch.host_of for rank in group.ranks)
    ]
    own = [_unknown_interface(group, options), sys.platform, [way.name for way in known]]
    problems, platforms, names, proposals = zip(
        *group.share([*own, secrets.token_hex(8)]), strict=True
    )
    require_none(group.ranks, problems)
    if set(platforms) != {"linux"}:
        return Route(options.interfaces, None, options.ports, options.patience, group)
    way = next((way for way in known if all(way.name in each for each in names)), None)
    way = way or _search(state, group.share, options, proposals[0])
    if way and len({way.watch.host_of[rank] for rank in group.ranks}) > 1:
        interfaces = options.interfaces or (way.own.interface,)
        address = way.own.address if interfaces == (way.own.interface,) else None
    else:
        interfaces, address = (
            options.interfaces or ("lo",),
            None if options.interfaces else "127.0.0.1",
        )
    return Route(interfaces, address, options.ports, options.patience, group, way)


def _search(state: GroupState, share: Share, options: NetworkOptions, name: str) -> Way | None:
    """None for a group on one host."""
    group, liveness = state.group, state.origin.liveness
    hosts, rank = group_by_host(share, group.ranks), group.ranks[group.rank]
    if len(hosts) == 1:
        return None
    store, network = group.store, liveness.network
    meeting = Meeting(
        group.group_name,
        rank,
        group.ranks,
        hosts,
        options,
        group.timeout,
        store,
        share,
        liveness.showing,
    )
    endpoints, addresses = search(meeting)
    own = endpoints[host_of_each_rank(hosts)[rank]]
    way = Way(
        name,
        options,
        endpoints,
        addresses,
        store,
        Watch(meeting, own, network.on_news, network.answer),
    )
    network.ways.append(way)
    return way


def _options(state: GroupState, variable: str) -> NetworkOptions:
    settings = state.origin.settings
    interfaces, named_by = settings.get("interface"), "the option interface="
    if not interfaces:
        interfaces = tuple(os.environ.get(variable, "").replace(",", " ").split())
        named_by = variable if interfaces else ""
    patience = settings.get("patience", NetworkOptions.patience)
    return NetworkOptions(interfaces, named_by, settings.get("ports"), patience)


def _unknown_interface(group: Membership, options: NetworkOptions) -> str | None:
    if sys.platform != "linux" or not options.interfaces:
        return None
    valid = [name for _, name in socket.if_nameindex()]
    for name in options.interfaces:
        if name.partition(":")[0] not in valid:
            where = f"on {socket.gethostname()} (rank {group.ranks[group.rank]})"
            return f"{options.named_by} {where}: {unknown_name('interface', name, valid)}"
    return None
