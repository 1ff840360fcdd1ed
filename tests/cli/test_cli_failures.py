"""What `commbackend run` does when ranks fail, with and without `--replace`."""

import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from waiting import eventually

from commbackend._base.rank_exit import ExitNote
from commbackend._cli.failures import Failure, first_of

# Its first argument says what happens at each step, as {(rank, restart count, step): statement}.
LOOP = """
import os, signal, subprocess, sys, time
import torch, torch.distributed as dist
import commbackend as cb

def say(*words):
    os.write(1, " ".join(map(str, words)).encode() + b"\\n")

def die():
    os.kill(os.getpid(), signal.SIGKILL)

events, life = eval(sys.argv[1]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
child = subprocess.Popen(["sleep", "600"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
say("pids", os.getpid(), child.pid)
dist.init_process_group("gloo") if os.environ["WORLD_SIZE"] == "3" else cb.init()
rank, size, step = dist.get_rank(), dist.get_world_size(), torch.tensor(0)
while step < 3:
    try:
        cb.all_reduce(latest := step.clone(), cb.ReduceOp.MAX)
        step = latest
        assert rank == dist.get_rank() == int(os.environ["RANK"])
        exec(events.get((rank, life, step.item()), ""))
        cb.barrier()
        step += 1
    except cb.PeerError:
        cb.shrink()
        if "go on" in events:
            break
        cb.grow(size)
exec(events.get((rank, life, "end"), ""))
say("finished", rank, life)
"""


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def finish(job):
    """Its status, the ranks that finished, and its error output. No process may be left."""
    output, errors = job.communicate(timeout=120)
    lines = [line.split() for line in output.splitlines()]
    pids = [pid for line in lines if line[0] == "pids" for pid in line[1:]]
    eventually(lambda: not any(map(is_alive, pids)))
    finished = sorted(tuple(map(int, line[1:])) for line in lines if line[0] == "finished")
    return job.returncode, finished, errors


def two_hosts():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return ["--nnodes=2", f"--master-port={probe.getsockname()[1]}"]


def killed(rank, number=signal.SIGKILL, first=False):
    return Failure(rank, -number, None, first)


def raised(rank, time, lost=None, first=False):
    return Failure(rank, 1, ExitNote(time, "Error", "", lost), first)


@pytest.mark.parametrize(
    "failures",
    [
        [raised(0, 1, lost=[2], first=True), raised(2, 5), killed(1, signal.SIGTERM)],
        [raised(0, 2, first=True), raised(2, 1), killed(1)],
        [raised(0, 1, lost=[2], first=True), raised(1, 1), killed(2)],
        [raised(0, 1), killed(2, signal.SIGSEGV, first=True)],
        [killed(0, signal.SIGTERM), killed(2, signal.SIGTERM, first=True)],
        [raised(0, 1, lost=[2], first=True), Failure(2, 7, ExitNote(2), False)],
        [raised(0, 1, lost=[2], first=True), Failure(2, -signal.SIGTERM, ExitNote(2), False)],
        [Failure(0, -signal.SIGTERM, ExitNote(1), False), raised(2, 2, first=True)],
    ],
)
def test_the_cause_comes_before_the_reactions_and_the_launchers_own_kills(failures):
    assert first_of([Failure.decode(each.encode()) for each in failures]).rank == 2


@pytest.mark.parametrize(
    ("note", "is_unprompted", "status", "text"),
    [
        (ExitNote(1, "Error"), False, 1, "rank 2 raised Error"),
        (ExitNote(1), False, 1, "rank 2 had begun to exit"),
        (ExitNote(1), True, 143, "rank 2 died: Terminated"),
        (None, True, 143, "rank 2 died: Terminated"),
    ],
)
def test_the_launchers_own_signal_is_not_the_jobs_status(note, is_unprompted, status, text):
    failure = Failure(2, -signal.SIGTERM, note, is_unprompted)
    assert (failure.exit_status, failure.describe()[: len(text)]) == (status, text)


@pytest.mark.programs
def test_the_last_line_names_the_rank_that_raised_though_it_exits_last(start):
    script = """
        import atexit, time
        import torch, commbackend as cb
        atexit.register(time.sleep, 60 * (__import__("os").environ["RANK"] == "2"))
        cb.init()
        if cb.get_rank() == 2:
            raise ValueError("a bad batch")
        cb.barrier()
    """
    status, _, errors = finish(start(script, "-n", "4"))
    assert status == 1
    assert errors.splitlines()[-1].startswith("commbackend: the first failure: rank 2, at ")
    assert errors.endswith("script0.py:7, raised ValueError: a bad batch\n")


