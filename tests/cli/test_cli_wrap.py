"""`commbackend run --wrap`, on torch's own Gloo, and what a script that names Gloo gets."""

import json
import os
import subprocess
import sys

import bound_device
import pytest

from commbackend._hook.takeover import replacement

SCRIPT = """
import json, sys, torch, torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

def train(wrap):
    torch.manual_seed(0)
    model = wrap(torch.nn.Linear(4, 4))
    model(torch.arange(4.0) * (dist.get_rank() + 1)).square().sum().backward()
    gradient = next(model.parameters()).grad
    return getattr(gradient, "to_local", lambda: gradient)().tolist()

dist.init_process_group(sys.argv[1])
pair, mesh = dist.new_group([0, 1]), init_device_mesh("cpu", (2,))
seen = {"backend": type(pair._get_backend(torch.device("cpu"))).__name__}
seen["ddp"] = train(torch.nn.parallel.DistributedDataParallel)
seen["fsdp2"] = train(lambda model: fully_shard(model, mesh=mesh))
seen["alone"] = train(lambda model: model)
note = torch.tensor([7 * dist.get_rank()])
dist.send(note, 0, pair) if dist.get_rank() else dist.recv(note, 1, pair)
seen["note"] = note.item()
dist.all_gather_object(everyone := [None, None], seen)
if "mistake" in sys.argv:
    try:
        dist.broadcast(torch.ones(2 + dist.get_rank()), 0, pair)
    except Exception as error:
        everyone[0]["error"] = str(error)
if dist.get_rank() == 0:
    print(json.dumps(everyone))
dist.destroy_process_group()
"""


def run(tmp_path, launcher, *arguments, text=SCRIPT, ranks=2):
    (script := tmp_path / "train.py").write_text(text)
    command = [sys.executable, "-m", *launcher, f"--nproc-per-node={ranks}", script, *arguments]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    env["PYTHONPATH"] = os.path.dirname(bound_device.__file__)
    job = subprocess.run(command, env=env, capture_output=True, text=True, timeout=200)
    assert job.returncode == 0, job.stderr
    return json.loads(job.stdout.splitlines()[-1]), job.stderr  # torch 2.9's Gloo prints too


@pytest.mark.programs
def test_a_job_on_gloo_gains_the_switches_the_trace_and_the_checks(tmp_path):
    flags = ["--wrap", "--off", "all_reduce", "--debug", "--trace", tmp_path / "trace.json"]
    ranks, _ = run(tmp_path, ["commbackend", "run", *flags], "gloo", "mistake")
    for rank, seen in enumerate(ranks):
        assert (seen["backend"], seen["note"]) == ("ProcessGroupGloo", 7)
        assert seen["ddp"] == [[value / 2 for value in row] for row in seen["alone"]]
        rows = zip(*(each["alone"][2 * rank] for each in ranks), strict=True)
        assert seen["fsdp2"][0] == pytest.approx([sum(row) / 2 for row in rows])
    assert "differs between ranks in shape" in ranks[0]["error"]
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = " ".join(event["name"] for event in events)
    assert all(name in names for name in ("all_reduce", "reduce_scatter", "send", "recv"))


MESH_SCRIPT = """
import json, torch, torch.distributed as dist, commbackend as cb
from bound_device import DEVICE, as_with_a_gpu
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

with as_with_a_gpu():
    dist.init_process_group("gloo", device_id=DEVICE)
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))

def ones():
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4, bias=False) for _ in range(2)))
    for layer in model:
        torch.nn.init.ones_(layer.weight)
    return model

def step(model):
    model.zero_grad()
    (output := model(torch.full((1, 4), mesh["dp"].get_local_rank() + 1.0))).sum().backward()
    gradient = next(model.parameters()).grad
    return [output[0, 0].item(), getattr(gradient, "to_local", lambda: gradient)()[0, 0].item()]

replicated = torch.nn.parallel.DistributedDataParallel(ones())
sharded = parallelize_module(ones(), mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
fully_shard(sharded, mesh=mesh["dp"])
seen = {"ddp": step(replicated), "fsdp2 and tp": step(sharded)}
if dist.get_rank() == 0:
    print(json.dumps(seen))
dist.destroy_process_group()
"""


@pytest.mark.programs
def test_the_switches_and_the_trace_reach_the_groups_that_a_mesh_splits(tmp_path):
    flags = ["--wrap", "--off", "all_reduce", "--trace", tmp_path / "trace.json"]
    seen, _ = run(tmp_path, ["commbackend", "run", *flags], text=MESH_SCRIPT, ranks=4)
    # With all_reduce on, the output is 16 and the gradient 6. DDP is left with a quarter of its own
    # gradient, and tensor parallelism with half of the output. FSDP2's calls still run.
    assert seen == {"ddp": [16, 1], "fsdp2 and tp": [8, 6]}
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    for name in ("all_reduce", "all_gather", "reduce_scatter"):
        assert len({event["pid"] for event in events if name in event["name"]}) == 4


@pytest.mark.slow
def test_a_receive_that_is_off_leaves_zeros(tmp_path):
    text = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
x = torch.ones(2)
dist.send(x, 0) if dist.get_rank() else dist.recv(x, 1)
dist.all_gather_object(both := [None, None], x.tolist())
if dist.get_rank() == 0:
    print(both)
dist.destroy_process_group()
"""
    both, _ = run(tmp_path, ["commbackend", "run", "--wrap", "--off", "p2p"], text=text)
    assert both == [[0, 0], [1, 1]]


@pytest.mark.slow
def test_a_switch_reaches_a_model_that_has_already_stepped(tmp_path):
    text = """
import torch, torch.distributed as dist, commbackend as cb
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
def step():
    model.zero_grad()
    model(torch.tensor([2.0 + 4 * dist.get_rank()])).backward()
    return model.module.weight.grad.item()
seen = [step(), step()]
with cb.comm_off("all_reduce"):
    seen.append(step())
seen.append(step())
if dist.get_rank() == 0:
    print(seen)
dist.destroy_process_group()
"""
    assert run(tmp_path, ["commbackend", "run", "--wrap"], text=text)[0] == [4, 4, 1, 4]


@pytest.mark.slow
def test_alone_it_changes_no_bit(tmp_path):
    torchrun = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    plain, _ = run(tmp_path, torchrun, "gloo")
    assert run(tmp_path, ["commbackend", "run", "--wrap"], "gloo")[0] == plain


@pytest.mark.slow
def test_a_flag_that_cannot_reach_a_group_names_it(tmp_path):
    _, errors = run(tmp_path, ["commbackend", "run", "--off", "all"], "cpu:gloo,cuda:gloo")
    assert errors.count("--off cannot reach the groups on cpu:gloo,cuda:gloo; add --wrap") == 1


@pytest.mark.parametrize(
    ("asked", "spec", "has_gpus", "release", "gets"),
    [
        ("gloo", "auto", False, (2, 8), "commbackend"),
        ("gloo", "Auto(timeout=5)", True, (2, 16), "cpu:commbackend,cuda:gloo"),
        ("cpu:gloo", "auto", True, (2, 13), "cpu:gloo"),
        ("gloo", "cpu:auto", True, (2, 13), "commbackend"),
        ("undefined", "auto", True, (2, 16), "commbackend"),
        ("nccl", "auto", True, (2, 16), "nccl"),
    ],
)
def test_a_group_made_for_gloo_binds_no_gpu(asked, spec, has_gpus, release, gets):
    assert replacement(asked, spec, has_gpus, release) == gets
