"""Where `init` finds the ranks and the store."""

import os
import socket
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

import commbackend as cb

TORCHRUN = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def forget_launcher():
    rank = int(os.environ["RANK"])
    for name in (*TORCHRUN, "TORCHELASTIC_USE_AGENT_STORE"):
        del os.environ[name]
    return rank


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def facts():
    x = torch.tensor([cb.get_rank() + 1])
    cb.all_reduce(x)
    return cb.get_rank(), cb.get_world_size(), x.item()


def assert_pair(outcomes):
    assert [o.value or o.traceback for o in outcomes] == [(0, 2, 3), (1, 2, 3)]
    assert [o.exit_code for o in outcomes] == [0, 0]


@pytest.mark.parametrize("way", ["env", "tcp", "query", "file", "path", "store"])
def test_ways_to_meet(processes, tmp_path, way):
    port, path = free_port(), str(tmp_path / "store")

    def rank():
        r = forget_launcher()
        place = {"rank": r, "world_size": 2}
        if way == "env":
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        elif way == "query":
            place = {"init_method": f"tcp://127.0.0.1:{port}?rank={r}&world_size=2"}
        elif way == "path":
            place["init_method"] = tmp_path / "a store?#1"
        elif way == "store":
            place["store"] = dist.FileStore(path, 2)
        else:
            place["init_method"] = f"tcp://127.0.0.1:{port}" if way == "tcp" else f"file://{path}"
        cb.init("gloo", **place)
        return facts()

    assert_pair(processes(rank, 2))


@pytest.mark.parametrize(
    "variables",
    [
        "OMPI_COMM_WORLD_RANK=r OMPI_COMM_WORLD_SIZE=2 "
        "OMPI_COMM_WORLD_LOCAL_RANK=r OMPI_COMM_WORLD_LOCAL_SIZE=2",
        "PMI_RANK=r PMI_SIZE=2 MPI_LOCALRANKID=r MPI_LOCALNRANKS=2",
        "SLURM_PROCID=r SLURM_STEP_NUM_TASKS=2 SLURM_LOCALID=r SLURM_STEP_TASKS_PER_NODE=2 "
        "SLURM_JOB_ID=7 SLURM_STEP_ID=0",
    ],
    ids=["openmpi", "mpich", "srun"],
)
def test_mpirun_and_srun_need_no_address_on_one_host(processes, tmp_path, variables):
    def rank():
        import tempfile

        tempfile.tempdir = str(tmp_path)
        r = forget_launcher()
        os.environ.update(pair.split("=") for pair in variables.replace("=r", f"={r}").split())
        assert cb.init("gloo").get_local_rank() == r
        return facts()

    assert_pair(processes(rank, 2))


@pytest.mark.programs
def test_torchrun_and_an_exit_without_destroy(tmp_path):
    script = tmp_path / "job.py"
    script.write_text(
        "import torch, commbackend as cb\n"
        "cb.init()\n"
        "x = torch.ones(1)\n"
        "cb.all_reduce(x)\n"
        "assert x.item() == 2\n"
        "cb.all_reduce(torch.ones(1 << 20), async_op=True)\n"
    )
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, script]
    subprocess.run(command, check=True, timeout=120, env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"})


def test_beside_an_initialised_torch_distributed(processes, backend):
    def rank():
        dist.init_process_group("gloo")
        forget_launcher()
        cb.init(backend)
        dist.barrier()
        result = facts()
        dist.destroy_process_group()
        assert facts() == result
        return result

    assert_pair(processes(rank, 2))


def test_one_process_and_its_lifetime(processes, backend):
    def rank():
        forget_launcher()
        os.environ.update(SLURM_PROCID="0", SLURM_NTASKS="8")  # a batch script is one process
        with pytest.raises(cb.CommError, match="not initialised"):
            cb.get_rank()
        world = cb.init(backend)
        with pytest.raises(cb.CommError, match="initialised already"):
            cb.init(backend)
        result = facts()
        cb.destroy_process_group()
        with pytest.raises(cb.CommError, match="destroyed"):
            world.all_reduce(torch.ones(1))
        return result, cb.is_initialized()

    (outcome,) = processes(rank, 1)
    assert (outcome.value or outcome.traceback) == ((0, 1, 1), False)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"world_size": 2}, "RANK"),
        ({"rank": 1}, "WORLD_SIZE"),
        ({"rank": 2, "world_size": 2}, "does not exist"),
        ({"rank": 0, "world_size": 2}, "MASTER_ADDR"),
        ({"init_method": "http://127.0.0.1"}, "env://"),
        ({"init_method": "tcp://127.0.0.1"}, "port number"),
        ({"init_method": "tcp://[::1"}, "not a URL"),
        ({"init_method": "file:///proc/x"}, "cannot write the store's file '/proc/x'"),
        ({"init_method": "file:///tmp"}, "is a folder"),
        ({"init_method": "file:///dev/null"}, "is a special file"),
        ({"init_method": "file:///no/such/folder/store"}, "does not exist"),
    ],
)
def test_an_incomplete_place_is_refused(monkeypatch, arguments, cause):
    for name in TORCHRUN:
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(cb.ConfigError, match=cause):
        cb.init("gloo", **arguments)


