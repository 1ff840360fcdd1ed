"""The contenders of compare.py and scaling.py, and one contender's turn at being timed."""

import contextlib
import dataclasses
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import IO

import torch
from links import Link
from peers import PEERS, Peer

from commbackend import __version__
from commbackend._cli.bench import planning
from commbackend._cli.bench.collectives import Case
from commbackend._cli.bench.results import Measurement
from commbackend._cli.bench.timing import Method
from commbackend._cli.usage import UsageError

RANK_SCRIPT = Path(__file__).with_name("compare_rank.py")
TURN_SECONDS = 900  # DeepSpeed compiles its kernel on first use
# Not torch's own cache, where it would displace the build of another DeepSpeed.
DEEPSPEED_KERNELS = PEERS["deepspeed"].home / "kernels"
# What follows the config string in a label, for each way of calling commbackend.
_OUR_LABELS = {"commbackend": "", "symmetric": ", symmetric", "c10d": " in torch.distributed"}
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "DS_ACCELERATOR": "cpu",
    "TORCH_EXTENSIONS_DIR": str(DEEPSPEED_KERNELS),
    # Ranks meet in a file. DeepSpeed still wants an address, as part of its segments' names.
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": str(os.getpid()),
}


@dataclasses.dataclass(frozen=True)
class Contender:
    label: str
    library: str
    spec: str
    version: str
    peer: Peer | None = None

    @property
    def is_ours(self) -> bool:
        return self.library in _OUR_LABELS


class ContenderError(Exception):
    """A contender gave no times."""


def ours(spec: str, library: str = "commbackend") -> Contender:
    return Contender(spec + _OUR_LABELS[library], library, spec, __version__)


def rivals(peers: planning.Names, link: Link) -> list[Contender]:
    found = []
    for name in peers.values:
        if name == "gloo":
            found.append(Contender("Gloo", "torch", name, str(torch.__version__)))
        elif name == "deepspeed" and link.is_tcp:  # its kernel has only shared memory
            continue
        elif (peer := PEERS[name]).is_ready():
            library = "mpi" if peer.mpiexec_flags else name
            found.append(Contender(peer.label, library, name, str(peer.version()), peer))
        elif peers.is_all:
            print(f"{peer.label} is left out: run benchmarks/peers.py", file=sys.stderr)
        else:
            raise UsageError(f"{peer.label} is not in {peer.home}: run benchmarks/peers.py")
    return found


def take_turn(
    contender: Contender,
    link: Link,
    cases: list[Case],
    ranks: int,
    method: Method,
    seconds: float = TURN_SECONDS,
) -> list[Measurement]:
    with contextlib.ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        job = {"library": contender.library, "spec": contender.spec, "method": vars(method)}
        listed = [dataclasses.asdict(case) for case in cases]
        (folder / "job.json").write_text(json.dumps({**job, "cases": listed}))
        log = cleanup.enter_context((folder / "log").open("wb"))
        if contender.library == "deepspeed":
            cleanup.callback(tidy_after_deepspeed)
        sent_before = link.bytes_sent() if link.is_tcp else 0
        problem = wait_for(start(contender, link, ranks, folder, log, cleanup), seconds)
        if not problem and link.is_tcp and ranks > 1:
            # Each case runs over a dozen times, so even a scatter moves more than its size.
            enough = link.bytes_sent() - sent_before >= sum(case.bytes for case in cases)
            problem = None if enough else "did not send its data over TCP"
        if problem:
            output = (folder / "log").read_text(errors="replace")[-3000:]
            raise ContenderError(f"{contender.label} {problem}\n{output}")
        measured = json.loads((folder / "measured.json").read_text())
    pairs = zip(cases, measured, strict=True)
    return [Measurement(contender.label, case, *values) for case, values in pairs if values]


def start(
    contender: Contender,
    link: Link,
    ranks: int,
    folder: Path,
    log: IO[bytes],
    cleanup: contextlib.ExitStack,
) -> list["subprocess.Popen[bytes]"]:
    peer = contender.peer
    python = peer.python if peer else Path(sys.executable)
    command = [str(python), str(RANK_SCRIPT), str(folder)]
    environment = {**os.environ, **ENVIRONMENT, **link.environment}
    environment["PATH"] = f"{python.parent}:{os.environ['PATH']}"
    if peer and (providers := peer.home / "lib" / "libfabric").is_dir():  # Intel MPI's TCP
        environment["FI_PROVIDER_PATH"] = str(providers)
    if peer and peer.mpiexec_flags:
        mpiexec = [str(peer.mpiexec), *peer.mpiexec_flags, "-n", str(ranks)]
        command, environments = mpiexec + command, [environment]
    else:
        environment |= dict.fromkeys(("WORLD_SIZE", "LOCAL_SIZE"), str(ranks))
        environments = [environment | {"RANK": str(rank)} for rank in range(ranks)]
    processes = []
    for env in environments:
        process = subprocess.Popen(
            link.command(command), env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
        cleanup.callback(process.wait)
        cleanup.callback(process.terminate)  # mpiexec passes it on to its ranks
        processes.append(process)
    return processes


def wait_for(processes: list["subprocess.Popen[bytes]"], seconds: float) -> str | None:
    """What went wrong, as soon as anything does."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        codes = [process.poll() for process in processes]
        if any(codes):
            return f"exited with status {next(code for code in codes if code)}"
        if None not in codes:
            return None
        time.sleep(0.2)
    return f"did not finish within {seconds:g} s"


def tidy_after_deepspeed() -> None:
    """It never unlinks its segments, and the lock of an interrupted build would block the next."""
    for lock in DEEPSPEED_KERNELS.glob("*/lock"):
        lock.unlink()
    job = f"{os.getuid()}_{ENVIRONMENT['MASTER_ADDR']}_{ENVIRONMENT['MASTER_PORT']}"
    for segment in Path("/dev/shm").glob(f"deepspeed_allreduce_buffer_{job}_*"):
        segment.unlink()


def median_of_rounds(measurements: list[Measurement]) -> list[Measurement]:
    rounds: dict[tuple[str, Case], list[Measurement]] = {}
    for row in measurements:
        rounds.setdefault((row.backend, row.case), []).append(row)
    return [
        Measurement(
            label,
            case,
            statistics.median(row.seconds for row in rows),
            sum(row.wrong or 0 for row in rows),
        )
        for (label, case), rows in rounds.items()
    ]
