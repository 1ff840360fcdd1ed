"""Which launcher started this process, and the variables that it sets."""

import multiprocessing
import os
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class Launcher(NamedTuple):
    """The names of a launcher's variables."""

    rank: str
    size: str
    local_rank: str
    local_size: str


TORCHRUN = Launcher("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_OPEN_MPI = Launcher(
    "OMPI_COMM_WORLD_RANK",
    "OMPI_COMM_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
)
# The mpirun of MPICH and Intel MPI. Other launchers set only the first two.
_HYDRA = Launcher("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
# Not SLURM_NTASKS, which a batch script has too, though it is one process.
_SLURM = Launcher(
    "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"
)


def find_launcher() -> Launcher:
    """The innermost one: torchrun's and mpirun's ranks inherit the variables of an srun."""
    variable = os.environ.get
    if variable(TORCHRUN.rank):
        return TORCHRUN
    if variable(_OPEN_MPI.size):
        return _OPEN_MPI
    # srun --mpi=pmi2 repeats its own numbers in PMI's variables.
    is_sruns = variable(_HYDRA.size) == variable(_SLURM.size) and not variable(_HYDRA.local_rank)
    if variable(_HYDRA.size) and not is_sruns:
        return _HYDRA
    return _SLURM if variable(_SLURM.size) else TORCHRUN


def ranks_per_task(launcher: Launcher, rank: int, size: int) -> int:
    """More than one where each launched process starts several ranks, as with `mp.spawn`.

    Those all inherit its variables, so its local rank alone would be the same for all of them.
    """
    task, tasks = (os.environ.get(name, "").strip() for name in (launcher.rank, launcher.size))
    if not (task.isdecimal() and tasks.isdecimal() and 0 < int(tasks) < size):
        return 1
    # Programs also set torchrun's variables by hand, and then they are this process's own.
    if launcher is TORCHRUN and not (
        multiprocessing.parent_process() and launcher.local_size in os.environ
    ):
        return 1
    count, rest = divmod(size, int(tasks))
    return count if not rest and rank // count == int(task) else 1


def job_name(launcher: Launcher) -> str:
    """What the ranks of one mpirun or srun share on a host, and no other running job does."""
    variable = os.environ.get
    if launcher is _SLURM and variable("SLURM_STEP_ID"):
        return f"slurm-{variable('SLURM_JOB_ID')}.{variable('SLURM_STEP_ID')}"
    if launcher is _OPEN_MPI and (namespace := variable("PMIX_NAMESPACE")):
        return re.sub(r"[^\w.@-]", "_", f"mpirun-{namespace}")
    # Hydra names no job. Its daemon starts all the ranks, perhaps through a script for each.
    daemons = (pid for pid, program in _ancestors() if program.endswith("pmi_proxy"))
    return f"mpirun-{next(daemons, os.getppid())}"


def _ancestors() -> Iterator[tuple[int, str]]:
    pid = os.getppid()
    while pid > 1:
        try:
            parent, program = _parent_and_program(pid)
        except (OSError, subprocess.CalledProcessError):
            return
        yield pid, program
        pid = parent


def _parent_and_program(pid: int) -> tuple[int, str]:
    if (stat := Path(f"/proc/{pid}/stat")).exists():
        program, _, fields = stat.read_text(errors="replace").partition("(")[2].rpartition(")")
        return int(fields.split()[1]), program
    line = subprocess.check_output(["ps", "-o", "ppid=", "-o", "comm=", "-p", str(pid)], text=True)
    parent, program = line.strip().split(maxsplit=1)
    return int(parent), program
