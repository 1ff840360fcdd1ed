"""The two ways in which the contenders exchange data: shared memory, and TCP."""

import contextlib
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from commbackend._cli.bench import planning
from commbackend._cli.usage import UsageError

DEFAULT_SPECS = ("shm", "ucx")
_ON_LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo",
    "FI_TCP_IFACE": "lo",
    "FI_SOCKETS_IFACE": "lo",
    "UCX_NET_DEVICES": "lo",
    "OMPI_MCA_btl_tcp_if_include": "lo",
}
_SHARED_MEMORY = {"OMPI_MCA_btl": "self,sm", "I_MPI_FABRICS": "shm", "UCX_TLS": "self,sm"}
# Each MPI has a transport for ranks on one host, and collectives that share memory without it.
_TCP = {
    "OMPI_MCA_btl": "self,tcp",
    "OMPI_MCA_coll": "^sm,xhc,han",
    "MPIR_CVAR_NOLOCAL": "1",
    "MPIR_CVAR_CH4_NETMOD": "ofi",
    "I_MPI_FABRICS": "ofi",
    "I_MPI_COLL_INTRANODE": "pt2pt",
    "FI_PROVIDER": "tcp",
    "UCX_TLS": "self,tcp",
}
# With Ethernet's jumbo frames in place of loopback's 64 KiB. It lasts until `cat` loses its input.
_NEW_NETWORK = (
    *("unshare", "--map-current-user", "--keep-caps", "--net"),
    *("sh", "-c", "ip link set lo mtu 9000 up && echo ready && exec cat"),
)


@dataclass(frozen=True)
class Link:
    title: str
    environment: Mapping[str, str]
    #: For TCP, a process in the network namespace where the ranks run.
    namespace_pid: int | None = None

    @property
    def is_tcp(self) -> bool:
        return self.namespace_pid is not None

    def command(self, words: Sequence[str]) -> list[str]:
        enter = f"nsenter --target {self.namespace_pid} --user --net --preserve-credentials"
        return [*enter.split(), *words] if self.is_tcp else [*words]

    def file(self, path: Path) -> Path:
        """Where this link's version of an output goes."""
        return path.with_stem(f"{path.stem}-tcp") if self.is_tcp else path

    def bytes_sent(self) -> int:
        """Over TCP so far."""
        counters = Path(f"/proc/{self.namespace_pid}/net/dev").read_text().partition("lo:")[2]
        return int(counters.split()[8])


@contextlib.contextmanager
def open_links(named_specs: Sequence[str]) -> Iterator[list[tuple[Link, list[str]]]]:
    """Each link with the config strings that use it. A default that cannot run is left out."""
    links: list[tuple[Link, list[str]]] = []
    specs = planning.backend_specs(named_specs) if named_specs else DEFAULT_SPECS
    on_tcp = [spec for spec in specs if "ucx" in spec.lower() or "gloo" in spec.lower()]
    if in_memory := planning.backend_specs([spec for spec in specs if spec not in on_tcp]):
        links.append((Link("One host: shared memory", _ON_LOOPBACK | _SHARED_MEMORY), in_memory))
    with contextlib.ExitStack() as stack:
        try:
            if planning.backend_specs(on_tcp):
                title = "As between hosts: TCP, over loopback"
                pid = stack.enter_context(_closed_network())
                links.append((Link(title, _ON_LOOPBACK | _TCP, pid), on_tcp))
        except UsageError as error:
            if named_specs:
                raise
            print(f"TCP is left out: {error}", file=sys.stderr)
        yield links


@contextlib.contextmanager
def _closed_network() -> Iterator[int]:
    """A process in a new network namespace, which has only loopback and so no way out."""
    needs = "TCP is timed in a network namespace, which needs unshare, ip and user namespaces"
    pipe = subprocess.PIPE
    try:
        holder = subprocess.Popen(_NEW_NETWORK, stdin=pipe, stdout=pipe, stderr=pipe, text=True)
    except OSError as error:
        raise UsageError(f"{needs} ({error})") from None
    with holder:
        assert holder.stdout
        assert holder.stderr
        if not holder.stdout.readline():
            raise UsageError(f"{needs} ({holder.stderr.read().strip()})")
        yield holder.pid
