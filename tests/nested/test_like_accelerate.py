"""Accelerate's own tests of its operations, with ours in their place."""

import importlib
import inspect

import pytest

import commbackend as cb
from commbackend import nested

pytestmark = pytest.mark.upstream


def run_their_tests(world):
    from accelerate import PartialState

    script = importlib.import_module("accelerate.test_utils.scripts.test_ops")
    replaced = sorted(vars(script).keys() & set(nested.__all__))
    vars(script).update({name: getattr(nested, name) for name in replaced})
    script.DistributedOperationException = cb.MismatchError
    # The test of copy_tensor_to_devices asks for a GPU or XLA, and needs neither here.
    state = PartialState(cpu=True)
    state.distributed_type = script.DistributedType.MULTI_GPU
    tests = [f for name, f in vars(script).items() if name[:5] == "test_" and inspect.isfunction(f)]
    for test in tests:
        test(state)
    return len(replaced), len(tests), state.num_processes


def test_accelerates_tests_pass(ranks):
    assert ranks(run_their_tests, 2, "shm", timeout=200) == [(6, 10, 2)] * 2
