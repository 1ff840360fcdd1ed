"""mpi under each library's own mpirun, in the environments of tests/environments/mpi.sh."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
sys.path.append(str(TESTS.parents[2] / "benchmarks"))
from namespaces import INTERFACE, make_hosts  # noqa: E402

pytestmark = pytest.mark.mpi

ENVIRONMENTS = Path(os.environ.get("MPI_ENVIRONMENTS", TESTS.parents[2] / ".venv-mpi")).absolute()
OPEN_MPI = "--allow-run-as-root --oversubscribe --bind-to none --mca pml ob1"
HYDRA = "-launcher fork -hosts 127.0.0.1 -iface lo"
# These keep each library on this host's shared memory.
FLAGS = {
    "openmpi": f"{OPEN_MPI} --mca btl self,sm",
    "impi-rt": f"{HYDRA} -genv I_MPI_PIN 0 -genv I_MPI_FABRICS shm",
}


def tool(library, name):
    path = ENVIRONMENTS / library / "bin" / name
    assert path.exists(), f"{path} is missing; run tests/environments/mpi.sh {ENVIRONMENTS}"
    return path


def run(*command):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("MASTER_")}
    with subprocess.Popen(
        command,
        env=inherited | {"OMP_NUM_THREADS": "1"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as job:
        try:
            output, errors = job.communicate(timeout=150)
        except subprocess.TimeoutExpired:
            job.terminate()  # which, unlike a kill, lets mpirun end its ranks
            pytest.fail(f"the job hung\n{job.communicate()}")
    return subprocess.CompletedProcess(command, job.returncode, output, errors)


def mpirun(library, size, *arguments):
    launcher = [tool(library, "mpiexec"), *FLAGS[library].split(), "-n", str(size)]
    return run(*launcher, tool(library, "python"), *arguments)


def require_finished(job, scenarios, ranks):
    for name in scenarios:
        for rank in ranks:
            assert json.dumps([name, rank]) in job.stdout, f"{name}, rank {rank}:\n{job.stderr}"


@pytest.mark.parametrize("library", FLAGS)
def test_check_with_two_ranks(library):
    job = mpirun(library, 2, "-m", "commbackend", "check", "mpi", "--rounds=1", "--max-bytes=1M")
    assert job.returncode == 0, job.stdout + job.stderr
    assert job.stdout.count("mpi at world size 2: ") == 1
    assert "unsupported" not in job.stdout


@pytest.mark.parametrize("library", FLAGS)
def test_three_ranks(library):
    scenarios = [
        "conformance",
        "the_store_has_a_secret",
        "transfers_move_unattended",
        "only_members_make_a_subgroup",
        "calls_that_differ",
        "transfers_have_one_meaning",
        "abort_reaches_the_peers",
        "second_world",
    ]
    job = mpirun(library, 3, TESTS / "mpi_ranks.py", *scenarios)
    require_finished(job, scenarios, range(3))
    assert job.returncode == 0, job.stderr


@pytest.mark.parametrize("library", FLAGS)
def test_counts_past_an_int_then_a_stuck_rank_ends_the_job(library):
    job = mpirun(library, 2, TESTS / "mpi_ranks.py", "over_two_gibibytes", "stuck_rank")
    require_finished(job, ["over_two_gibibytes"], range(2))
    require_finished(job, ["stuck_rank"], [0])
    assert job.returncode != 0


@pytest.mark.parametrize("library", FLAGS)
def test_shm_under_mpirun_through_a_wrapper_script(library):
    """Each rank's parent is a shell of its own."""
    launcher = [tool(library, "mpiexec"), *FLAGS[library].split(), "-n", "2"]
    script = "import commbackend as cb; print(cb.init(timeout=60).get_backend(), end='')"
    job = run(*launcher, "sh", "-c", '"$@"; exit', "wrapper", tool(library, "python"), "-c", script)
    assert (job.returncode, job.stdout) == (0, "shmshm"), job.stderr


def test_ranks_of_another_launcher_are_refused():
    job = run(tool("openmpi", "python"), "-m", "commbackend", "check", "mpi")
    assert job.returncode == 1
    assert "the 2 ranks are not in one MPI job; start them with the mpirun" in job.stderr


def test_a_bare_mpirun_on_two_hosts(tmp_path):
    """The agent stands in for ssh. Each host is named by its address, so the name resolves."""
    agent = tmp_path / "agent"
    with make_hosts(2) as hosts:
        addresses = [hosts.address(host) for host in range(2)]
        cases = "".join(f"{a}) space={n};; " for a, n in zip(addresses, hosts.names, strict=True))
        agent.write_text(
            f"#!/bin/sh\nhost=$1; shift\ncase $host in {cases}*) exit 1;; esac\n"
            'exec ip netns exec $space unshare --uts sh -c "hostname $host; $*"\n'
        )
        agent.chmod(0o700)
        scenarios = ["local_ranks", "transfers_move_unattended", "hybrid_on_mpi"]
        job = run(
            *(agent, addresses[0], tool("openmpi", "mpiexec"), OPEN_MPI),
            f"--mca btl self,sm,tcp --mca btl_tcp_if_include {INTERFACE}",
            f"--prtemca plm_ssh_agent {agent} --prtemca prte_keep_fqdn_hostnames 1",
            f"--host {addresses[0]}:1,{addresses[1]}:2 -n 3",
            *(tool("openmpi", "python"), TESTS / "mpi_ranks.py", *scenarios),
        )
    require_finished(job, scenarios, range(3))
    assert job.returncode == 0, job.stderr
