"""A job on one host listens on loopback alone, and its store admits only those with its secret."""

import contextlib
import ctypes
import io
import ipaddress
import json
import os
import re
import socket
import stat
import subprocess
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from store_backend import Minimal

import commbackend as cb
from commbackend._cli import main
from commbackend._network.hosts import group_by_host
from commbackend._setup.secret import KEY, KEY_FILE

CLONE_NEWNET = 0x40000000
HAS_TLS = "tls_psk" in dist.TCPStore.__init__.__doc__
needs_tls = pytest.mark.skipif(not HAS_TLS, reason="this torch has no TLS for its store")


def listening(pid="self"):
    """The address of each TCP socket on which a process listens."""
    links = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            links.add(os.readlink(descriptor))
    addresses = []
    for table in Path(f"/proc/{pid}/net").glob("tcp*"):
        for row in map(str.split, table.read_text().splitlines()[1:]):
            if row[3] == "0A" and f"socket:[{row[9]}]" in links:
                raw = bytes.fromhex(row[1].partition(":")[0])
                words = (raw[start : start + 4][::-1] for start in range(0, len(raw), 4))
                addresses.append(str(ipaddress.ip_address(b"".join(words))))
    return addresses


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def start_by_hand(folder):
    """As if no launcher had started this rank, whose user keeps temporary files in `folder`."""
    for name in (KEY, "TORCHELASTIC_USE_AGENT_STORE", "GLOO_SOCKET_IFNAME"):
        del os.environ[name]
    tempfile.tempdir = str(folder)
    return int(os.environ["RANK"])


def admits_a_stranger(port):
    """Whether a client with no secret gets in. Where torch has no TLS, one does."""
    own = {name: os.environ.pop(name) for name in (KEY, KEY_FILE) if name in os.environ}
    try:
        dist.TCPStore("127.0.0.1", port, timeout=timedelta(seconds=20)).set("key", "value")
    except dist.DistStoreError:
        return False
    finally:
        os.environ.update(own)
    return True


@pytest.mark.parametrize(
    ("host", "spec"),
    [("127.0.0.1", "shm"), ("localhost", "gloo"), ("127.0.0.1", "hybrid(inter=ucx)")],
)
def test_a_job_that_is_started_by_hand(processes, tmp_path, host, spec):
    port = free_port()

    def rank():
        start_by_hand(tmp_path)
        cb.init(spec, init_method=f"tcp://{host}:{port}")
        seen = set(listening()), admits_a_stranger(port)
        cb.barrier()
        # torch finds the store that is still there, and gets in.
        cb.destroy_process_group()
        place = {"rank": int(os.environ["RANK"]), "world_size": 2}
        dist.init_process_group("commbackend", f"tcp://{host}:{port}", **place)
        dist.barrier()
        return seen

    first, second = (o.value or o.traceback for o in processes(rank, 2))
    assert first == ({"127.0.0.1"}, not HAS_TLS)
    assert second == (set() if spec == "shm" else {"127.0.0.1"}, not HAS_TLS)


def test_the_store_of_run_ranks(ranks):
    def rank(world):
        return listening(os.getppid()), admits_a_stranger(int(os.environ["MASTER_PORT"]))

    assert ranks(rank, 1, "shm") == [(["127.0.0.1"], not HAS_TLS)]


def test_a_store_that_torch_hosts_already_is_shared(processes, tmp_path):
    port = free_port()

    def rank():
        r = start_by_hand(tmp_path)
        _torchs = dist.TCPStore("127.0.0.1", port, 2, r == 0, multi_tenant=True)
        cb.init("shm", init_method=f"tcp://127.0.0.1:{port}").barrier()
        return admits_a_stranger(port), cb.barrier()

    outcomes = processes(rank, 2)
    assert [o.value or o.traceback for o in outcomes] == [(True, None)] * 2


def test_a_port_that_is_taken_is_refused(processes):
    with socket.create_server(("127.0.0.1", 0)) as other:
        address = f"tcp://127.0.0.1:{other.getsockname()[1]}"
        (outcome,) = processes(lambda: cb.init(init_method=address, timeout=5), 1)
    assert isinstance(outcome.error, cb.ConfigError)
    assert "cannot host the store" in str(outcome.error)


def test_a_file_store_is_its_users_alone(processes, tmp_path):
    def rank():
        cb.init("shm", init_method=tmp_path / "store")
        return stat.S_IMODE((tmp_path / "store").stat().st_mode)

    assert processes(rank, 1)[0].value == 0o600


