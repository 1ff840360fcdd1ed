"""`run_ranks` gives results or the first cause, and leaves no process behind."""

import importlib
import os
import signal
import subprocess
import sys
import threading
import time
import unittest
import weakref
from pathlib import Path

import pytest
import torch

import commbackend as cb
from commbackend._base.store import poll
from commbackend.testing import run_ranks


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def scaled_sum(scale):
    total = torch.tensor([cb.get_rank() + 1.0]) * scale
    cb.all_reduce(total)
    return cb.get_rank(), total.item()


def test_results_come_back_by_rank():
    assert run_ranks(scaled_sum, 3, "gloo", args=(10,)) == [(0, 60), (1, 60), (2, 60)]


def test_a_closure_returns_tensors_of_any_dtype_and_size():
    values = [torch.arange(2**20), torch.ones(2, 3).to(torch.float8_e5m2).t()]
    (result,) = run_ranks(lambda: values, 1, "gloo")
    torch.testing.assert_close(result, values, rtol=0, atol=0, check_stride=True)


def test_ranks_take_on_the_callers_current_state(monkeypatch, tmp_path, capfd):
    run_ranks(int, 1, "gloo")  # the server is up before anything changes
    (tmp_path / "late_module.py").write_text("ANSWER = 42")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LATE_VARIABLE", "set")

    def state():
        import late_module

        print("printed by a rank")
        variables = [os.environ[name] for name in ("LATE_VARIABLE", "LOCAL_RANK", "WORLD_SIZE")]
        return late_module.ANSWER, Path.cwd(), variables, torch.get_num_threads()

    expected = [(42, tmp_path, ["set", rank, "2"], 1) for rank in "01"]
    assert run_ranks(state, 2, "gloo") == expected
    assert capfd.readouterr().out.count("printed by a rank") == 2


def test_ranks_draw_different_random_numbers():
    assert len(set(run_ranks(lambda: torch.rand(1, dtype=torch.float64).item(), 2, "gloo"))) == 2


def test_the_first_cause_is_raised_and_not_its_echo(backend):
    def fail_on_the_last_rank():
        if cb.get_rank() == 2:
            cb.abort()
            time.sleep(0.2)
            raise KeyError("the real cause")
        cb.barrier()

    with pytest.raises(cb.PeerError, match="rank 2 raised KeyError") as caught:
        run_ranks(fail_on_the_last_rank, 3, backend)
    assert "in fail_on_the_last_rank" in str(caught.value)
    assert caught.value.ranks == (2,)
    assert caught.value.__cause__.args == ("the real cause",)


def test_a_comm_error_keeps_its_type():
    with pytest.raises(cb.ConfigError, match="Did you mean 'gloo'"):
        run_ranks(lambda: cb.new_group(backend="glo"), 2, "gloo")


def test_a_crash_names_the_rank_and_the_signal():
    def crash():
        if cb.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGSEGV)
        cb.barrier()

    with pytest.raises(cb.PeerError, match=r"(?s)rank 1 was killed by SIGSEGV.* in crash"):
        run_ranks(crash, 2, "gloo")


def test_a_timeout_shows_where_the_rank_is():
    def dawdle():
        time.sleep(60)

    with pytest.raises(cb.CommTimeoutError, match=r"(?s)rank 0 did not finish within 2 s.*dawdle"):
        run_ranks(dawdle, 1, "gloo", timeout="2s")


def test_what_cannot_be_pickled_is_explained():
    lock = threading.Lock()

    def raise_a_lock():
        raise ValueError(threading.Lock())

    with pytest.raises(TypeError, match="must be picklable"):
        run_ranks(lambda: lock, 1, "gloo")
    with pytest.raises(cb.PeerError, match="cannot pickle"):
        run_ranks(lambda: threading.Lock(), 1, "gloo")
    with pytest.raises(cb.PeerError, match="ValueError: <unlocked"):
        run_ranks(raise_a_lock, 1, "gloo")


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"world_size": 0}, ValueError, "from 1 to 256"),
        ({"world_size": 10**6}, ValueError, "from 1 to 256"),
        ({"world_size": "2"}, TypeError, "integer"),
        ({"fn": None}, TypeError, "must be a function"),
        ({"args": "text"}, TypeError, "must be a tuple"),
        ({"backend": "glooo"}, cb.ConfigError, "Did you mean 'gloo'"),
    ],
)
def test_bad_arguments_are_refused(arguments, kind, message):
    with pytest.raises(kind, match=message):
        run_ranks(**{"fn": int, "world_size": 2, **arguments})


def test_each_outcome_is_reported_without_raising(processes):
    def end_by_rank():
        rank = int(os.environ["RANK"])
        if rank == 1:
            raise KeyError("missing")
        if rank > 1:
            os.kill(os.getpid(), signal.SIGKILL if rank == 2 else signal.SIGSTOP)
        return cb.is_initialized()

    returned, raised, killed, stopped = processes(end_by_rank, 4, wait_for=[0, 1, 2])
    assert (returned.returned, returned.value, returned.exit_code) == (True, False, 0)
    assert (type(raised.error), raised.exit_code) == (KeyError, 1)
    assert killed.signal == signal.SIGKILL
    assert stopped.exit_code is None


def test_a_ranks_own_children_end_with_it():
    (child,) = run_ranks(lambda: subprocess.Popen(["sleep", "60"]).pid, 1, "gloo")
    assert poll(lambda: not is_alive(child), 5)


SCRIPT = """
import os, signal, time
from commbackend.testing import run_ranks

signal.signal(signal.SIGINT, signal.default_int_handler)

def hang():
    os.write(1, b"%d\\n" % os.getpid())
    time.sleep(60)

try:
    run_ranks(hang, 2, "gloo")
except KeyboardInterrupt:
    print("interrupted", flush=True)
run_ranks(hang, 2, "gloo")
"""


@pytest.mark.programs
def test_ranks_end_when_a_script_is_interrupted_or_killed():
    """The script has no main guard, and no file."""
    command = [sys.executable, "-c", SCRIPT]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as script:
        try:
            pids = [int(script.stdout.readline()) for _ in range(2)]
            script.send_signal(signal.SIGINT)
            assert script.stdout.readline() == "interrupted\n"
            assert not any(map(is_alive, pids))
            pids = [int(script.stdout.readline()) for _ in range(2)]
        finally:
            script.kill()
    assert poll(lambda: not any(map(is_alive, pids)), 5)


def test_a_function_can_refer_to_torchs_config_modules():
    config = importlib.import_module("torch.distributed.config")
    assert run_ranks(lambda: config.__name__, 1) == ["torch.distributed.config"]


def test_a_skip_on_one_rank_skips_the_test():
    def rank():
        if cb.get_rank() == 1:
            pytest.skip("no such hardware")
        cb.barrier()

    with pytest.raises(unittest.SkipTest, match="no such hardware"):
        run_ranks(rank, 2, "shm")


def test_a_skip_hides_no_failure():
    def rank():
        (pytest.fail if cb.get_rank() else pytest.skip)("the reason")

    with pytest.raises(cb.PeerError, match=r"(?s)rank 1 raised AssertionError.*the reason"):
        run_ranks(rank, 2, "shm")


def test_a_ranks_own_finalizers_run_at_its_exit(tmp_path):
    def rank():
        weakref.finalize(torch, (tmp_path / "finalized").touch)

    run_ranks(rank, 1)
    assert (tmp_path / "finalized").exists()
