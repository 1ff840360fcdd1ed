"""Jobs on several hosts, which are network namespaces. Without root these tests fail."""

import hashlib
import os
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import commbackend as cb
from commbackend.testing import check_group

sys.path.append(str(Path(__file__).parents[3] / "benchmarks"))
from hosts import GLOO, Method, run_job
from namespaces import make_hosts

pytestmark = pytest.mark.hosts

TWO_AND_TWO = [0, 0, 1, 1]
# An error waits a few seconds for the notes in the store, when that is silent.
DIAGNOSIS_SECONDS = 5


@pytest.fixture
def on_hosts(processes):
    """`on_hosts(layout, fn)` gives each rank's `Outcome` of `fn(hosts)`, on host `layout[rank]`."""

    def run(layout, fn, **options):
        def enter(hosts):
            hosts.enter(layout)
            return fn(hosts)

        with make_hosts(max(layout) + 1) as hosts:
            return processes(enter, len(layout), hosts, **{"timeout": 200, **options})

    return run


@pytest.mark.parametrize(
    ("layout", "choices"),
    [
        (TWO_AND_TWO, {}),
        ([1, 0, 1, 1], {"dtypes": ["float32", "int8"], "max_bytes": "6M"}),
        ([0, 1, 2, 0], {"dtypes": ["float32"], "max_bytes": "256K"}),
    ],
    ids=["2+2", "1+3", "2+1+1"],
)
def test_conformance(on_hosts, layout, choices):
    choices = {"rounds": 1, "max_bytes": "256K", **choices}
    first, *_ = on_hosts(layout, lambda _: check_group(cb.init(timeout=30), **choices))
    assert first.returned, first.traceback or first.stacks
    assert first.value.backend == "hybrid"
    assert first.value.passed, first.value


def test_auto_works_and_shm_by_name_raises(on_hosts):
    def choose(hosts):
        world = cb.init(timeout=30)
        total = torch.tensor([world.rank + 1])
        world.all_reduce(total)
        within = world.new_group([0, 2] if world.rank % 2 == 0 else [1, 3])
        across = world.new_group([0, 1] if world.rank < 2 else [2, 3])
        with pytest.raises(cb.BackendUnavailableError, match=r"rank 1 .*use 'auto'"):
            world.new_group(backend="shm")
        world.barrier()
        return total.item(), [group.get_backend() for group in (world, within, across)]

    outcomes = on_hosts([0, 1, 0, 1], choose)
    assert [each.value or each.traceback for each in outcomes] == [
        (10, ["hybrid", "shm", "hybrid"])
    ] * 4


def test_a_large_all_reduce_sends_at_most_70_percent_of_gloos_bytes():
    def sent(spec):
        once = Method(warmup=0, batches=1, iterations=1)
        return run_job(TWO_AND_TWO, spec, [("all_reduce", 16 << 20)], once)[0].sent

    assert 2 * (16 << 20) <= sent("hybrid") <= 0.7 * sent(GLOO)


def test_ddp_ends_with_the_same_weights_on_any_layout(on_hosts):
    def train(spec):
        os.environ["COMMBACKEND"] = spec
        dist.init_process_group("commbackend")
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 1024), nn.Tanh(), nn.Linear(1024, 512))
        ddp = nn.parallel.DistributedDataParallel(model)
        optimizer = torch.optim.SGD(ddp.parameters(), lr=0.5)
        torch.manual_seed(dist.get_rank())
        for _ in range(4):
            optimizer.zero_grad()
            ddp(torch.randn(8, 64)).square().mean().backward()
            optimizer.step()
        weights = nn.utils.parameters_to_vector(model.parameters()).detach()
        return hashlib.sha256(weights.numpy().tobytes()).hexdigest()

    def digests(layout, spec):
        outcomes = on_hosts(layout, lambda _: train(spec))
        assert all(each.returned for each in outcomes), [each.traceback for each in outcomes]
        return {each.value for each in outcomes}

    layouts = [[0, 0, 0, 0], TWO_AND_TWO, [0, 1, 1, 1]]
    one_host, *several = (digests(layout, "hybrid(reproducible=true)") for layout in layouts)
    assert len(one_host) == 1
    assert several == [one_host, one_host]
    assert digests(TWO_AND_TWO, "hybrid") != one_host  # so the run is one in which the order shows


def suffer(fault, victim, timeout):
    """A job in which `victim` calls `fault(hosts)`. Each rank gives its error, and the delay."""

    def job(hosts):
        world, tensor = cb.init(timeout=60), torch.ones(1 << 18)
        group = world.new_group(timeout=timeout)
        group.all_reduce(tensor)
        world.barrier()
        started = time.monotonic()
        if world.rank == victim:
            time.sleep(0.2)  # the others are inside the call by now
            fault(hosts)
        with pytest.raises(cb.CommError) as caught:
            group.all_reduce(tensor)
        delay = time.monotonic() - started
        time.sleep(0.3)  # as a script's exit would take: this rank may host the store
        return caught.value, delay

    return job


def errors_of(outcomes, ranks, seconds):
    for rank in ranks:
        assert outcomes[rank].returned, outcomes[rank].traceback or outcomes[rank].stacks
        error, delay = outcomes[rank].value
        assert delay < seconds, error
        yield error


@pytest.mark.parametrize(
    "victim", range(4), ids=["the store's host", "its neighbour", "a leader", "its follower"]
)
def test_a_killed_rank_is_named_on_both_hosts(on_hosts, victim):
    job = suffer(lambda _: os.kill(os.getpid(), signal.SIGKILL), victim, timeout=20)
    survivors = [rank for rank in range(4) if rank != victim]
    for error in errors_of(on_hosts(TWO_AND_TWO, job), survivors, 20):
        assert isinstance(error, cb.PeerError)
        assert error.ranks == (victim,)
        assert f"rank {victim}" in str(error)


def test_a_stopped_rank_is_named_on_both_hosts(on_hosts):
    job = suffer(lambda _: os.kill(os.getpid(), signal.SIGSTOP), 3, timeout=2)
    outcomes = on_hosts(TWO_AND_TWO, job, wait_for=range(3))
    for error in errors_of(outcomes, range(3), 2 + DIAGNOSIS_SECONDS):
        assert isinstance(error, cb.CommTimeoutError)
        assert error.ranks == (3,)


def test_a_cut_link_times_out_on_both_hosts(on_hosts):
    outcomes = on_hosts(TWO_AND_TWO, suffer(lambda hosts: hosts.cut(1), 3, timeout=2))
    errors = list(errors_of(outcomes, range(4), 2 + DIAGNOSIS_SECONDS))
    # The second host has heard the first one's calls, so each rank waits only for its own rail.
    assert [error.ranks for error in errors[:2]] == [(2, 3)] * 2, errors
    assert {error.ranks for error in errors[2:]} <= {(0,), (1,)}, errors
    assert all(isinstance(error, cb.CommTimeoutError) for error in errors), errors
