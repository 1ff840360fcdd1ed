"""Survivors go on without a dead rank."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from waiting import eventually

import commbackend as cb
from commbackend._api import world as world_module


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def members(group, name):
    """The names of all that take part."""
    names = torch.empty(group.size, dtype=torch.int64)
    group.all_gather_single(names, torch.tensor([name]))
    return names.tolist()


@pytest.mark.parametrize("backend", ["shm", "ucx", "gloo"])
@pytest.mark.parametrize("victim", [0, 1])
def test_a_shrunk_world_is_numbered_afresh(processes, backend, victim):
    def rank():
        world = cb.init(backend)
        name = world.rank
        world.barrier()
        if name == victim:
            die()
        with pytest.raises(cb.PeerError):
            cb.all_reduce(torch.ones(1))
        shrunk = world.shrink()
        assert shrunk is cb.get_world_group()
        return cb.get_rank(), members(shrunk, name), members(cb.new_group(), name)

    survivors = [r for r in range(3) if r != victim]
    outcomes = processes(rank, 3, wait_for=survivors)
    assert [outcomes[r].value for r in survivors] == [(r, survivors, survivors) for r in range(2)]


@pytest.mark.parametrize("ours", [True, False], ids=["our init", "torch's init"])
def test_torch_distributed_follows_the_shrunk_world(processes, ours):
    def rank():
        cb.init() if ours else dist.init_process_group("commbackend")
        if dist.get_rank() == 1:
            die()
        with pytest.raises(cb.PeerError):
            dist.barrier()
        cb.shrink()
        total = torch.ones(1)
        dist.all_reduce(total)
        return dist.get_rank(), dist.get_world_size(), total.item()

    outcomes = processes(rank, 3, wait_for=[0, 2])
    assert [outcomes[r].value for r in (0, 2)] == [(0, 2, 2), (1, 2, 2)]


def test_a_subgroup_keeps_its_global_ranks_through_two_deaths(processes):
    def rank():
        world = cb.init("shm")
        group, seen = world.new_group(), []
        for victim in (1, 2):
            if world.rank == victim:
                die()
            if world.rank != 3:  # it has not noticed the death, and joins all the same
                with pytest.raises(cb.PeerError):
                    group.barrier()
            group = group.shrink()
            seen.append((group.ranks, members(group, world.rank)))
        return seen

    outcomes = processes(rank, 4, wait_for=[0, 3])
    assert outcomes[0].value == outcomes[3].value == [((0, 2, 3), [0, 2, 3]), ((0, 3), [0, 3])]


def test_a_death_that_no_error_named_is_not_waited_for(processes):
    def rank():
        world = cb.init("shm")
        name = world.rank
        if name == 1:
            die()
        with pytest.raises(cb.PeerError):
            world.barrier()
        if name == 2:
            die()
        return members(world.shrink(), name)

    assert processes(rank, 3, wait_for=[0], timeout=20)[0].value == [0]


def test_a_blamed_rank_that_still_lives_is_told(processes):
    def rank():
        world = cb.init("shm")
        if world.rank == 1:
            world.abort()
        with pytest.raises(cb.PeerError):
            world.barrier()
        return world.shrink().size

    first, second = processes(rank, 2)
    assert first.value == 1
    assert "goes on without rank 1" in str(second.error)


def test_without_its_store_it_says_what_to_do(processes):
    def rank():
        if os.environ["RANK"] == "1":  # the store's host is gone before this rank's init ends
            start_torch = world_module.start_torch
            world_module.start_torch = lambda world: (
                eventually(world.dead_ranks) and start_torch(world)
            )
        cb.init("shm")
        if cb.get_rank() == 0:
            die()
        with pytest.raises(cb.PeerError, match="rank 0 died"):
            cb.barrier()
        time.sleep(0.2)  # its sockets close a moment after its death shows
        with pytest.raises(cb.PeerError) as caught:
            cb.get_world_group().shrink()
        return str(caught.value)

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        env = {"TORCHELASTIC_USE_AGENT_STORE": "False", "MASTER_PORT": str(probe.getsockname()[1])}
    assert "file:// init_method" in processes(rank, 2, env=env, wait_for=[1])[1].value


@pytest.mark.programs
def test_the_example_finishes_its_training():
    example = Path(__file__).parents[2] / "examples" / "survive_a_crash.py"
    output = subprocess.check_output([sys.executable, example], text=True)
    assert "rank 2 died" in output
    assert "finished 40 steps on 2 ranks; the weights match a single process" in output
