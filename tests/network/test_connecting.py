"""Hosts find each other with no variable set, or every rank soon says why they cannot."""

import os
import re
import socket
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from routed_hosts import STORE_PORT, routed_hosts
from torch.distributed import TCPStore

import commbackend as cb
from commbackend._setup.selection import _automatic
from commbackend._status.command import _find_jobs

pytestmark = pytest.mark.hosts

SPECS = ("ucx", "hybrid", "gloo")
FEWER_SYNS = """cd /proc/sys/net/ipv4; echo 3 >tcp_syn_retries
[ ! -e tcp_syn_linear_timeouts ] || echo 0 >tcp_syn_linear_timeouts"""
DOCKER = "ip link add docker0 up type bridge; ip address add 172.17.0.1/16 dev docker0"


def listening():
    """The address and port of each TCP socket on this host that listens, but for the store's."""
    lines = subprocess.check_output(["ss", "-Hltn"], text=True).splitlines()
    places = (line.split()[3].rpartition(":") for line in lines)
    return {(host.strip("[]"), int(port)) for host, _, port in places if int(port) != STORE_PORT}


def addresses_in_use(spec):
    """On a rank: where its host listens, in a world that works."""
    world = cb.init(spec, timeout=60)
    world.all_reduce(total := torch.ones(1 << 16))
    assert total.eq(world.size).all()
    places = listening()
    world.barrier()
    world.destroy_process_group()
    return places


def on_each_backend(_, options=""):
    return [{host for host, _ in addresses_in_use(f"{spec}({options})")} for spec in SPECS]


def everywhere(*addresses):
    return [[{address}] * len(SPECS) for address in addresses]


def add_second_network(network, count):
    """eth1 is on a switch of its own, at 10.9.0.(n+1)."""
    network.on_router("ip link add switch up type bridge")
    for host, pid in enumerate(network.hosts[:count]):
        cable = f"type veth peer name eth1 netns {pid}"
        network.on_router(f"ip link add second{host} master switch up {cable}")
        network.on_host(host, f"ip link set eth1 up; ip address add 10.9.0.{host + 1}/24 dev eth1")


def failure_of(spec):
    def job(_):
        # On a busy machine, the ranks take long to load the backends and to meet.
        _automatic()
        with pytest.raises(cb.BackendUnavailableError):
            cb.init("shm")
        started = time.monotonic()
        with pytest.raises(cb.BackendUnavailableError) as caught:
            cb.init(spec)
        return str(caught.value), caught.value.ranks, time.monotonic() - started

    return job


def one_message(results, limit=40):
    """And the ranks that it blames. The default limit leaves time for a busy machine."""
    assert len({result[:2] for result in results}) == 1, results
    assert max(seconds for *_, seconds in results) < limit, results
    return results[0][:2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("admitted", "spec"),
    [(STORE_PORT, "auto"), (f"{STORE_PORT}, 24032-24063", "auto(ports=24000-24063)")],
    ids=["the search fails", "the transport fails"],
)
def test_every_rank_raises_within_fifteen_seconds(admitted, spec):
    with routed_hosts(2) as network:
        network.admit_only(admitted)
        one_message(network.run([0, 0, 1, 1], failure_of(spec)), limit=15)


def test_a_firewall_that_admits_only_the_store():
    with routed_hosts(2) as network:
        network.admit_only(STORE_PORT)
        message, blamed = one_message(network.run([0, 0, 1, 1], failure_of("auto")))
    lines = re.sub(r":\d+ ", ":PORT ", message).splitlines()
    assert lines[1:3] == [
        "  host0 (ranks 0-1) cannot reach host1 (ranks 2-3): 10.0.1.2:PORT (eth0) was silent",
        "  host1 (ranks 2-3) cannot reach host0 (ranks 0-1): 10.0.0.2:PORT (eth0) was silent",
    ]
    assert "firewall" in lines[3]
    assert "ports=" in lines[3]
    assert (len(lines), blamed) == (4, (2, 3))


@pytest.mark.parametrize("spec", SPECS)
def test_one_host_that_refuses_calls(spec):
    with routed_hosts(3) as network:
        network.filter("oifname port1 tcp flags & (syn|ack) == syn reject with tcp reset")
        message, blamed = one_message(network.run([0, 1, 2], failure_of(spec)))
    pairs = re.findall(r"(host\d) .* cannot reach (host\d) .* refused", message)
    assert (pairs, blamed) == ([("host0", "host1"), ("host2", "host1")], (1,))


