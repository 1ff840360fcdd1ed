"""`commbackend probe` measures the links between hosts, and names what is blocked or slow."""

import contextlib
import io
import itertools
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from routed_hosts import routed_hosts

from commbackend._cli import main
from commbackend._cli.probe.findings import Link, Survey, find_slow
from commbackend._cli.probe.measuring import partners
from commbackend._cli.probe.table import render
from commbackend._network.hosts import Host


def run_probe(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        return main(["probe", *arguments]), output.getvalue()


def probe(network, layout):
    """The first rank's exit status and output, and the saved results."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "probe.json")
        first, *others = network.run(layout, lambda _: run_probe("--json", str(path)))
        assert others == [(0, "")] * len(others)
        return *first, json.loads(path.read_text())


@pytest.mark.hosts
def test_it_names_a_host_with_a_tenth_of_the_bandwidth():
    with routed_hosts(3) as network:
        for host, rate in enumerate(["100mbit", "10mbit", "100mbit"]):
            network.limit(host, rate)
        status, text, saved = probe(network, [0, 0, 1, 2])
    assert (status, saved["format"], saved["version"]) == (1, "commbackend-probe", 1)
    first, *_ = saved["findings"]  # on a busy machine, a link's latency can stand out too
    assert (first["kind"], first["hosts"]) == ("slow host", [1]), text
    assert "host1 (rank 2) is slow" in text
    assert [host["ranks"] for host in saved["hosts"]] == [[0, 1], [2], [3]]
    assert len(saved["links"]) == text.partition("is slow")[0].count("Mbit/s") == 6
    for link in saved["links"]:
        limit = 10e6 if 1 in (link["sender"], link["receiver"]) else 100e6
        assert 0.3 < link["bytes_per_second"] * 8 / limit < 1.3, text


@pytest.mark.hosts
def test_it_names_a_blocked_link_and_measures_the_other_hosts():
    with routed_hosts(4) as network:
        network.filter("iifname port1 oifname port2 tcp flags & (syn|ack) == syn reject")
        status, text, saved = probe(network, [0, 1, 2, 3])
    assert (status, saved["blocked"]) == (1, [[1, 2]])
    assert "host1 (rank 1) cannot reach host2 (rank 2): 10.0.2.2:" in text
    measured = {(link["sender"], link["receiver"]) for link in saved["links"]}
    assert measured == set(itertools.permutations([0, 1, 3], 2))


@pytest.mark.hosts
def test_under_the_two_commands_of_the_manual():
    def launcher(_):
        host = socket.gethostname()[-1]
        environment = {key: os.environ[key] for key in ("PATH", "HOME")}
        flags = f"run --nnodes 2 --node-rank {host} --master-addr host0 -n 1 -m commbackend probe"
        command = [sys.executable, "-m", "commbackend", *flags.split()]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    with routed_hosts(2) as network:
        first, second = network.run([0, 1], launcher, timeout=240)
    assert "2 hosts on hybrid" in first.stdout, first.stderr
    assert first.stdout.count("bit/s") >= 2
    assert second.stdout == ""


def test_one_host_has_nothing_to_measure(processes):
    (status, text), other = (each.value or each.traceback for each in processes(run_probe, 2))
    assert (status, other) == (0, (0, ""))
    assert "no link to measure" in text


def test_it_needs_a_launcher(capsys):
    assert main(["probe"]) == 2
    assert "needs a launcher" in capsys.readouterr().err


@pytest.mark.parametrize("count", [2, 3, 4, 7, 16, 17, 64])
def test_the_pairs_cannot_deadlock_and_cover_every_host(count):
    queues = [[*partners(host, count, 15)] for host in range(count)]
    for host, queue in enumerate(queues):
        assert len(set(queue) - {host}) == len(queue) >= min(count - 1, 14)
    for _ in range(15):  # in each round, every host whose partner is free meets it
        heads = [queue[0] if queue else None for queue in queues]
        for host, partner in enumerate(heads):
            if partner is not None and heads[partner] == host:
                queues[host].pop(0)
    assert not any(queues)


@pytest.mark.parametrize(
    ("count", "slow", "late", "expected"),
    [
        (8, [], [], []),
        (8, [(2, 5)], [], [("slow link", [2, 5])]),
        (8, [], [(2, 5)], []),
        (8, [], [(2, 5), (5, 2)], [("slow link", [2, 5])]),
        (8, [(3, other) for other in range(8)], [], [("slow host", [3])]),
        (3, [(0, 2), (1, 2)], [], [("slow host", [2])]),
        (2, [(1, 0)], [], [("slow link", [1, 0])]),
    ],
)
def test_what_stands_out(count, slow, late, expected):
    hosts = [Host(f"node{host}", (host,)) for host in range(count)]
    links = [
        Link(
            a,
            b,
            5e-3 if (a, b) in late else (1 + a) * 2e-5,
            1e8 if (a, b) in slow else 1e9 + b * 1e8,
        )
        for a, b in itertools.permutations(range(count), 2)
    ]
    findings = find_slow(hosts, links)
    assert [(each.kind, each.hosts) for each in findings] == expected
    last_line = render(Survey("ucx", hosts, links, [], findings)).splitlines()[-1]
    assert last_line == (findings[0].text if findings else "No link is blocked or slow.")
