"""hybrid with ranks that are told that they are on several hosts. See also test_hosts.py."""

import os
import sys
import time
from pathlib import Path

import pytest
import torch

import commbackend as cb
from commbackend.testing import check_group

sys.path.append(str(Path(__file__).parents[1] / "gloo"))
from mismatch_cases import (
    a_rank_that_flushes_denormals_gets_the_same_bits,
    calls_that_differ_raise_everywhere,
)


def join(hosts, spec="hybrid", piece=None, timeout=20):
    from commbackend_hybrid import _backend

    def find_hosts(group):
        members = [[i for i, rank in enumerate(group.ranks) if rank in host] for host in hosts]
        return sorted(filter(None, members))

    _backend.find_hosts = find_hosts
    _backend._PIECE_BYTES = piece or _backend._PIECE_BYTES
    return cb.init(spec, timeout=timeout)


def values(outcomes):
    assert all(outcome.returned for outcome in outcomes), [each.traceback for each in outcomes]
    return [outcome.value for outcome in outcomes]


@pytest.mark.parametrize("hosts", [[[0, 2], [1]], [[0], [1]], [[0, 1]]], ids=str)
def test_conformance_across_piece_boundaries(processes, hosts):
    ops = [
        "all_reduce",
        "reduce_scatter",
        "all_gather",
        "all_to_all_uneven",
        "broadcast",
        "aliasing",
    ]

    def check():
        world = join(hosts, piece=3000)
        return check_group(world, ops=ops, dtypes=["float32"], rounds=2, max_bytes="64K")

    report = values(processes(check, sum(map(len, hosts))))[0]
    assert report.passed, report


@pytest.mark.parametrize("odd_rank", [1, 2], ids=["between hosts", "within a host"])
def test_calls_that_differ_raise_everywhere(processes, odd_rank):
    values(processes(lambda: calls_that_differ_raise_everywhere(join([[0, 2], [1]]), odd_rank), 3))


def test_denormals(processes):
    values(
        processes(lambda: a_rank_that_flushes_denormals_gets_the_same_bits(join([[0, 2], [1]])), 3)
    )


def test_a_busy_rank_is_not_blamed_for_a_death(processes):
    def lose_rank_1():
        world = join([[0, 1, 2], [3]])
        world.barrier()
        if world.rank == 1:
            os._exit(1)
        if world.rank == 2:
            time.sleep(2)
        world.all_reduce(torch.ones(4))

    outcomes = processes(lose_rank_1, 4)
    for rank in (0, 2, 3):
        assert isinstance(outcomes[rank].error, cb.PeerError), outcomes[rank].traceback
        assert outcomes[rank].error.ranks == (1,)


def test_the_survivors_can_shrink(processes):
    def survive():
        world = join([[0, 1], [2, 3]])
        world.barrier()
        if world.rank == 2:
            os._exit(1)
        with pytest.raises(cb.PeerError, match="rank 2"):
            world.barrier()
        total = torch.tensor([world.rank])
        world.shrink().all_reduce(total)
        return total.item()

    outcomes = processes(survive, 4)
    assert values([*outcomes[:2], outcomes[3]]) == [4] * 3


def test_a_misspelt_engine_is_refused(processes):
    for outcome in processes(join, 2, [[0], [1]], "hybrid(inter=glooo)"):
        assert isinstance(outcome.error, cb.ConfigError)
        assert "Did you mean 'gloo'" in str(outcome.error)
