"""What this machine and this installation are."""

import os
import platform
import re
from pathlib import Path
from typing import Any

import torch

from .. import __version__


def versions() -> dict[str, str]:
    return {
        "commbackend": __version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
    }


def hardware() -> dict[str, Any]:
    model = re.search(r"^model name\s*:\s*(.+)", _read("/proc/cpuinfo"), re.MULTILINE)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return {
        "cpu": model[1] if model else platform.machine(),
        "cores": cores,
        "memory_bytes": memory_bytes(),
        "system": platform.platform(),
    }


def memory_bytes() -> int:
    """The machine's memory, or the container's limit where that is less."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = map(
        _read, ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
    )
    return min([physical, *(int(limit) for limit in limits if limit.isdecimal())])


def size_text(size: float) -> str:
    """'512 B', '1.5 MiB'."""
    units = ("B", "KiB", "MiB", "GiB", "TiB")
    power = sum(size >= 1024**step for step in range(1, len(units)))
    return f"{round(size / 1024**power, 1):g} {units[power]}"


def _read(path: str) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""
