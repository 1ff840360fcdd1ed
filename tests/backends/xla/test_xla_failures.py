"""Mistakes, each of which XLA alone would answer with a hang, an abort or a wrong number."""

import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from xla_replicas import KNOWN_CRASH, environment, on_replicas, outcomes

import commbackend as cb
from commbackend._setup.registry import backend_class

pytestmark = pytest.mark.xla


def ones(count):
    return torch.ones(count, device="xla")


def other_size(group):
    group.all_reduce(ones(4 + 2 * group.rank))


def other_op(group):
    group.broadcast(ones(1), 0) if group.rank else group.all_reduce(ones(1))


def other_root(group):
    group.broadcast(ones(1), group.rank)


def other_splits(group):
    group.all_to_all([ones(1), ones(1 + (group.rank == 0))], [ones(1), ones(1)])


def switch_on_one_rank(group):
    group.all_reduce_comm_off(group.rank == 1)
    group.all_reduce(ones(1))
    group.all_reduce_comm_off(False)
    group.all_reduce(ones(1))


def aborted(group):
    group.abort() if group.rank else None
    group.all_reduce(ones(1))


MISTAKES = {
    other_size: (cb.MismatchError, r"rank 0: .*4 elements\)\n  rank 1: .*6 elements"),
    other_op: (cb.MismatchError, r"rank 0: call 1, all_reduce.*\n  rank 1: call 1, broadcast"),
    other_root: (cb.MismatchError, r"root 0\)\n.*root 1\)"),
    other_splits: (cb.MismatchError, "rank 1 sends 1 elements to rank 0, which expects 2"),
    switch_on_one_rank: (cb.MismatchError, "rank 1 has skipped calls that were switched off"),
    aborted: (cb.PeerError, "rank 1 called abort"),
}


def error_of(fn, *args):
    with pytest.raises(cb.CommError) as caught:
        fn(*args)
    return caught.value


def test_every_rank_raises_the_cause():
    def make_mistakes(world):
        return [error_of(mistake, world.new_group()) for mistake in MISTAKES]

    for errors in on_replicas(make_mistakes, 2):
        for error, (kind, pattern) in zip(errors, MISTAKES.values(), strict=True):
            assert type(error) is kind
            assert re.search(pattern, str(error))


GAVE_UP = threading.Event()


def arrive_late(world):
    group = world.new_group(timeout=2)
    if world.rank == 1:
        GAVE_UP.wait()
    error = error_of(group.all_reduce, ones(1))
    GAVE_UP.set()
    return type(error), error.ranks


def test_a_late_rank_is_named_and_does_not_launch_alone():
    assert on_replicas(arrive_late, 2) == [(cb.CommTimeoutError, (1,))] * 2


@pytest.mark.parametrize(("crashes", "text"), [(True, "out of data"), (False, "which left")])
def test_a_replica_whose_thread_ends(crashes, text):
    def replica(rank):
        cb.init("xla")
        if rank == 0:
            cb.all_reduce(ones(1))
        elif crashes:
            raise ValueError("out of data")

    error = outcomes(replica, 2, timeout=100)[0]
    assert isinstance(error, cb.PeerError)
    assert error.ranks == (1,)
    assert text in str(error)


def test_auto_does_not_make_each_replica_a_world_of_one():
    for error in outcomes(lambda rank: cb.init(), 2):
        assert isinstance(error, cb.ConfigError)
        assert "call init('xla')" in str(error)


def test_auto_leaves_xla_alone_in_other_jobs(ranks):
    assert ranks(lambda world: "torch_xla" in sys.modules, 2, "auto") == [False, False]
    assert backend_class("xla").unavailable_reason() is None


def test_too_few_threads_for_the_replicas():
    for error in outcomes(lambda rank: cb.init("xla"), 2, XLA_THREAD_POOL_SIZE="1"):
        assert isinstance(error, cb.BackendUnavailableError)
        assert "XLA_THREAD_POOL_SIZE=2" in str(error)


@pytest.mark.parametrize("launcher", [{}, {"TORCHELASTIC_RUN_ID": "job"}], ids=["srun", "torchrun"])
def test_processes_that_would_each_be_a_world_of_one(processes, launcher):
    for outcome in processes(lambda: cb.init("xla"), 2, env=environment(1) | launcher):
        assert isinstance(outcome.error, cb.BackendUnavailableError)
        assert "each would reduce alone" in str(outcome.error)


def test_one_process_without_a_launcher(processes):
    def alone():
        import torch_xla  # noqa: F401

        world = cb.init("xla")
        world.all_gather_single(whole := ones(2), ones(2) + 1)
        return world.size, whole.tolist()

    assert processes(alone, 1, env=environment(1))[0].value == (1, [2, 2])


def test_the_manuals_script(tmp_path, monkeypatch):
    manual = (Path(__file__).parents[3] / "docs" / "xla.md").read_text()
    (script := tmp_path / "train.py").write_text(re.search(r"```py\n(.*?)```", manual, re.S)[1])
    for name, value in environment(4).items():
        monkeypatch.setenv(name, value)
    for _ in range(3):
        run = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=200)
        if KNOWN_CRASH not in run.stderr:
            break
    assert (run.returncode, run.stdout) == (0, "[2.5, 2.5]\n"), run.stderr
