"""benchmarks/compare.py, whose TCP figures must really come from TCP."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.hosts

COMPARE = Path(__file__).parents[2] / "benchmarks" / "compare.py"
BRIEFLY = ("--peers", "gloo", "--sizes", "1M", "--rounds", "1", "--batch", "1ms")


def compare(*arguments):
    command = [sys.executable, COMPARE, *BRIEFLY, *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_ucx_meets_gloo_on_tcp(tmp_path):
    done = compare("ucx", "--json", tmp_path / "times.json")
    assert done.returncode == 0, done.stderr
    rows = json.loads((tmp_path / "times-tcp.json").read_text())["measurements"]
    assert [(row["backend"], row["wrong"]) for row in rows] == [("ucx", 0), ("Gloo", 0)]


def test_a_contender_that_avoids_tcp_is_refused():
    done = compare("hybrid(inter=gloo)")  # on one host it uses only shared memory
    assert done.returncode == 1
    assert "did not send its data over TCP" in done.stderr