@pytest.mark.programs
def test_two_launchers_replace_their_ranks_until_one_may_not(start):
    events = {(0, 0, 0): "die()", (2, 0, 1): "1 / 0", (2, 1, 2): "raise KeyError('again')"}
    flags, arguments = [*two_hosts(), "--replace=1"], [repr(events)]
    jobs = [
        start(LOOP, *flags, f"-n{h + 1}", f"--node-rank={h}", arguments=arguments) for h in (0, 1)
    ]
    results = [*map(finish, jobs)]
    assert "replacement 1 of 1: rank 0 died: Killed" in results[0][2]
    assert "raised ZeroDivisionError" in results[1][2]
    for status, finished, errors in results:
        reason, cause = errors.splitlines()[-2:]
        assert (status, finished) == (1, [])
        assert reason.endswith("--replace 1 allows no more replacements")
        assert "the first failure: rank 2" in cause
        assert cause.endswith("raised KeyError: 'again'")


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param(["--replace=1"], marks=pytest.mark.programs),
        pytest.param([], marks=pytest.mark.slow),
    ],
)
def test_a_killed_launcher_leaves_no_process(start, flags):
    job = start(LOOP, "-n2", *flags, arguments=[repr({(0, 0, 0): "time.sleep(600)"})])
    pids = [pid for _ in range(2) for pid in job.stdout.readline().split()[1:]]
    job.kill()
    assert len(pids) == 4
    eventually(lambda: not any(map(is_alive, pids)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("events", "status", "finished", "last_line"),
    [
        ({(0, 0, "end"): "sys.exit(7)"}, 7, [(1, 0)], "rank 0 exited with status 7"),
        ({(0, 0, 1): "die()", "go on": 1}, 0, [(1, 0)], "rank 0 died: Killed"),
        ({(0, 0, 1): "die()", (1, 0, 1): "time.sleep(1); 1 / 0"}, 137, [], "rank 0 died: Killed"),
    ],
    ids=["after the loop", "survivors finish alone", "nobody survives"],
)
def test_a_replacement_that_nobody_admits_is_ended(start, events, status, finished, last_line):
    result = finish(start(LOOP, "-n2", "--replace=5", arguments=[repr(events)]))
    assert result[:2] == (status, finished)
    ours = [line for line in result[2].splitlines() if line.startswith("commbackend: ")]
    assert ours[-1].endswith(last_line)


@pytest.mark.slow
def test_a_script_that_fails_before_its_init_is_not_replaced(start):
    status, _, errors = finish(start("raise SystemExit(3)", "-n2", "--replace=5"))
    assert status == 3
    assert "no rank is replaced until" in errors


@pytest.mark.slow
def test_a_launcher_that_is_started_again_replaces_its_hosts_ranks(start):
    events = {(1, 0, 1): "os.kill(os.getppid(), signal.SIGKILL); time.sleep(600)"}
    flags, arguments = [*two_hosts(), "-n1", "--replace=1"], [repr(events)]
    first, lost = [start(LOOP, *flags, f"--node-rank={h}", arguments=arguments) for h in (0, 1)]
    assert finish(lost)[0] == -signal.SIGKILL
    again = start(LOOP, *flags, "--node-rank=1", arguments=arguments)
    assert [finish(job)[:2] for job in (again, first)] == [(0, [(1, 1)]), (0, [(0, 0)])]


@pytest.mark.slow
def test_launchers_that_meet_through_c10d_replace_and_keep_logs(start, tmp_path):
    port = two_hosts()[1].partition("=")[2]
    flags = ["-n1", "--nnodes=2", "--replace=1", "--rdzv-backend=c10d", "--local-addr=127.0.0.1"]
    flags += [f"--rdzv-endpoint=127.0.0.1:{port}", "--redirects=2", f"--log-dir={tmp_path}"]
    jobs = [start(LOOP, *flags, arguments=[repr({(0, 0, 1): "1 / 0"})]) for _ in range(2)]
    assert sorted(finish(job)[:2] for job in jobs) == [(0, [(0, 1)]), (0, [(1, 0)])]
    (log,) = tmp_path.glob("rank_0/*/attempt_0/0/stderr.log")
    assert "ZeroDivisionError" in log.read_text()


@pytest.mark.slow
def test_the_example_ends_with_the_weights_of_an_undisturbed_run():
    example = Path(__file__).parents[2] / "examples" / "replace_dead_ranks.py"
    command = [sys.executable, "-m", "commbackend", "run", "-n3", "--replace=5", example]
    output = subprocess.check_output(command, text=True)
    assert "replaced 5 ranks; the weights are those of an undisturbed run" in output
