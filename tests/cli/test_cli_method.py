"""The parts of `commbackend bench` that decide what is measured, and how."""

import functools
import os

import pytest
import torch

from commbackend import ReduceOp
from commbackend._cli.bench import planning, timing
from commbackend._cli.bench.checking import pattern
from commbackend._cli.bench.collectives import COLLECTIVES


@pytest.mark.parametrize(
    ("words", "specs"),
    [
        (["gloo", "auto", "gloo"], ["gloo", "auto"]),
        (["gloo, auto"], ["gloo", "auto"]),
        (["gloo(timeout=5s,),auto"], ["gloo(timeout=5s,)", "auto"]),
        (["cpu:gloo,cuda:auto", "gloo"], ["cpu:gloo,cuda:auto", "gloo"]),
    ],
)
def test_commas_part_backends_unless_they_belong_to_a_config_string(words, specs):
    assert planning.backend_specs(words) == specs


def test_names_as_people_type_them():
    dtypes = planning.names("datatype", planning.DTYPES)
    assert dtypes("Half, torch.bfloat16,FP16,float").values == ["float16", "bfloat16", "float32"]
    collectives = planning.names("collective", dict.fromkeys(COLLECTIVES, ()))
    assert collectives("AllToAll,all-reduce").values == ["all_to_all", "all_reduce"]


@pytest.mark.parametrize(
    ("flags", "sizes"),
    [
        ((8, 100, None, 2), [8, 16, 32, 64]),
        ((0, 4, None, 1.5), [0, 1, 2, 3, 4]),
        ((10, 30, 10, None), [10, 20, 30]),
        ((2**30, None, None, None), [2**30]),
        ((None, 4, None, None), [4]),
        ((8, 100, None, 1e308), [8]),
    ],
)
def test_sizes(flags, sizes):
    assert planning.sizes(*flags) == sizes


def test_a_size_becomes_whole_elements_for_every_rank():
    names = [planning.Names([name]) for name in ("all_gather", "float32", "sum")]
    cases = planning.cases(*names, [0], [1, 8, 100], 3)
    assert [(case.bytes, case.count) for case in cases] == [(12, 1), (96, 8)]


@pytest.mark.parametrize("size", [2, 5, 300])
@pytest.mark.parametrize("op", [ReduceOp.SUM, ReduceOp.PRODUCT])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e5m2, torch.int8, torch.float32])
def test_inputs_reduce_exactly_in_any_order(dtype, op, size):
    combine = torch.add if op is ReduceOp.SUM else torch.mul
    parts = [pattern(dtype, op, 400, rank, size, seed=1).double() for rank in range(size)]
    exact = functools.reduce(combine, parts)
    assert not torch.equal(parts[0], parts[1])
    for order in (parts, parts[::-1], parts[::2] + parts[1::2]):
        rounded = functools.reduce(lambda a, b: combine(a, b).to(dtype).double(), order)
        assert torch.equal(rounded, exact)


@pytest.mark.parametrize("size", [8, timing.REWRITE_BYTES])
def test_only_the_slowest_ranks_calls_are_timed(size, monkeypatch):
    """On a clock that only the calls and the rewriting move."""
    now, events = [0.0], []

    def spend(event, seconds):
        now[0] += 5 if len(events) in (1, 60) else seconds  # a cold start, and one hiccup
        events.append(event)

    monkeypatch.setattr(timing, "perf_counter", lambda: now[0])
    timer = timing.Timer(timing.Method(), barrier=lambda: None, slowest=lambda own: 2 * own)
    rewrite = functools.partial(spend, "rewrite", 1)
    assert timer.seconds_per_call(spend, ("call", 1e-4), size, rewrite) == pytest.approx(2e-4)
    assert events[-3:] == ["call", "call" if size == 8 else "rewrite", "call"]
    assert 700 <= events.count("call") < 800  # 7 batches of 20 ms, and finding that out


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="this system cannot pin")
def test_ranks_are_pinned_only_where_each_has_a_core():
    cores = os.sched_getaffinity(0)
    with timing.pinned("shm", len(cores) - 1, len(cores)) as pinned:
        assert pinned
        assert os.sched_getaffinity(0) == {max(cores)}
    for backend, local_size in (("shm", len(cores) + 1), ("gloo", len(cores))):
        with timing.pinned(backend, 0, local_size) as pinned:
            assert not pinned
            assert os.sched_getaffinity(0) == cores
