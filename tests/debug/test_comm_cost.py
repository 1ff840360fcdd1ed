"""`comm_cost`."""

import contextlib
import io
import time
import warnings

import pytest
import torch

import commbackend as cb
from commbackend._group.state import state_of


def test_the_slow_family_is_found_and_all_is_restored(ranks, backend):
    def run(world):
        def slow_link(call):
            time.sleep(0.02 * (call.family == "broadcast" and not call.off))

        def step():
            cb.all_reduce(torch.ones(2))
            cb.broadcast(torch.ones(2), 0, async_op=True)

        output, x = io.StringIO(), torch.ones(1)
        warnings.simplefilter("error")
        with cb.recorder.add_hook(slow_link), contextlib.redirect_stdout(output):
            cost = cb.comm_cost(step, repeats=3, warmup=0)
        cb.all_reduce(x)
        with pytest.warns(RuntimeWarning, match="no longer valid"):
            cb.all_reduce_comm_off(True)
        return cost, output.getvalue(), x.item()

    (cost, printed, total), (same, nothing, _) = ranks(run, 2, backend)
    assert (cost, printed, nothing, total) == (same, f"{cost}\n", "", 2)
    assert list(cost.families) == ["all_reduce", "broadcast"]
    assert 0 < cost.families["broadcast"] <= cost.step
    assert cost.step >= 0.02


def test_steps_without_calls_and_bad_ones():
    world = cb.init("shm")
    try:
        cost = cb.comm_cost(lambda: None, repeats=1)
        assert (cost.families, cost.total) == ({}, 0)
        with pytest.raises(TypeError, match="step must be a function"):
            cb.comm_cost(None)
        with pytest.raises(ValueError, match="repeats must be"):
            cb.comm_cost(print, repeats=0)

        def fails_when_off():
            gathered = torch.ones(1)
            cb.all_reduce(gathered)
            assert "all_reduce" not in state_of(world).off

        plain = vars(state_of(world).gate)
        with pytest.raises(AssertionError):
            cb.comm_cost(fails_when_off)
        assert vars(state_of(world).gate) == plain
    finally:
        world.destroy_process_group()
