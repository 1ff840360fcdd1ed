"""`commbackend run`, with scripts that have never heard of us."""

import json
import os
import signal
import socket
import sys

import pytest

from commbackend._cli import main

ACCELERATE_SCRIPT = """
import json, os, sys
import torch
assert "commbackend._runtime" not in sys.modules  # torch has loaded only our hook
from accelerate import Accelerator

def train(model, data, backward):
    for _ in range(3):
        model.zero_grad()
        backward(model(data).square().mean())
        for parameter in model.parameters():
            parameter.data -= 0.1 * parameter.grad
    return next(model.parameters()).detach()

def make():
    torch.manual_seed(0)
    return torch.nn.Linear(3, 2)

accelerator = Accelerator(cpu=True)
rank, data = accelerator.process_index, torch.arange(12.0).view(4, 3) / 10
weight = train(accelerator.prepare(make()), data.chunk(2)[rank], accelerator.backward)
torch.testing.assert_close(weight, train(make(), data, torch.Tensor.backward))
side_group = torch.distributed.new_group(backend="gloo")
torch.distributed.reduce(unsent := torch.tensor(1), 0, group=side_group)
facts = [torch.distributed.get_backend(), accelerator.gather(torch.tensor([rank])).tolist()]
if rank == 0:
    print(json.dumps([*facts, unsent.item(), sys.argv[1:]]))
accelerator.wait_for_everyone()
if rank == 1:
    sys.exit(7)
accelerator.wait_for_everyone()
"""

WAITING_SCRIPT = """
import os, time
import torch.distributed as dist
dist.init_process_group()
os.write(1, f"{os.getpid()}\\n".encode())
time.sleep(600) if dist.get_rank() else dist.barrier()
"""


@pytest.mark.programs
def test_an_accelerate_script_runs_unmodified_and_gives_its_status(start):
    arguments = ["--", "-n", "5", "--m", "3", "--log", "x", "--debug", "two words"]
    job = start(
        ACCELERATE_SCRIPT, "-n", "2", "--backend", "shm", "--off", "Reduce", arguments=arguments
    )
    output, errors = job.communicate()
    assert job.returncode == 7, errors
    assert json.loads(output) == ["commbackend", [0, 1], 1, arguments]
    assert errors.count("gets commbackend on shm") == 1
    assert "rank 1 exited with status 7" in errors


@pytest.mark.programs
def test_ctrl_c_leaves_no_process(start):
    job = start(WAITING_SCRIPT, "-n", "2")
    ranks = [int(job.stdout.readline()) for _ in range(2)]
    job.send_signal(signal.SIGINT)
    assert "asks for no backend" in job.communicate(timeout=20)[1]
    assert job.returncode == 130
    assert not any(os.path.exists(f"/proc/{pid}") for pid in ranks)


@pytest.mark.slow
def test_several_launchers_make_one_job(start):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    script = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.all_reduce(x := torch.tensor(dist.get_rank() + 1))
        print(dist.get_backend(), x.item())
    """
    flags = ["-n1", "--nnodes=2", "--master_addr", "127.0.0.1", f"--master-port={port}"]
    variables = {"NPROC_PER_NODE": 1, "NNODES": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    variables = {f"PET_{name}": str(value) for name, value in variables.items()}
    jobs = [start(script, *flags, "--node-rank=0"), start(script, **variables, PET_NODE_RANK="1")]
    assert [job.communicate(timeout=120)[0] for job in jobs] == ["commbackend 3\n"] * 2


@pytest.mark.parametrize(
    ("flags", "variables", "expected"),
    [
        ("-n 2", {}, {"nproc_per_node": "2", "rdzv_backend": "static"}),
        ("-n2 --back shm --deb --nnode=1 --no_python --", {}, {"no_python": True}),
        ("-mn 2 --tee 3", {}, {"module": True, "tee": "3"}),
        ("-n 2", {"NNODES": "4", "MASTER_ADDR": "first"}, {"nnodes": "4", "master_port": 29500}),
        ("--nnodes 3 --node-rank 1", {"NNODES": "4", "NPROC_PER_NODE": "cpu"}, {"nnodes": "3"}),
        ("-n1 --rdzv-backend c10d --rdzv-endpoint localhost:1", {}, {"rdzv_backend": "static"}),
        (
            "-n1 --rdzv-backend c10d --rdzv-endpoint /a/file --rdzv-conf store_type=file",
            {},
            {"rdzv_backend": "c10d", "rdzv_endpoint": "/a/file"},
        ),
        ("", {"NPROC_PER_NODE": "cpu"}, {"nproc_per_node": "cpu"}),
    ],
)
def test_what_torchrun_is_given(monkeypatch, flags, variables, expected):
    given, arguments = {}, ["--m", "3", "--log", "x", "--", "-h", "--version", "-n"]
    monkeypatch.setattr("torch.distributed.run.run", lambda settings: given.update(vars(settings)))
    pets = {f"PET_{name}": value for name, value in variables.items()}
    monkeypatch.setattr(os, "environ", {**os.environ, **pets})
    assert main(["run", *flags.split(), sys.executable, *arguments]) == 0
    assert (given["training_script"], given["training_script_args"]) == (sys.executable, arguments)
    assert {name: given[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["-n", "0", __file__], "above zero"),
        (["-n", "2", "--backend", "smh", __file__], "Did you mean 'shm'"),
        (["-n", "2", "--off", "all_reduc", __file__], "Did you mean 'all_reduce'"),
        (["-n", "2", "--trace", f"{__file__}/trace.json", __file__], "cannot write"),
        (["-n", "2", "--nnodes", "x", __file__], "--nnodes: 'x' is not a whole number"),
        (["-n", "2", "--nnodes", "3:2", __file__], "a range such as 2:4"),
        (["-n", "2", "--node-rank", "1", __file__], "a larger --nnodes"),
        (["-n", "2", "--max-restarts=-1", __file__], "--max-restarts"),
        (["-n", "2", "--master-port", "70000", __file__], "not a port number"),
        (["-n", "2", "--monitor-interval", "0", __file__], "above zero"),
        (["-n", "2", "--rdzv-endpoint", "localhost:x", __file__], "--rdzv-endpoint"),
        (["-n", "2", "--tee", "x", __file__], "--tee"),
        ([__file__, "-n", "2"], "required: -n"),
        (["-n", "2", "--replace", "-1", __file__], "not a whole number"),
        (["-n", "1", "--replace", "1", __file__], "two ranks or more"),
        (["-n", "2", "--replace", "1", "--wrap", __file__], "cannot go with --wrap"),
        (["-n", "2", "--replace", "1", "--max-restarts", "1", __file__], "choose one"),
        (["-n", "2", "--replace", "1", "--nnodes", "1:2", __file__], "a fixed number of hosts"),
        (["-n", "2", "missing.py"], "no script 'missing.py'"),
    ],
)
def test_mistakes_are_refused_before_any_rank_starts(words, message, capsys):
    before = dict(os.environ)
    assert main(["run", *words]) == 2
    assert message in capsys.readouterr().err
    assert os.environ == before