@needs_tls
@pytest.mark.parametrize("given", [{}, {KEY: "k" * 32}], ids=["the user's key", "a given key"])
def test_join_and_status_need_the_secret(processes, tmp_path, given):
    port = free_port()
    address = f"tcp://127.0.0.1:{port}"
    (tmp_path / "stranger").mkdir()

    def process():
        if start_by_hand(tmp_path) == 0:
            os.environ.update(given)
            cb.init("shm", rank=0, world_size=1, init_method=address)
            return cb.grow(2).size
        tempfile.tempdir = str(tmp_path / "stranger")
        with pytest.raises(cb.ConfigError, match=f"join needs the job's secret .* {KEY}"):
            cb.join(address, timeout=30)
        with contextlib.redirect_stderr(errors := io.StringIO()):
            assert main(["status", "--store", address]) == 1
        assert "needs the job's secret" in errors.getvalue()
        tempfile.tempdir = str(tmp_path)
        os.environ.update(given)
        return cb.join(address, timeout=30).size

    assert [o.value or o.traceback for o in processes(process, 2)] == [2, 2]


def test_a_key_folder_that_others_can_enter_is_refused(processes, tmp_path):
    (tmp_path / f"commbackend-{os.getuid()}").mkdir(mode=0o755)
    port = free_port()

    def rank():
        start_by_hand(tmp_path)
        cb.init(init_method=f"tcp://127.0.0.1:{port}")

    assert "is not private to this user" in str(processes(rank, 1)[0].error)


SCRIPT = """
import os, sys, torch.distributed as dist
dist.init_process_group("gloo")
dist.barrier()
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    os._exit(3)
os.write(1, f"<{os.getpid()} {os.environ['MASTER_PORT']}>\\n".encode())
sys.stdin.read()
"""


@pytest.mark.programs
@pytest.mark.parametrize("flags", ["", "--rdzv-backend=c10d --rdzv-endpoint=localhost:0"])
def test_commbackend_run_also_after_a_restart(tmp_path, flags):
    (script := tmp_path / "job.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "commbackend", "run", "-n2", "--backend=gloo"]
    command += ["--max-restarts=1", *flags.split(), script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        # An older Gloo prints lines of its own.
        reports = filter(None, map(re.compile(rb"<(\d+) (\d+)>").search, job.stdout))
        (first, port), (second, _) = (map(int, next(reports).groups()) for _ in range(2))
        assert [listening(pid) for pid in (job.pid, first, second)] == [["127.0.0.1"]] * 3
        assert admits_a_stranger(port) != HAS_TLS
    assert job.returncode == 0


# The host's name leads to an address that other hosts could reach, as it does on a cluster.
NAMED_HOST = """
set -e
ip link set lo up; ip address add 10.0.0.1/32 dev lo; hostname node
(echo 127.0.0.1 localhost; echo 10.0.0.1 node) >hosts; mount --bind hosts /etc/hosts
exec "$@"
"""


def listeners_of_a_rank(address):
    del os.environ["GLOO_SOCKET_IFNAME"]
    cb.init("gloo", init_method=address)
    cb.all_reduce(torch.ones(1))
    return sorted(listening()), admits_a_stranger(29611), cb.barrier()


@pytest.mark.hosts
def test_a_host_with_a_name_of_its_own(tmp_path):
    program = (
        f"import sys; sys.path += {sys.path!r}\n"
        "from test_closed_door import *; from commbackend.testing._launch import launch\n"
        "for host in ('localhost', 'node'):\n"
        "    first, _ = launch(listeners_of_a_rank, 2, [f'tcp://{host}:29611'])\n"
        "    print(json.dumps(first.value or first.traceback))"
    )
    command = ["unshare", "--net", "--uts", "--mount", "bash", "-c", NAMED_HOST, "-"]
    output = subprocess.check_output([*command, sys.executable, "-c", program], cwd=tmp_path)
    local, named = map(json.loads, output.splitlines())
    assert local == [["127.0.0.1", "127.0.0.1"], not HAS_TLS, None]
    # A store that is given the host's name is there for other hosts too. Gloo still has no need.
    assert named == [["127.0.0.1", "::"], not HAS_TLS, None]


class AsksAboutLoopback(Minimal):
    def do_connect(self):
        self.on_one_host = len(group_by_host(self.share, self.ranks)) == 1
        super().do_connect()


@pytest.mark.hosts
def test_a_rank_in_another_network_namespace_shares_no_loopback(processes, tmp_path):
    def rank():
        if os.environ["RANK"] == "2":
            assert ctypes.CDLL(None).unshare(CLONE_NEWNET) == 0
        cb.register_backend("asks", AsksAboutLoopback)
        world, pair = cb.init("asks", init_method=tmp_path / "store"), cb.new_group([0, 1])
        return world.on_one_host, getattr(pair, "on_one_host", None)

    found = [o.value or o.traceback for o in processes(rank, 3)]
    assert found == [(False, True), (False, True), (False, None)]
