"""`commbackend run` on a script that names torch's own backend for its device."""

import json
import os
import subprocess
import sys

import pytest
from accelerator_rig import on_nccl, rigs

PREAMBLE = """
import json, os, sys, torch, torch.distributed as dist

backend, kind, shares_a_device = json.loads(sys.argv[1])
rank, runtime = int(os.environ["RANK"]), torch.get_device_module(kind)
if shares_a_device:
    os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_NET="Socket")
"""
TRAINING = """
runtime.set_device(rank % runtime.device_count())
dist.init_process_group(backend)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False, device=kind))
model(torch.tensor([rank + 2.0], device=kind)).backward()
dist.broadcast(note := torch.tensor([7 + rank], device=kind), 0)
seen = [dist.get_backend(), next(model.parameters()).grad.item(), note.item()]
"""
MESH = """
device = torch.device(kind, rank % runtime.device_count())
dist.init_process_group(backend, device_id=device)
group = dist.init_device_mesh(kind, (1, 2)).get_group(1)
halves = dist.split_group(split_ranks=[[0, 1]])
own, other = torch.tensor([rank + 1.0], device=device), torch.zeros(1, device=device)
for each in (group, halves):
    dist.all_reduce(own, group=each)
batch = [dist.P2POp(dist.isend, own, 1 - rank), dist.P2POp(dist.irecv, other, 1 - rank)]
for work in dist.batch_isend_irecv(batch):
    work.wait()
seen = [own.item(), other.item()]
"""
ON_GLOO = """
dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
touched = torch.cuda.is_initialized()
dist.all_reduce(total := torch.ones(1, device=kind))
seen = [touched, total.item()]
"""
ENDING = """
if rank == dist.get_world_size() - 1:
    print("seen", json.dumps(seen))
dist.destroy_process_group()
"""


def run(rig, folder, body, *flags):
    """What the second of two ranks saw."""
    rig.require_peers()
    (script := folder / "script.py").write_text(PREAMBLE + body + ENDING)
    facts = json.dumps([rig.reference, rig.device_type, rig.shares_a_device])
    command = [sys.executable, "-m", "commbackend", "run", "-n", "2", *flags, script, facts]
    env = os.environ | dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo")
    job = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert job.returncode == 0, job.stderr
    return json.loads(job.stdout.partition("seen")[2].splitlines()[0])


@rigs(cpu_marks=pytest.mark.slow)
def test_wrap_brings_the_switches_and_the_trace(rig, tmp_path):
    flags = ["--wrap", "--off", "all_reduce", "--trace", tmp_path / "trace.json"]
    assert run(rig, tmp_path, TRAINING, *flags) == [rig.reference, 3 / 2, 7]
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert any("broadcast" in event["name"] for event in events)


@on_nccl
def test_wrap_reaches_the_groups_that_are_split_from_a_bound_world(rig, tmp_path):
    flags = ["--wrap", "--off", "all_reduce", "--trace", tmp_path / "trace.json"]
    assert run(rig, tmp_path, MESH, *flags) == [2, 1]


@on_nccl
def test_a_script_that_chose_gloo_touches_no_gpu_until_it_says_so(rig, tmp_path):
    assert run(rig, tmp_path, ON_GLOO) == [False, 2]
