"""Failures that only shm has: of its memory, and of handing that over."""

import os
import resource
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import commbackend as cb


def values(outcomes):
    assert not [outcome.traceback for outcome in outcomes if outcome.error]
    return [outcome.value for outcome in outcomes]


@pytest.mark.parametrize("spec", ["shm(buffer=64TiB)", "shm"])
def test_too_little_memory_raises_everywhere_with_the_sizes(processes, spec):
    def rank():
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        if spec == "shm":
            resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
        with pytest.raises(cb.BackendUnavailableError) as caught:
            cb.init(spec)
        return str(caught.value)

    for text in values(processes(rank, 2)):
        assert "rank 0 could not reserve" in text
        assert "bytes of shared memory for each of 2 ranks" in text


@pytest.mark.skipif(os.geteuid() != 0, reason="mounting a small /dev/shm needs root")
@pytest.mark.programs
def test_a_small_dev_shm_is_no_limit():
    program = """
import torch, commbackend as cb
from commbackend.testing import run_ranks
fill = lambda: cb.get_world_group().symmetric_empty(32 << 20).fill_(1).sum().item()
print(run_ranks(fill, 2, "shm"))
"""
    script = 'mount -t tmpfs -o size=64M tmpfs /dev/shm && exec "$0" -c "$1"'
    command = ["unshare", "--mount", "sh", "-c", script, sys.executable, program]
    assert subprocess.check_output(command, text=True).strip() == str([float(32 << 20)] * 2)


@pytest.mark.parametrize(
    ("fault", "kind"), [(signal.SIGINT, cb.PeerError), (signal.SIGSTOP, cb.CommTimeoutError)]
)
def test_a_rank_that_is_lost_as_it_hands_over_the_memory_is_named(processes, fault, kind):
    def rank():
        from commbackend_shm import _memory

        fetch, reserve = _memory.fetch, os.posix_fallocate

        def reserve_and_soon_fail(*arguments):
            threading.Timer(0.1, os.kill, (os.getpid(), fault)).start()
            reserve(*arguments)

        if os.environ["RANK"] == "0":
            os.posix_fallocate = reserve_and_soon_fail
        _memory.fetch = lambda *arguments: time.sleep(0.6) or fetch(*arguments)
        with pytest.raises(kind) as caught:
            cb.init("shm", timeout=2 if fault == signal.SIGSTOP else 30)
        return caught.value.ranks

    assert [list(ranks) for ranks in values(processes(rank, 2, wait_for=[1])[1:])] == [[0]]


@pytest.mark.parametrize("moment", ["during set-up", "after set-up"])
def test_killing_every_rank_leaves_nothing_behind(processes, ranks, moment):
    def rank():
        def die(*_):
            os.kill(os.getpid(), signal.SIGKILL)

        if moment == "during set-up":
            os.posix_fallocate = die  # by now the memory and its socket exist
        cb.init("shm", timeout=1)
        cb.barrier()
        die()

    files = set(Path("/dev/shm").iterdir())
    assert processes(rank, 2)[0].exit_code == -signal.SIGKILL
    assert set(Path("/dev/shm").iterdir()) <= files
    assert ranks(lambda world: world.barrier() or world.size, 2, "shm") == [2, 2]
