"""torch's own tests of a backend, at 3 ranks. `-s` shows the reasons for the skips."""

import collections
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.upstream
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("config", ["shm", "ucx"])
def test_torchs_collective_tests_pass(config):
    program = Path(__file__).with_name("upstream_suite.py")
    env = os.environ | {"COMMBACKEND": config}
    fates = json.loads(subprocess.check_output([sys.executable, program], env=env))
    names = collections.defaultdict(list)
    for name, (status, reason) in fates.items():
        names[status, reason].append(name)
    passed = names.pop(("passed", ""))
    for (status, reason), group in names.items():
        print(f"{len(group)} {status}: {', '.join(group)}\n  {reason}")
    print(f"{len(passed)} passed")
    assert not [group for (status, _), group in names.items() if status == "failed"]
    assert len(passed) >= 108
