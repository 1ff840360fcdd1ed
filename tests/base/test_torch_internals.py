"""No private name of torch's is needed to import the package, and a missing one is named."""

import json
import os
import subprocess
import sys

import pytest

from commbackend._base import torch_internals

# Each name is hidden in a forked child, so that all of them share one import of torch.
SCRIPT = """
import gc, json, os, pkgutil, sys, warnings
import torch, torch.distributed

def all_reduce_without(name):
    def resolve_name(path, original=pkgutil.resolve_name):
        if path.replace(":", ".") == name:
            raise AttributeError(path)
        return original(path)

    pkgutil.resolve_name = resolve_name
    import commbackend as cb, commbackend.nested
    assert not commbackend._base.torch_internals.USES[name].in_use
    try:
        cb.init("shm")
        cb.all_reduce(x := torch.ones(4))
        cb.all_reduce(x[::2], async_op=True).wait()
        torch.distributed.all_reduce(x)
    except cb.UnsupportedError as error:
        assert f"torch {torch.__version__} lacks {name}" in str(error)
        return "raises"
    assert x.tolist() == [1] * 4
    return "works"

gc.freeze()
for name in sys.argv[1:]:
    if not (child := os.fork()):
        try:
            outcome = all_reduce_without(name)
        except BaseException as error:
            outcome = repr(error)
        print(json.dumps([name, outcome]), flush=True)
        os._exit(0)
    os.waitpid(child, 0)
"""


@pytest.mark.programs
def test_each_private_name_can_be_missing():
    names = [name for name in torch_internals.USES if name.startswith("torch.")]
    lines = subprocess.check_output([sys.executable, "-c", SCRIPT, *names], text=True).splitlines()
    outcomes = dict(map(json.loads, lines))
    assert [*outcomes] == names
    assert {name: each for name, each in outcomes.items() if each not in ("works", "raises")} == {}
    dynamos = [outcomes[name] for name in names if "_dynamo" in name or "effects" in name]
    assert dynamos == ["works"] * 5


@pytest.mark.programs
@pytest.mark.parametrize(("variable", "release"), [(" Yes ", "2.16.0"), ("", "9.0.0")])
def test_what_serves_only_speed_is_off_on_request_and_on_an_untested_torch(variable, release):
    code = f"import torch; torch.__version__ = {release!r}\n"
    code += "from commbackend._cli import main; main(['info'])"
    environment = os.environ | {"COMMBACKEND_PLAIN_TORCH": variable}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    rows = [line.split()[-2:] for line in printed.splitlines() if line.endswith(" speed")]
    assert len(rows) >= 4
    assert all(row == ["no", "speed"] for row in rows)


def test_the_newest_tested_torch_has_every_name():
    if torch_internals._RELEASE != torch_internals.NEWEST_TESTED:
        pytest.skip("another release may lack some")
    needed = {name: use for name, use in torch_internals.USES.items() if not use.only_for_speed}
    assert [name for name, use in needed.items() if not use.in_use] == []
