"""The real launchers, on loopback. mpirun's tests are with those of `mpi`, which install it."""

import os
import shlex
import shutil
import socket
import subprocess
import sys
import time
import warnings
from pathlib import Path

import pytest
import torch

import commbackend as cb
from commbackend._setup import launchers, rendezvous

SRUN = "SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 SLURM_LOCALID=1"


@pytest.mark.parametrize(
    ("variables", "rank", "local_rank"),
    [
        (SRUN, "5", "1"),
        (f"{SRUN} PMI_RANK=5 PMI_SIZE=8", "5", "1"),
        (f"{SRUN} PMI_RANK=3 PMI_SIZE=8 MPI_LOCALRANKID=0", "3", "0"),
        (f"{SRUN} PMI_RANK=3 PMI_SIZE=16", "3", None),
        (f"{SRUN} OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=8", "3", None),
        (f"{SRUN} PMI_RANK=5 PMI_SIZE=8 RANK=41 LOCAL_RANK=2", "41", "2"),
        ("PMI_RANK=3 PMI_SIZE=8", "3", None),
    ],
    ids=["srun", "pmi2", "hydra in it", "other in it", "openmpi in it", "torchrun in it", "pmi"],
)
def test_the_innermost_launcher_counts(monkeypatch, variables, rank, local_rank):
    environment = dict(pair.split("=") for pair in variables.split())
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", environment)
        launcher = launchers.find_launcher()
    assert (environment[launcher.rank], environment.get(launcher.local_rank)) == (rank, local_rank)


@pytest.mark.parametrize(
    ("variables", "rank", "size", "local_rank"),
    [
        (SRUN, 5, 8, 1),
        (SRUN, 1, 2, 1),
        (SRUN, 22, 32, 6),
        ("SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_LOCALID=0", 7, 8, 3),
        ("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1 OMPI_COMM_WORLD_LOCAL_RANK=0", 2, 3, 2),
        ("RANK=1 WORLD_SIZE=2 LOCAL_RANK=1", 3, 4, 1),
    ],
    ids=["task", "part", "two tasks a host", "a task a host", "mpirun", "set by hand"],
)
def test_local_ranks_where_a_task_starts_ranks(monkeypatch, variables, rank, size, local_rank):
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", dict(pair.split("=") for pair in variables.split()))
        found = rendezvous.find_local_rank(rank, size)
    assert found == local_rank


@pytest.mark.skipif(not shutil.which("ps"), reason="needs ps")
def test_ancestors_are_found_without_proc(monkeypatch):
    through_proc = list(launchers._ancestors())
    monkeypatch.setattr(launchers, "Path", lambda path: Path("/no", "such", "folder"))
    assert list(launchers._ancestors()) == through_proc


# In its first world, rank `victim` fails. Any world of `size` ranks after that ends well.
ELASTIC_SCRIPT = """
import os, pathlib, sys, time, torch, torch.distributed as dist, commbackend as cb
start, victim, size, marker = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
cb.init(timeout=60) if start == "ours" else dist.init_process_group("commbackend")
is_first = not os.path.exists(marker)
dist.all_reduce(x := torch.tensor(dist.get_rank() + 1))
if is_first:
    pathlib.Path(marker).touch()
    if dist.get_rank() == victim:
        os._exit(3)
if is_first or dist.get_world_size() < size:
    time.sleep(600)
print("sum", x.item(), "after", os.environ["TORCHELASTIC_RESTART_COUNT"], flush=True)
"""


@pytest.fixture
def agent(tmp_path):
    """Starts one more of torchrun's agents, with one rank of the job."""
    script, agents = tmp_path / "job.py", []
    script.write_text(ELASTIC_SCRIPT)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def start(nodes, *arguments):
        flags = f"""--nnodes={nodes} --max-restarts=1 --local-addr=127.0.0.1 --rdzv-backend=c10d
            --rdzv-endpoint=127.0.0.1:{port} --rdzv-conf=last_call_timeout=1"""
        command = [sys.executable, "-m", "torch.distributed.run", *flags.split(), script]
        command += [*map(str, arguments), tmp_path / "started"]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        agents.append(subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True))
        return agents[-1]

    yield start
    for process in agents:
        process.terminate()
        process.wait()


