"""`ucx`: set-up in Python, and every primitive in the C++ core."""

import json
import secrets
from collections.abc import Mapping

from commbackend import BackendUnavailableError, CommError, CommTimeoutError
from commbackend.plugin import Route, find_route, one_of
from commbackend_shm import NativeBackend, find_hosts

if not NativeBackend.unavailable_reason():
    from commbackend_shm import _core

    from ._library import bundled_library, environment, system_has_rdma, system_library
    from ._settings import interface_variable, network_settings, port_choices, protocol_settings

# Every rank is already in the set-up, so only a network that drops packets takes longer.
_CONNECT_SECONDS = 6.0


class UcxBackend(NativeBackend):
    """CPU tensors over TCP, InfiniBand or RoCE."""

    priority = 30
    option_parsers = {"library": one_of("auto", "bundled", "system")}  # noqa: RUF012

    _native: "_core.UcxGroup"
    _commbackend_native_path = NativeBackend._commbackend_native_path

    @classmethod
    def unavailable_reason(cls) -> str | None:
        if reason := super().unavailable_reason():
            return reason
        if not _core.HAS_UCX:
            return "it was built without libucx-cu12 and patchelf; reinstall where pip can get them"
        if _core.UcxWorker.is_lost_to_fork():
            return "this process was forked from one that had a ucx group open; start it with spawn"
        return None

    @classmethod
    def details(cls) -> Mapping[str, str]:
        if cls.unavailable_reason():
            return {}
        if system_has_rdma():
            return {"UCX": f"{system_library().version} (the system's, with RDMA)"}
        return {"UCX": f"{bundled_library().version} (bundled, TCP)"}

    def do_connect(self) -> None:
        hosts = find_hosts(self)
        cpus, cores, crowded = self._share_cores(hosts)
        route = find_route(self, interface_variable(len(hosts) == 1))
        worker = self._open_worker(route, len(hosts) == 1, cpus)
        members = self.share([worker.contact.hex(), secrets.randbits(64)])
        self._native = _core.UcxGroup(
            worker,
            [(bytes.fromhex(contact), token) for contact, token in members],
            self.rank,
            self.ranks,
            self.group_name,
            min(self.timeout, _CONNECT_SECONDS + self.size / 8) if hosts[1:] else self.timeout,
            crowded,
            cpus,
            cores,
        )
        self.share("built")  # a worker turns away the frames for a group that it does not have
        silent: tuple[int, ...] = ()
        obstacle = None
        try:
            self._native.connect()
        except CommTimeoutError as error:
            silent = error.ranks
        except CommError as error:
            obstacle = f"it cannot reach rank {', '.join(map(str, error.ranks))}"
        route.require_reached(silent)
        self._require_none(obstacle, "Set interface= to one that reaches every rank")
        self._native.set_timeout(self.timeout)

    def _open_worker(self, route: Route, on_one_host: bool, cpus: list[int]) -> "_core.UcxWorker":
        choice = self.options.get("library", "auto")
        over_rdma = not on_one_host and all(self.share(choice != "bundled" and system_has_rdma()))
        network = network_settings(route, over_rdma)
        settings = network | protocol_settings(over_rdma)
        for port in port_choices(route):
            try:
                library = system_library() if over_rdma or choice == "system" else bundled_library()
                with environment(settings | port):
                    worker, obstacle = _core.UcxWorker(library, json.dumps(settings), cpus), None
                break
            except RuntimeError as error:
                ports = network["UCX_TCP_PORT_RANGE"]
                where = network["UCX_NET_DEVICES"] + ("" if ports == "0" else f", ports {ports}")
                obstacle = f"UCX does not start on {where} ({error})"
                obstacle += ". A port stays taken for a minute after its job" if port else ""
        self._require_none(obstacle, "UCX_LOG_LEVEL=warn shows UCX's own messages")
        return worker

    def _require_none(self, obstacle: str | None, advice: str) -> None:
        """Every member calls this together, so that `auto` moves on everywhere or nowhere."""
        for rank, theirs in zip(self.ranks, self.share(obstacle), strict=True):
            if theirs:
                text = f"ucx is unavailable on rank {rank}: {theirs}. {advice}"
                raise BackendUnavailableError(text, [rank])
