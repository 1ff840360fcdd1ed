import os
import subprocess
import sys
import textwrap

import pytest


@pytest.fixture
def start(tmp_path):
    """`start(script, *flags)` gives a running `commbackend run`."""
    started = []

    def start(script, *flags, arguments=(), **variables):
        path = tmp_path / f"script{len(started)}.py"
        path.write_text(textwrap.dedent(script))
        command = [sys.executable, "-m", "commbackend", "run", *flags, path, *arguments]
        env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"} | variables
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen(command, env=env, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.terminate()
        process.wait()