def results(agents):
    outputs = sorted(process.communicate(timeout=200)[0] for process in agents)
    assert [process.returncode for process in agents] == [0] * len(agents)
    return outputs


@pytest.mark.slow
@pytest.mark.parametrize(("start", "victim"), [("ours", 1), ("torchs", 0)])
def test_two_agents_restart_although_only_one_counts_it(agent, start, victim):
    agents = [agent(2, start, victim, 2) for _ in range(2)]
    assert results(agents) == ["sum 3 after 0\n", "sum 3 after 1\n"]


@pytest.mark.slow
def test_a_third_agent_joins_a_running_job(agent, tmp_path, monkeypatch):
    # Otherwise torchrun's new agent waits for an address that the first has only sent once.
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    agents = [agent("2:3", "ours", -1, 3) for _ in range(2)]
    while not (tmp_path / "started").exists():
        assert all(process.poll() is None for process in agents)
        time.sleep(0.1)
    agents.append(agent("2:3", "ours", -1, 3))
    assert results(agents) == ["sum 6 after 0\n"] * 3


# A cluster of one node, in a network namespace with nothing but loopback. Slurm resolves no name
# while 127.0.0.1 is the only address.
SLURM = """
set -e
ip link set lo up; ip address add 127.0.0.2/8 dev lo; hostname localhost
export SLURM_CONF=$PWD/slurm.conf
cat >$SLURM_CONF <<END
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
AuthInfo=socket=$PWD/munge
StateSaveLocation=$PWD/state
SlurmdSpoolDir=$PWD/spool
SlurmctldPidFile=$PWD/slurmctld.pid
SlurmdPidFile=$PWD/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=ALL Default=YES State=UP
END
trap 'kill $(jobs -p); wait' EXIT
mungekey --create --keyfile key
munged -F -f --key-file key --socket $PWD/munge --pid-file $PWD/pid --seed-file $PWD/seed &
timeout 20 sh -c 'until [ -S munge ]; do sleep 0.1; done'
slurmctld -D &
slurmd -D &
for mpi in none pmi2 pmix; do timeout 80 srun --mpi=$mpi -n 2 {command}; done
"""
RANK_SCRIPT = """
import os, torch, commbackend as cb
cb.init(timeout=60)
cb.all_reduce(x := torch.tensor(cb.get_rank() + 1))
os.write(1, f"{cb.get_rank()} {cb.get_local_rank()} {x.item()}\\n".encode())
"""


@pytest.mark.hosts
@pytest.mark.skipif(
    not shutil.which("slurmd"),
    reason="needs Debian's slurmd, slurmctld, slurm-client, munge and libpmix-dev",
)
def test_srun_with_each_kind_of_mpi(tmp_path):
    script = SLURM.format(command=shlex.join([sys.executable, "-c", RANK_SCRIPT]))
    job = subprocess.run(
        ["unshare", "--net", "--uts", "bash", "-c", script],
        cwd=tmp_path,
        env={name: value for name, value in os.environ.items() if not name.startswith("MASTER_")},
        capture_output=True,
        text=True,
    )
    assert sorted(job.stdout.splitlines()) == ["0 0 3"] * 3 + ["1 1 3"] * 3, job.stderr


def test_a_bare_init_in_spawned_workers_warns(processes):
    def worker(index):
        with pytest.warns(RuntimeWarning, match="rank= and world_size=") as caught:
            cb.init("shm").destroy_process_group()
        assert [warning.filename for warning in caught] == [worker.__code__.co_filename]
        warnings.simplefilter("error", RuntimeWarning)
        cb.init("shm", world_size=1)

    def parent():
        del os.environ["RANK"], os.environ["WORLD_SIZE"]
        torch.multiprocessing.start_processes(worker, nprocs=2, start_method="fork")
        warnings.simplefilter("error", RuntimeWarning)
        return cb.init("shm").size

    (outcome,) = processes(parent, 1)
    assert outcome.value == 1, outcome.traceback
