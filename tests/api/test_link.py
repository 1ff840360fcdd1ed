"""A link joins processes of different worlds, and its failures leave those worlds alone."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from waiting import eventually

import commbackend as cb
from commbackend._setup import secret


def free_address():
    """Below the ports that the kernel hands out, since a test beside this one could be given it."""
    for port in range(20000 + os.getpid() % 1000 * 10, 32000):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return f"127.0.0.1:{port}"


@pytest.mark.parametrize(("backend", "lone_rank"), [("auto", 0), ("gloo", 2)])
def test_one_sides_death_spares_the_others_world_and_the_link_opens_again(
    processes, tmp_path, backend, lone_rank
):
    """Processes 0 and 1 are one job. Process 2 is another, and 3 is that job's restart."""
    address = free_address()

    def process():
        number = int(os.environ["RANK"])
        del os.environ[secret.KEY]
        secret.use_new_secret()  # as each job's launcher would
        before = dict(os.environ)
        pair = [rank for rank in range(3) if rank != lone_rank]
        rank = pair[number] if number < 2 else lone_rank

        def open_link():
            link = cb.open_link("feed", address, rank=rank, size=3, backend=backend, wait=20)
            link.new_group().all_reduce(total := torch.tensor(number))
            assert os.environ == before
            return link, total.item()

        if number == 3:
            eventually((tmp_path / "noticed").exists)
            link, total = open_link()
            link.barrier()
            return total, cb.is_initialized()
        if number == 2:
            open_link()[0].barrier()
            eventually(lambda: len([*tmp_path.glob("open*")]) == 2)
            os.kill(os.getpid(), signal.SIGKILL)
        world = cb.init("shm", rank=number, world_size=2, init_method=tmp_path / "world")
        link, _ = open_link()
        link.barrier()
        (tmp_path / f"open{number}").touch()
        with pytest.raises(cb.PeerError, match="'feed'") as caught:
            link.barrier()
        assert caught.value.ranks == (lone_rank,)
        cb.barrier()
        assert cb.get_world_group() is world
        (tmp_path / "noticed").touch()
        link, total = open_link()
        cb.destroy_process_group()
        link.barrier()
        return total, link.get_backend()

    outcomes = processes(process, 4, wait_for=[0, 1, 3])
    name = "shm" if backend == "auto" else backend
    results = [outcomes[number].value or outcomes[number].traceback for number in (0, 1, 3)]
    assert results == [(4, name), (4, name), (4, False)]


def test_a_trainer_can_try_now_and_then_and_its_switches_stay_its_own(processes):
    address = free_address()

    def process():
        rank = int(os.environ["RANK"])
        cb.init("shm", rank=0, world_size=1)
        with pytest.raises(cb.CommTimeoutError, match=f"link 'own {rank}'.*rank 1 did not come"):
            cb.open_link(f"own {rank}", free_address(), rank=0, size=2, wait="10ms")
        link = None
        while not link:
            try:
                link = cb.open_link("feed", address, rank=rank, size=2, wait=50 if rank else 0.1)
            except cb.CommTimeoutError:
                continue
        link.broadcast(value := torch.tensor(rank + 5), 0)
        return value.item()

    outcomes = processes(process, 2, env={"COMMBACKEND_OFF": "broadcast"})
    assert [outcome.value or outcome.traceback for outcome in outcomes] == [5, 5]


@pytest.mark.skipif(torch.__version__ < "2.16", reason="its store has no TLS")
def test_it_takes_the_secret_that_the_user_has_set(processes):
    address = free_address()

    def process():
        number = int(os.environ["RANK"])
        os.environ[secret.KEY] = ("ab" if number else "cd") * 32
        if number:
            with pytest.raises(cb.ConfigError, match="link 'feed': rank 1 needs the job's secret"):
                cb.open_link("feed", address, rank=1, size=2)
            os.environ[secret.KEY] = "cd" * 32
        cb.open_link("feed", address, rank=number, size=2).barrier()

    assert [outcome.traceback for outcome in processes(process, 2)] == ["", ""]


def test_mistakes_are_named(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    secret.use_new_secret()
    for address, rank, message in [
        ("127.0.0.1:1", 2, "rank 2 does not exist"),
        ("127.0.0.1", 0, "host:port"),
        ("127.0.0.1:99999", 0, "host:port"),
        ("0.0.0.0:1", 0, "set TORCH_TCPSTORE_TLS_PSK"),  # the launcher's secret is this job's alone
    ]:
        with pytest.raises(cb.ConfigError, match=f"link 'feed': .*{message}"):
            cb.open_link("feed", address, rank=rank, size=2, wait="10ms")


def test_the_port_of_the_launchers_store_is_refused(processes):
    def process():
        address = f"127.0.0.1:{os.environ['MASTER_PORT']}"
        with pytest.raises(cb.ConfigError, match=f"link 'feed': {address} is taken"):
            cb.open_link("feed", address, rank=0, size=2)

    (outcome,) = processes(process, 1, env={"TORCHELASTIC_USE_AGENT_STORE": "True"})
    assert outcome.returned, outcome.traceback


@pytest.mark.slow
def test_the_example_feeds_a_real_model_to_a_job_that_is_restarted():
    example = Path(__file__).parents[2] / "examples" / "feed_an_inference_job.py"
    output = subprocess.check_output([sys.executable, example], text=True)
    assert "the inference job was killed" in output
    assert output.count("the same bits") == 6
