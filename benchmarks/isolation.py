"""Runs another project's program where it can reach nothing but loopback, and outlive nothing."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

_NAMESPACES = "unshare --map-current-user --keep-caps --net --pid --mount-proc --kill-child"
# The shell stays as process 1, which reaps orphans and whose exit ends them.
_SET_UP = "ip link set lo up && mount -t tmpfs tmpfs /dev/shm"
_WITH_LOOPBACK = ("sh", "-c", f'{_SET_UP} && "$@"; exit', "sh")
_OFFLINE = {
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
}

TWO_RANKS = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1")


def run_isolated(
    python: Path, arguments: Sequence[object], variables: Mapping[str, str], folder: Path
) -> None:
    """Raises with the program's output if it fails."""
    path = f"{python.parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        [*_NAMESPACES.split(), *_WITH_LOOPBACK, python, *map(str, arguments)],
        env={**os.environ, "PATH": path, "OMP_NUM_THREADS": "1", **_OFFLINE, **variables},
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if done.returncode:
        raise RuntimeError(f"the program ended with status {done.returncode}:\n{done.stdout}")
