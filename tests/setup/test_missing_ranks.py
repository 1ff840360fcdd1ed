"""A set-up waits for a slow rank, and when time runs out it names the one that is missing."""

import logging
import os
import socket
import time
from datetime import timedelta

import pytest
import torch.distributed as dist
from store_backend import Minimal

import commbackend as cb
from commbackend._group import liveness


def hosted_by_rank_0():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return {"TORCHELASTIC_USE_AGENT_STORE": "False", "MASTER_PORT": str(probe.getsockname()[1])}


def assert_timed_out_on(missing, outcomes):
    for outcome in outcomes:
        assert isinstance(outcome.error, cb.CommTimeoutError), outcome.traceback
        assert outcome.error.ranks == (missing,)
        assert f"rank {missing} did not join" in str(outcome.error)


def test_init_where_rank_0_gives_up_first_and_takes_the_store_with_it(processes):
    def rank():
        if (r := int(os.environ["RANK"])) < 2:
            cb.init(timeout=60 if r else 4)

    assert_timed_out_on(2, processes(rank, 3, env=hosted_by_rank_0())[:2])


def test_init_without_rank_0_and_its_store(processes):
    def rank():
        if os.environ["RANK"] == "1":
            cb.init(timeout=0.1)

    error = processes(rank, 2, env=hosted_by_rank_0())[1].error
    assert (type(error), error.ranks) == (cb.CommTimeoutError, (0,))
    assert "the store of rank 0" in str(error)


@pytest.mark.parametrize(("spec", "api"), [("shm", cb), ("gloo", cb), ("hybrid", dist)])
def test_new_group_where_rank_0_gives_up_first(processes, spec, api):
    def rank():
        r = cb.init(spec).rank
        if r == 2:
            time.sleep(60)
        api.new_group(timeout=timedelta(seconds=60 if r else 1))

    assert_timed_out_on(2, processes(rank, 3, env=hosted_by_rank_0(), wait_for=[0, 1])[:2])


class StallsWhenRebuilt(Minimal):
    def do_connect(self):
        if os.environ["RANK"] == "2" and self.size == 2:
            time.sleep(60)
        super().do_connect()


@pytest.mark.parametrize("spec", ["shm", "gloo", "hybrid", "stalls"])
def test_shrink_names_the_rank_that_it_leaves_out(processes, spec):
    def rank():
        cb.register_backend("stalls", StallsWhenRebuilt)
        logged = []
        logging.getLogger("commbackend").addFilter(lambda line: logged.append(line.getMessage()))
        world = cb.init(spec, timeout=3 if spec == "stalls" else 60)
        if world.rank == 0:
            os._exit(1)
        if world.rank == 2 and spec != "stalls":
            time.sleep(60)
        return cb.shrink(timeout=3 if spec == "stalls" else 1).size, logged

    outcome = processes(rank, 3, wait_for=[1])[1]
    assert outcome.returned, outcome.traceback
    size, (line,) = outcome.value
    assert size == 1
    assert "leaves out rank 2, which did not join" in line


@pytest.mark.parametrize("spec", ["shm", "gloo", "hybrid"])
def test_a_slow_rank_on_a_clone_of_this_machine_is_waited_for(processes, spec):
    """Both have one boot id, but neither finds the other's process under its number."""

    def rank():
        r, real_start_time = int(os.environ["RANK"]), liveness._start_time
        own = (1 << 22) + 1 + r  # above the largest number that Linux gives a process
        liveness.this_process = lambda: ("one boot id", own)
        liveness._start_time = lambda pid: 1000 if pid == own else real_start_time(pid)
        cb.init(spec)
        time.sleep(0.6 * r)
        return cb.new_group().size

    assert [o.value or o.traceback for o in processes(rank, 2)] == [2, 2]
