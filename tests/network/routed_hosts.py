"""Hosts with their own network, process, UTS and mount namespaces, behind a router with no way out.

Host n is `hostn`, at 10.0.n.2 and fd00:n::2. As on Debian, its own name leads to 127.0.1.1.
"""

import atexit
import contextlib
import ctypes
import os
import subprocess
import tempfile
import traceback
from dataclasses import dataclass

from commbackend.testing._job import deserialize, serialize
from commbackend.testing._launch import launch

STORE_PORT = 29500
_UNSHARE = ["unshare", "--net", "--uts", "--mount", "--pid", "--fork", "--mount-proc"]
_HOST = """
hostname host{host}; mount -t sysfs sysfs /sys; ip link set lo up
echo '{names}' >{file}; mount --bind {file} /etc/hosts
echo 'hosts: files' >{file}.nss; mount --bind {file}.nss /etc/nsswitch.conf
"""
_CABLE = """
link add port{host} up type veth peer name eth0 netns {pid}
address add 10.0.{host}.1/24 dev port{host}
address add fd00:{host}::1/64 dev port{host} nodad
"""
_IPV4 = "ip address add 10.0.{host}.2/24 dev eth0; ip route add default via 10.0.{host}.1"
_IPV6 = "ip address add fd00:{host}::2/64 dev eth0 nodad; ip route add default via fd00:{host}::1"
# Or IPv6 would take two seconds to make sure of each link-local address.
_NO_DAD = "echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad"
_ROUTER = """
echo 1 >/proc/sys/net/ipv4/ip_forward; echo 1 >/proc/sys/net/ipv6/conf/all/forwarding
"""


@dataclass
class Network:
    router: int  # the processes that hold the namespaces
    hosts: list[int]
    _router_file: int | None = None

    def on_host(self, host, script):
        _run(f"/proc/{self.hosts[host]}/ns/net", script)

    def on_router(self, script):
        """A rank can call it too."""
        if self._router_file is None:
            _run(f"/proc/{self.router}/ns/net", script)
        else:
            _run(f"/proc/self/fd/{self._router_file}", script, [self._router_file])

    def filter(self, *rules):
        """Replaces the router's firewall, which passes whatever no rule matches."""
        chain = f"chain pass {{ type filter hook forward priority 0; {'; '.join([*rules, ''])} }}"
        self.on_router(f"nft 'flush ruleset; table inet wall {{ {chain}; }}'")

    def admit_only(self, ports, otherwise="drop"):
        self.filter(f"tcp dport {{ {ports} }} accept", f"tcp flags & (syn|ack) == syn {otherwise}")

    def cut(self, host):
        """Its packets vanish, and nobody is told."""
        self.filter(f"iifname port{host} drop", f"oifname port{host} drop")

    def limit(self, host, rate):
        shape = f"root tbf rate {rate} burst 64kb latency 100ms"
        self.on_host(host, f"tc qdisc add dev eth0 {shape}")
        self.on_router(f"tc qdisc add dev port{host} {shape}")

    def run(self, layout, job, *, env=None, timeout=90, wait_for=None):
        """Each rank's `job(network)`, on host `layout[rank]`. One that is killed gives None."""
        variables = {"MASTER_ADDR": "host0", "MASTER_PORT": str(STORE_PORT), **(env or {})}
        outcomes = launch(
            self._live, len(layout), (layout, job, variables), timeout=timeout, wait_for=wait_for
        )
        for rank in wait_for or range(len(layout)):
            assert outcomes[rank].returned, f"rank {rank}: {outcomes[rank].traceback or 'it hung'}"
        return [outcome.value for outcome in outcomes]

    def _live(self, layout, job, variables):
        """Only a child of this process can be in the host's process namespace."""
        for name in ("GLOO_SOCKET_IFNAME", "UCX_NET_DEVICES", "TORCHELASTIC_USE_AGENT_STORE"):
            os.environ.pop(name, None)
        rank = int(os.environ["RANK"])
        os.environ.update(
            variables,
            LOCAL_RANK=str(layout[:rank].count(layout[rank])),
            LOCAL_WORLD_SIZE=str(layout.count(layout[rank])),
        )
        self._router_file = os.open(f"/proc/{self.router}/ns/net", os.O_RDONLY)
        for kind in ("net", "uts", "pid_for_children", "mnt"):
            with open(f"/proc/{self.hosts[layout[rank]]}/ns/{kind}") as namespace:
                if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
                    raise OSError(ctypes.get_errno(), f"cannot enter the host's {kind} namespace")
        with tempfile.TemporaryFile() as report:
            if not (child := os.fork()):
                try:
                    result = job(self), None
                except BaseException:
                    result = None, traceback.format_exc()
                report.write(serialize(result))
                report.flush()
                atexit._run_exitfuncs()
                os._exit(0)
            code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            if code == -9:
                return None
            assert code == 0, f"it exited with {code}"
            report.seek(0)
            value, failure = deserialize(report.read())
        assert not failure, failure
        return value


@contextlib.contextmanager
def routed_hosts(count, ipv4=True, ipv6=False, names=None):
    """`names` gives the address that each host's name leads to, everywhere."""
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        router, hosts = _hold(stack, ["unshare", "--net"], _ROUTER), []
        addresses = [f"10.0.{n}.2" if ipv4 else f"fd00:{n}::2" for n in range(count)]
        for host in range(count):
            known = names or [*addresses[:host], "127.0.1.1", *addresses[host + 1 :]]
            lines = ["127.0.0.1 localhost", *(f"{each} host{n}" for n, each in enumerate(known))]
            script = _HOST.format(host=host, names="\n".join(lines), file=f"{folder}/{host}")
            hosts.append(_hold(stack, _UNSHARE, script))
        network = Network(router, hosts)
        cables = "".join(_CABLE.format(host=host, pid=pid) for host, pid in enumerate(hosts))
        network.on_router(f"echo '{cables}' | ip -batch -")
        for host in range(count):
            steps = ["ip link set eth0 up", *[_IPV4] * ipv4, *[_IPV6] * ipv6]
            network.on_host(host, "; ".join(steps).format(host=host))
        yield network


def _hold(stack, unshare, script):
    """A process that keeps new namespaces alive until its input is closed."""
    command = [*unshare, "sh", "-ec", f"{_NO_DAD}\n{script}\necho ready; exec cat"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    holder = stack.enter_context(subprocess.Popen(command, **pipes))
    assert holder.stdout.readline() == b"ready\n", "making namespaces needs root"
    return holder.pid


def _run(namespace, script, files=()):
    command = ["nsenter", f"--net={namespace}", "sh", "-ec", script]
    subprocess.run(command, check=True, pass_fds=files, stdout=subprocess.DEVNULL)
