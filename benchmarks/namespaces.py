"""Linux network namespaces that stand in for hosts. Making them needs root and `ip`."""

import contextlib
import ctypes
import os
import secrets
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

INTERFACE = "eth0"
_CLONE_NEWNET, _CLONE_NEWNS = 0x40000000, 0x20000
_MS_PRIVATE_RECURSIVELY = 1 << 18 | 1 << 14


@dataclass(frozen=True)
class Hosts:
    """Namespaces on one switch, with no route to anything else."""

    names: Sequence[str]

    def address(self, host: int) -> str:
        return f"192.0.2.{host + 1}"

    def enter(self, layout: Sequence[int]) -> None:
        """Moves this rank to host `layout[rank]`, and has rank 0 serve the store from there."""
        with open(f"/run/netns/{self.names[layout[int(os.environ['RANK'])]]}") as namespace:
            _libc("setns", namespace.fileno(), _CLONE_NEWNET)
        # UCX lists the interfaces in /sys, which shows those of the namespace that mounted it.
        _libc("unshare", _CLONE_NEWNS)
        _libc("mount", None, b"/", None, ctypes.c_ulong(_MS_PRIVATE_RECURSIVELY), None)
        _libc("mount", b"sysfs", b"/sys", b"sysfs", ctypes.c_ulong(0), None)
        os.environ.update(
            MASTER_ADDR=self.address(layout[0]),
            GLOO_SOCKET_IFNAME=INTERFACE,
            TORCHELASTIC_USE_AGENT_STORE="False",
        )

    def cut(self, host: int) -> None:
        """Pulls the host's cable at the switch: its packets vanish, and nobody is told."""
        _ip(f"-n {self.names[0]}-switch link set port{host} nomaster")

    def limit(self, rate: str) -> None:
        """Slows what each host sends to a rate such as '10gbit'."""
        for name in self.names:
            shape = f"tbf rate {rate} burst 1mb latency 50ms"
            _ip(f"netns exec {name} tc qdisc add dev {INTERFACE} root {shape}")


def bytes_sent() -> int:
    """What has left the calling thread's host so far, by its interface's counter."""
    for line in Path("/proc/thread-self/net/dev").read_text().splitlines():
        name, _, counters = line.partition(":")
        if name.strip() == INTERFACE:
            return int(counters.split()[8])
    raise LookupError(f"this host has no {INTERFACE}")


@contextlib.contextmanager
def make_hosts(count: int) -> Iterator[Hosts]:
    prefix = f"commbackend-{secrets.token_hex(4)}"
    hosts = Hosts([f"{prefix}-{host}" for host in range(count)])
    switch = f"{hosts.names[0]}-switch"
    with contextlib.ExitStack() as stack:
        for name in (switch, *hosts.names):
            _ip(f"netns add {name}")
            stack.callback(_ip, f"netns delete {name}")
        _ip(f"-n {switch} link add name switch up type bridge")
        for host, name in enumerate(hosts.names):
            _ip(f"-n {switch} link add port{host} type veth peer name {INTERFACE} netns {name}")
            _ip(f"-n {switch} link set port{host} master switch up")
            _ip(f"-n {name} address add {hosts.address(host)}/24 dev {INTERFACE}")
            _ip(f"-n {name} link set {INTERFACE} up")
            _ip(f"-n {name} link set lo up")
        yield hosts


def _libc(function: str, *arguments: object) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        raise OSError(ctypes.get_errno(), f"{function} failed")


def _ip(arguments: str) -> None:
    subprocess.run(["ip", *arguments.split()], check=True)
