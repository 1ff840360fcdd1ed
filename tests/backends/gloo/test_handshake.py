"""The comparison of calls on gloo, and the data that goes along with it."""

import os

import pytest
import torch
from mismatch_cases import (
    a_rank_that_flushes_denormals_gets_the_same_bits,
    calls_that_differ_raise_everywhere,
)

import commbackend as cb
from commbackend.testing import check_group


def test_calls_that_differ_raise_everywhere(ranks):
    ranks(calls_that_differ_raise_everywhere, 3, "gloo")


def test_denormals(ranks):
    ranks(a_rank_that_flushes_denormals_gets_the_same_bits, 3, "gloo")


@pytest.mark.parametrize("spec", ["gloo", "gloo(compare=false)"])
def test_conformance_on_both_sides_of_the_room(processes, spec):
    ops = ["all_reduce", "reduce", "all_gather", "all_to_all_uneven", "broadcast", "aliasing"]

    def check():
        from commbackend_torch import _gloo_handshake

        _gloo_handshake._ROOM_BYTES = 200
        return check_group(cb.init(spec), ops=ops, dtypes=["float32"], rounds=1, max_bytes="4K")

    first = processes(check, 3)[0]
    assert first.returned, first.traceback
    assert first.value.passed, first.value


def test_without_the_comparison_a_broadcast_only_copies_bytes(ranks):
    def rank(world):
        x = torch.zeros(1, dtype=torch.int32) if world.rank else torch.ones(1)
        world.broadcast(x, 0)
        return x.view(torch.float32).item()

    assert ranks(rank, 2, "gloo(compare=false)") == [1, 1]


def test_the_ranks_must_agree_whether_to_compare(processes):
    for outcome in processes(lambda: cb.init(f"gloo(compare={os.environ['RANK']})"), 2):
        assert (type(outcome.error), outcome.error.ranks) == (cb.ConfigError, (0,))
        assert "compare=false" in str(outcome.error)
