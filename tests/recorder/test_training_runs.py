"""A flipped bit in 4-rank DDP and FSDP2 jobs, on shm and under --wrap; and jobs that are killed."""

import json
import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from recordings import command, line_of, replay, values
from waiting import eventually

from commbackend import recorder
from commbackend._debug import steps
from commbackend._hook import takeover
from commbackend.recorder._folder import Recording, RecordingError

pytestmark = pytest.mark.programs

SCRIPT = Path(__file__).with_name("training.py")
STRATEGIES = ["ddp", "fsdp2"]


def train_each_way(root):
    """The runs share their processes, since loading DDP and FSDP2 takes seconds."""
    takeover.install()
    for strategy in STRATEGIES:
        for run in ("good", "faulty"):
            folder = root / f"{strategy}-{run}"
            recorder._recorder._recorders.clear()  # as in a new process
            steps.current = 1
            recorder.record(folder, data=[2])
            sys.argv = [str(SCRIPT), strategy, f"{folder}.meeting", str(folder), run]
            runpy.run_path(str(SCRIPT), run_name="__main__")
            recorder.stop()


@pytest.fixture(scope="module", params=["1", "wrap"], ids=["shm", "wrap"])
def runs(request, processes, tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    env = {"COMMBACKEND_RUN": request.param, "COMMBACKEND": "shm"}
    values(processes(train_each_way, 4, root, env=env, timeout=200))
    return root


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_flipped_bit_is_traced_to_its_rank_step_and_line(runs, strategy):
    code, text = command("diff", runs / f"{strategy}-good", runs / f"{strategy}-faulty")
    heading = f"The runs first differ on rank 1 in step 37, at {line_of(SCRIPT, 'backward pass')}."
    assert (code, text.splitlines()[0], "The input differs" in text) == (1, heading, True), text
    if strategy == "ddp":  # the last layer's gradients are ready first
        assert "340 elements" in text
        assert "4.bias, 4.weight, 2.bias, 2.weight\n" in text


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_rank_2_replays_alone_to_the_same_bits(processes, runs, tmp_path, strategy):
    folder = runs / f"{strategy}-faulty"
    code, text = replay(processes, folder, "--rank", 2, SCRIPT, strategy, tmp_path / "no", tmp_path)
    assert code == 0, text
    now, then = (torch.load(each / "weights2.pt").view(torch.int32) for each in (tmp_path, folder))
    assert torch.equal(now, then)
    assert not torch.equal(now, torch.load(runs / f"{strategy}-good/weights2.pt").view(torch.int32))


HANG = """
import os, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
open(f"pid{dist.get_rank()}", "w").write(str(os.getpid()))
time.sleep(100) if dist.get_rank() else dist.barrier()
"""


def test_a_hung_job_that_is_terminated_leaves_its_trace(tmp_path):
    def has_hung():
        try:
            calls = len(Recording(tmp_path / "trace.json.calls").rank(0).log)
        except RecordingError:
            return False
        return calls == 2 and (tmp_path / "pid1").exists()

    (tmp_path / "hang.py").write_text(HANG)
    words = [sys.executable, "-m", "commbackend", "run", "-n2", "--trace", "trace.json", "hang.py"]
    with subprocess.Popen(words, cwd=tmp_path, stderr=subprocess.DEVNULL) as job:
        try:
            eventually(has_hung)
        finally:
            job.terminate()
    assert job.returncode == 128 + signal.SIGTERM
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    calls = [(e["pid"], e["name"]) for e in events if e["ph"] == "X"]
    assert calls == [(0, "all_reduce"), (0, "barrier"), (1, "all_reduce")]
    assert not os.path.exists(tmp_path / "trace.json.calls")
