"""What this process holds of the system's resources."""

import contextlib
import ctypes
import gc
import os
import re
from collections import Counter
from pathlib import Path

import torch


def resident_mib():
    """Private and shared memory, without garbage and what malloc keeps for later."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    sizes = re.findall(r"Rss(?:Anon|Shmem):\s+(\d+) kB", Path("/proc/self/status").read_text())
    return sum(map(int, sizes)) >> 10


def holdings():
    """How many of each kind. Tensors from before a `gc.freeze()` are not counted."""
    gc.collect()
    held = Counter(tensors=sum(issubclass(type(each), torch.Tensor) for each in gc.get_objects()))
    held["threads"] = len(os.listdir("/proc/self/task"))
    held["shared mappings"] = len(re.findall(r" rw.s ", Path("/proc/self/maps").read_text()))
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # the listing's own
            held["descriptors of " + re.sub(r":?\[?\d+\]?", "", os.readlink(descriptor))] += 1
    return held
