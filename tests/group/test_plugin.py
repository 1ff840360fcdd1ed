"""The example plugin, installed with pip into an environment of its own."""

import json
import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.programs

EXAMPLE = Path(__file__).parents[2] / "examples" / "plugin"
SPEC = "Sockets( buffer = 128KiB )"

# One script, since each start of the environment's Python pays for importing torch twice.
SCRIPT = f"""
import contextlib, io, json, os, sys
import torch
import torch.distributed as dist
import commbackend as cb
from commbackend._cli import main
from commbackend.testing import run_ranks
from commbackend.testing._launch import launch

def check(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        return main(["check", *arguments, "--rounds=1", "--max-bytes=16K"]), printed.getvalue()

def features():
    from commbackend import nested
    world = cb.get_world_group()
    own = lambda: torch.tensor([world.rank + 1.0])
    off, total, largest = own(), own(), own()
    with cb.comm_off("all_reduce"):
        cb.all_reduce(off)
    with cb.coalescing_manager():
        cb.all_reduce(total)
        cb.all_reduce(largest, cb.ReduceOp.MAX)
        queued = total.item()
    return dict(
        selected=[cb.get_backend(), dict(world.options)],
        off=off.item(),
        coalesced=[queued, total.item(), largest.item()],
        nested=nested.gather(dict(a=[own()]))["a"][0].tolist(),
    )

def train():
    os.environ["COMMBACKEND"] = {SPEC!r}
    dist.init_process_group("commbackend")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
    model(torch.tensor([[dist.get_rank() + 1.0]])).sum().backward()
    return [cb.get_backend(), model.module.weight.grad.item()]

def lose_a_rank():
    cb.init("sockets", timeout=20)
    if cb.get_rank() == 1:
        os._exit(0)
    cb.barrier()

json.dump(dict(
    check=check({SPEC!r}, "-n", "3", "--dtypes", "float32,bfloat16,bool"),
    faulty=check("faulty", "--ops", "broadcast,barrier", "--dtypes", "int32"),
    features=run_ranks(features, 2, {SPEC!r}),
    ddp=[outcome.value or outcome.traceback for outcome in launch(train, 2)],
    lost=repr(launch(lose_a_rank, 2)[0].error),
), sys.stdout)
"""


def replace_in(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    home = folder / "environment"
    venv.create(home)
    python = home / "bin" / "python"
    # It borrows torch and commbackend, which saves a large download.
    site = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": str(home)}))
    borrowed = sysconfig.get_path("purelib")
    (site / "borrowed.pth").write_text(f"import site; site.addsitedir({borrowed!r})\n")

    sound, faulty = (shutil.copytree(EXAMPLE, folder / name) for name in ("sound", "faulty"))
    replace_in(faulty / "pyproject.toml", "sockets", "faulty")
    source = (faulty / "commbackend_sockets.py").rename(faulty / "commbackend_faulty.py")
    replace_in(source, "data, len(data)))", "data, max(len(data) - 1, 0)))")  # drops the last byte
    pip = [python, "-m", "pip", "install", "--quiet", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, sound, faulty], check=True)

    printed = subprocess.check_output([python, "-c", SCRIPT], cwd=folder, timeout=200)
    return json.loads(printed)


def test_it_is_under_100_lines():
    assert sum(len(path.read_text().splitlines()) for path in EXAMPLE.glob("*.py")) < 100


def test_it_passes_the_check(results):
    status, table = results["check"]
    assert status == 0, table
    rows = {line.split()[0]: line.split()[1:] for line in table.splitlines() if line}
    assert rows["op"] == ["f32", "bf16", "bool"]
    assert rows["all_reduce"] == rows["all_to_all_uneven"] == ["ok"] * 3
    assert "any_source is unsupported: each peer has a socket of its own" in table


def test_a_planted_fault_fails_the_check(results):
    status, table = results["faulty"]
    assert status == 1
    assert ["broadcast", "FAIL"] in [line.split() for line in table.splitlines()]
    assert "broadcast on int32: rank " in table


def test_it_has_options_switches_coalescing_and_nested_helpers(results):
    assert results["features"] == [
        {
            "selected": ["sockets", {"buffer": 131072}],
            "off": own,
            "coalesced": [own, 3, 2],
            "nested": [1, 2],
        }
        for own in (1, 2)
    ]


def test_it_runs_ddp(results):
    assert results["ddp"] == [["sockets", 1.5]] * 2


def test_a_lost_rank_is_named(results):
    assert results["lost"].startswith("PeerError")
    assert "lost rank 1" in results["lost"]