def test_names_that_lead_to_loopback_beside_dockers_bridge():
    with routed_hosts(2) as network:
        for host in range(2):
            network.on_host(host, DOCKER)
        found = network.run([0, 1, 1], on_each_backend)
    assert found == everywhere("10.0.0.2", "10.0.1.2", "10.0.1.2")


def test_one_name_leads_to_ipv4_and_the_other_to_ipv6():
    with routed_hosts(2, ipv6=True, names=["10.0.0.2", "fd00:1::2"]) as network:
        assert network.run([0, 1], on_each_backend) == everywhere("10.0.0.2", "10.0.1.2")


def test_ipv6_alone():
    with routed_hosts(2, ipv4=False, ipv6=True) as network:
        assert network.run([0, 1], on_each_backend) == everywhere("fd00::2", "fd00:1::2")


def test_the_store_is_reached_over_ipv4_but_only_ipv6_is_open():
    with routed_hosts(2, ipv6=True) as network:
        network.admit_only(STORE_PORT, "meta nfproto ipv4 drop")
        assert network.run([0, 1], on_each_backend) == everywhere("fd00::2", "fd00:1::2")


def test_of_two_networks_the_stores_is_taken_unless_another_is_named():
    def job(network):
        found = on_each_backend(network)
        named = on_each_backend(network, "interface=eth0")
        os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
        for_gloo = on_each_backend(network)
        os.environ.update(GLOO_SOCKET_IFNAME="eth1", UCX_NET_DEVICES="eth0")
        return found, named, for_gloo, {host for host, _ in addresses_in_use("ucx")}

    with routed_hosts(2) as network:
        add_second_network(network, 2)
        found, named, for_gloo, for_ucx = zip(
            *network.run([0, 1], job, env={"MASTER_ADDR": "10.9.0.1"}), strict=True
        )
    assert [*found] == everywhere("10.9.0.1", "10.9.0.2")
    assert [*named] == [*for_gloo] == everywhere("10.0.0.2", "10.0.1.2")
    assert for_ucx == ({"10.0.0.2"}, {"10.0.1.2"})


def test_a_file_store_and_a_network_that_only_some_hosts_have():
    def job(_):
        world = cb.init("gloo", init_method=path, timeout=60)
        return world.barrier(), {host for host, _ in listening()}, world.barrier()

    with routed_hosts(3) as network, tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "store")
        add_second_network(network, 2)
        found = [addresses for _, addresses, _ in network.run([0, 1, 2], job)]
    assert found == [{"10.0.0.2"}, {"10.0.1.2"}, {"10.0.2.2"}]


def test_a_variable_that_names_loopback():
    with routed_hosts(2) as network:
        results = network.run([0, 1], failure_of("auto"), env={"GLOO_SOCKET_IFNAME": "lo"})
    assert "GLOO_SOCKET_IFNAME keeps it to lo, which is loopback" in one_message(results)[0]


def test_a_firewall_that_admits_one_range():
    def job(_):
        world = cb.init("auto(ports=24000-24063)", timeout=60)
        for ranks in ([0, 1, 2, 3], [1, 2], [0, 3]):
            if world.rank in ranks:
                cb.new_group(ranks).all_reduce(torch.ones(1 << 16))
        with pytest.raises(cb.BackendUnavailableError, match="gloo cannot keep to ports="):
            world.new_group(backend="gloo")
        return {port for _, port in listening()}, world.barrier()

    with routed_hosts(2) as network:
        network.admit_only(f"{STORE_PORT}, 24000-24063")
        for ports, _ in network.run([0, 0, 1, 1], job):
            assert ports
            assert ports <= set(range(24000, 24064))


