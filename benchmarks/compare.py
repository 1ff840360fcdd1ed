"""Times commbackend beside torch's Gloo, DeepSpeed's shared-memory all-reduce and three MPIs.

Run peers.py first, or `make compare` for both. The method is that of `commbackend bench`, and
`commbackend bench --load` shows the JSON again. The contenders take turns, round after round, so
that a slow spell of the machine falls on all of them.
"""

import argparse
import contextlib
import dataclasses
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import IO

import torch
from peers import PEERS, Peer
from tqdm import tqdm

from commbackend import __version__
from commbackend._cli.bench import planning, report, require_outputs
from commbackend._cli.bench.collectives import COLLECTIVES as FORMS
from commbackend._cli.bench.collectives import Case
from commbackend._cli.bench.results import Measurement, Results
from commbackend._cli.bench.timing import Method
from commbackend._cli.usage import Parser, UsageError, argument_type, parse_path
from commbackend.plugin import parse_count, parse_size

COLLECTIVES = ("all_reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all")
RANK_SCRIPT = Path(__file__).with_name("compare_rank.py")
TURN_SECONDS = 900  # DeepSpeed compiles its kernel on first use
# Not torch's own cache, where it would displace the build of another DeepSpeed.
DEEPSPEED_KERNELS = PEERS["deepspeed"].home / "kernels"
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "DS_ACCELERATOR": "cpu",
    "TORCH_EXTENSIONS_DIR": str(DEEPSPEED_KERNELS),
    # Nothing leaves this host.
    "GLOO_SOCKET_IFNAME": "lo",
    "I_MPI_FABRICS": "shm",
    "FI_TCP_IFACE": "lo",
    "FI_SOCKETS_IFACE": "lo",
    "UCX_TLS": "self,sm",
    "MASTER_ADDR": "127.0.0.1",
    # Ranks meet in a file. DeepSpeed still wants a port, as part of its segments' names.
    "MASTER_PORT": str(os.getpid()),
}


@dataclasses.dataclass(frozen=True)
class Contender:
    label: str
    library: str
    spec: str
    version: str
    peer: Peer | None = None


class ContenderError(Exception):
    """A contender gave no times."""


def contenders(specs: list[str], symmetric: bool, peers: planning.Names) -> list[Contender]:
    library, memory = ("symmetric", ", symmetric") if symmetric else ("commbackend", "")
    found = [Contender(f"commbackend {spec}{memory}", library, spec, __version__) for spec in specs]
    for name in peers.values:
        if name == "gloo":
            found.append(Contender("Gloo", "torch", name, str(torch.__version__)))
        elif (peer := PEERS[name]).is_ready():
            library = "mpi" if peer.mpiexec_flags else name
            found.append(Contender(peer.label, library, name, str(peer.version()), peer))
        elif peers.is_all:
            print(f"{peer.label} is left out: run benchmarks/peers.py", file=sys.stderr)
        else:
            raise UsageError(f"{peer.label} is not in {peer.home}: run benchmarks/peers.py")
    return found


def take_turn(
    contender: Contender, cases: list[Case], ranks: int, seconds: float = TURN_SECONDS
) -> list[Measurement]:
    with contextlib.ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        job = {"library": contender.library, "spec": contender.spec}
        listed = [dataclasses.asdict(case) for case in cases]
        (folder / "job.json").write_text(json.dumps({**job, "cases": listed}))
        log = cleanup.enter_context((folder / "log").open("wb"))
        if contender.library == "deepspeed":
            cleanup.callback(tidy_after_deepspeed)
        problem = wait_for(start(contender, ranks, folder, log, cleanup), seconds)
        if problem:
            output = (folder / "log").read_text(errors="replace")[-3000:]
            raise ContenderError(f"{contender.label} {problem}\n{output}")
        measured = json.loads((folder / "measured.json").read_text())
    pairs = zip(cases, measured, strict=True)
    return [Measurement(contender.label, case, *values) for case, values in pairs if values]


def start(
    contender: Contender, ranks: int, folder: Path, log: IO[bytes], cleanup: contextlib.ExitStack
) -> list["subprocess.Popen[bytes]"]:
    peer = contender.peer
    python = peer.python if peer else Path(sys.executable)
    command = [str(python), str(RANK_SCRIPT), str(folder)]
    environment = os.environ | ENVIRONMENT | {"PATH": f"{python.parent}:{os.environ['PATH']}"}
    if peer and peer.mpiexec_flags:
        mpiexec = [str(peer.mpiexec), *peer.mpiexec_flags, "-n", str(ranks)]
        command, environments = mpiexec + command, [environment]
    else:
        environment |= dict.fromkeys(("WORLD_SIZE", "LOCAL_SIZE"), str(ranks))
        environments = [environment | {"RANK": str(rank)} for rank in range(ranks)]
    processes = []
    for env in environments:
        process = subprocess.Popen(
            command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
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


def parse_arguments() -> argparse.Namespace:
    parser = Parser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    count = argument_type(parse_count)
    parser.add_argument("backends", nargs="*", default=["shm"], help="commbackend config strings")
    for flags, valid, default in (
        (["--peers"], ["gloo", *PEERS], "all"),
        (["-C", "--collective"], FORMS, "all_reduce"),
    ):
        names = argument_type(planning.names(flags[-1].lstrip("-"), dict.fromkeys(valid, ())))
        parser.add_argument(*flags, type=names, default=default, help=f"{', '.join(valid)} or all")
    parser.add_argument(
        "--sizes",
        type=argument_type(lambda text: sorted(map(parse_size, text.split(",")))),
        default="8,128,1K,16K,128K,1M,8M,64M",
        help="of the whole buffer",
    )
    parser.add_argument("--symmetric", action="store_true", help="give ours symmetric memory")
    parser.add_argument("--torch", action="store_true", help="call ours through torch.distributed")
    parser.add_argument("-n", "--ranks", type=count, default=2, help="ranks on this host")
    parser.add_argument("--rounds", type=count, default=3, help="turns for each contender")
    parser.add_argument("--json", type=parse_path, help="save the results")
    parser.add_argument("--plot", type=parse_path, help="draw them")
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    ranks, rounds = arguments.ranks, arguments.rounds
    float32, total = planning.Names(["float32"]), planning.Names(["sum"])
    cases = planning.cases(arguments.collective, float32, total, [0], arguments.sizes, ranks)
    planning.require_memory(cases, ranks)
    require_outputs(cases, arguments.json, arguments.plot)
    everyone = contenders(
        planning.backend_specs(arguments.backends), arguments.symmetric, arguments.peers
    )
    if arguments.torch:
        everyone = [
            dataclasses.replace(each, label=f"{each.label} in torch.distributed", library="c10d")
            if each.library == "commbackend"
            else each
            for each in everyone
        ]

    measurements = []
    with tqdm(everyone * rounds, unit="turn", leave=False, disable=None) as turns:
        for contender in turns:
            turns.set_description(contender.label)
            if contender.library != "deepspeed" or "all_reduce" in arguments.collective.values:
                measurements += take_turn(contender, cases, ranks)
    method = dataclasses.asdict(Method()) | {"rounds": rounds}
    backends = {contender.label: {"version": contender.version} for contender in everyone}
    results = Results(ranks, method, backends, median_of_rounds(measurements))
    return report(results, arguments.json, arguments.plot)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the ranks end too
    try:
        sys.exit(main())
    except (UsageError, ContenderError) as error:
        sys.exit(f"compare: error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