@pytest.mark.parametrize("path", ["~nobody-such/t.json", f"{__file__}/t.json", "/tmp"])
def test_a_bad_trace_path_is_refused(processes, path):
    (outcome,) = processes(cb.init, 1, env={"COMMBACKEND_TRACE": path})
    assert isinstance(outcome.error, cb.ConfigError)
    assert path in str(outcome.error)


def test_under_torchrun_rank_0_hosts_a_store_on_another_port(processes):
    port = free_port()

    def rank():
        cb.init(init_method=f"tcp://127.0.0.1:{port}", timeout=20)
        return facts()

    assert_pair(processes(rank, 2))


@pytest.mark.parametrize("start", ["ours", "commbackend", "gloo"])
def test_ranks_that_one_srun_task_spawns_have_their_own_local_ranks(processes, tmp_path, start):
    def rank():
        r = forget_launcher()
        os.environ.update(SLURM_PROCID="0", SLURM_STEP_NUM_TASKS="1", SLURM_LOCALID="0")
        place = {"rank": r, "world_size": 2, "init_method": f"file://{tmp_path}/store"}
        cb.init(**place) if start == "ours" else dist.init_process_group(start, **place)
        dist.barrier()
        return cb.is_local_main_process(), r if start == "gloo" else cb.get_local_rank()

    assert [o.value or o.traceback for o in processes(rank, 2)] == [(True, 0), (False, 1)]


def test_a_rank_that_never_comes_is_named(processes):
    outcomes = processes(lambda: os.environ["RANK"] == "1" or cb.init("gloo", timeout=0.5), 3)
    for outcome in outcomes[::2]:
        assert isinstance(outcome.error, cb.CommTimeoutError)
        assert outcome.error.ranks == (1,)
        assert "rank 1 did not join" in str(outcome.error)


@pytest.mark.parametrize("impatient", range(3))
def test_init_is_retried_on_one_rank(processes, tmp_path, impatient):
    def rank():
        if int(os.environ["RANK"]) == impatient:
            for _ in range(2):
                with pytest.raises(cb.CommTimeoutError) as caught:
                    cb.init("shm", timeout=0.05)
                assert set(caught.value.ranks) == {0, 1, 2} - {impatient}
            (tmp_path / "failed").touch()
            time.sleep(0.1)  # the others come between two tries
        while not (tmp_path / "failed").exists():
            time.sleep(0.01)
        cb.init("shm", timeout=30)
        return facts()

    assert [o.value or o.traceback for o in processes(rank, 3)] == [(r, 3, 6) for r in range(3)]


@pytest.mark.slow
def test_new_processes_meet_on_a_store_that_dead_ones_have_used(processes, monkeypatch):
    """Each job is killed at another point, and the ranks of the last come in either order."""
    monkeypatch.setenv("TORCH_TCPSTORE_TLS_PSK", "")  # no secret, here or in the ranks
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    port = server.port

    def rank(present, late, ends):
        r = int(os.environ["RANK"])
        if r in present:
            time.sleep(0.1 * (r == late))
            store = dist.TCPStore("127.0.0.1", port)
            if not ends:
                threading.Timer(0.2, os._exit, [1]).start()
            cb.init("shm", store=store, timeout=30)
            return facts()

    for present, late in (([0], 0), ([1], 1), ([0], 1)):
        processes(rank, 2, present, None, False)
        assert_pair(processes(rank, 2, [0, 1], late, True))


def test_ten_rounds_on_one_store_with_a_lagging_rank(processes, backend):
    def rank():
        results = set()
        for _ in range(10):
            time.sleep(0.02 * int(os.environ["RANK"]))
            cb.init(backend)
            results.add(facts())
            cb.destroy_process_group()
        (result,) = results
        return result

    assert_pair(processes(rank, 2))