@pytest.mark.parametrize(
    ("admitted", "ports", "cause"),
    [
        ("24063", "24000-24063", r"10.0.\d.2:24062 \(eth0\) was silent.*ports 24000-24063"),
        ("24032-24063", "24000-24063", r"cannot reach.*24000-24063"),
        ("24000-24063", "24000", "every port in 24000-24000 is taken. Each rank .* two ports"),
    ],
    ids=["one port is open", "the upper half is open", "too few ports"],
)
def test_a_range_that_does_not_do(admitted, ports, cause):
    with routed_hosts(2) as network:
        network.admit_only(f"{STORE_PORT}, {admitted}")
        message, _ = one_message(network.run([0, 0, 1, 1], failure_of(f"auto(ports={ports})")))
    assert re.search(cause, message, re.DOTALL), message


def test_a_range_with_no_port_left_for_ucx():
    def job(_):
        refused = pytest.raises(cb.BackendUnavailableError, match="on eth0, ports 24000-24001")
        with socket.create_server(("", 24000)), refused:
            cb.init("ucx(ports=24000-24001)")
        return addresses_in_use("ucx(ports=24000-24001)")

    with routed_hosts(2) as network:
        first, _ = network.run([0, 1], job)
    assert first == {("10.0.0.2", 24000), ("10.0.0.2", 24001)}


def test_gloos_own_ports_are_silent_and_its_attempt_aborts_nothing_later():
    def job(network):
        world = cb.init("gloo")
        if world.rank == 1:
            time.sleep(1)
            network.admit_only(STORE_PORT)
        world.barrier()
        with pytest.raises(cb.BackendUnavailableError) as caught:
            world.new_group(timeout=2.5)  # Gloo gives up after five times that
        time.sleep(10)
        return str(caught.value)

    with routed_hosts(2) as network:
        for host in range(2):  # the kernel then gives up after 15 s, rather than two minutes
            network.on_host(host, FEWER_SYNS)
        first, second = network.run([0, 1], job)
    assert first == second
    assert "cannot reach host1 (rank 1): 10.0.1.2 answers, but gloo there was silent" in first


def test_status_shows_who_is_trying_to_reach_whom():
    def finding(wanted, store=None):
        """What `commbackend status` says on this host, once that includes `wanted`."""
        for _ in range(200):
            time.sleep(0.1)
            jobs = _find_jobs(None, store)
            if wanted in (sentence := jobs[0].finding().sentence if jobs else ""):
                break
        return sentence

    def watch():
        early = finding("store")
        Path(folder, "seen").touch()
        local = finding("host0 at")
        store = TCPStore("host0", STORE_PORT)
        return early, local, finding("host1 at", store)

    def job(_):
        while os.environ["RANK"] == "0" and not Path(folder, "seen").exists():
            time.sleep(0.1)
        seen = ThreadPoolExecutor().submit(watch) if os.environ["RANK"] == "1" else None
        with pytest.raises(cb.BackendUnavailableError):
            cb.init("gloo")
        return seen and seen.result()

    with routed_hosts(2) as network, tempfile.TemporaryDirectory() as folder:
        network.admit_only(STORE_PORT)
        early, local, everyone = network.run([0, 1], job)[1]
    assert f"connecting (rank 1: trying to reach the store at host0:{STORE_PORT})" in early
    assert "rank 1: trying to reach host0 at 10.0.0.2:" in local
    assert local.endswith("There is no word from rank 0.")
    assert "rank 0: trying to reach host1 at 10.0.1.2:" in everyone
    assert "rank 1: trying to reach host0 at 10.0.0.2:" in everyone


@pytest.mark.slow
def test_thirty_two_hosts():
    def job(_):
        cb.init(timeout=120).all_reduce(total := torch.ones(1))
        return total.item()

    with routed_hosts(32) as network:
        assert network.run([*range(32)], job, timeout=240) == [32] * 32


def test_only_one_rank_of_each_host_tries_addresses_and_only_once():
    def job(_):
        calls, connect = [], socket.socket.connect

        def counting(link, place):
            if link.family == socket.AF_INET and place[1] != STORE_PORT:
                calls.append(place)
            return connect(link, place)

        socket.socket.connect = counting
        world = cb.init("gloo", timeout=60)
        time.sleep(0.5)
        in_init = len(calls)
        world.new_group(backend="ucx").barrier()
        world.barrier()
        return in_init, len(calls) - in_init

    with routed_hosts(2) as network:
        counts = network.run([0, 0, 0, 1, 1, 1], job)
    # Each rank also watches a neighbour and a rank of the other host, and tries those first.
    assert counts == [(5, 0), (4, 0), (4, 0)] * 2
