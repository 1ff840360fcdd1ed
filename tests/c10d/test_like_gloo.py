"""A program that works on Gloo works on us, with the same result."""

import os
import traceback
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from programs import NEED_A_BACKEND, PROGRAMS, W
from torch.utils._pytree import tree_map_only

from commbackend._base.torch_internals import HAS_PYTHON_BACKENDS, HAS_WHOLE_BACKENDS

# Alone, torch's group is ours. Beside another backend, every call goes through the dispatcher.
OURS = ["commbackend", *["cpu:commbackend,cuda:gloo"] * HAS_WHOLE_BACKENDS]
NAMES = [name for name in PROGRAMS if HAS_PYTHON_BACKENDS or name not in NEED_A_BACKEND]
if not HAS_WHOLE_BACKENDS:  # Gloo cannot run these there
    NAMES = [name for name in NAMES if name not in ("raw_operators", "split_groups")]

pytestmark = pytest.mark.upstream


def run_all(backends, names):
    warnings.simplefilter("ignore")
    launchers, results = next(dist.rendezvous("env://"))[0], {}
    for backend in backends:
        for name in names:
            store = dist.PrefixStore(f"{backend}/{name}", launchers)
            rank, timeout = int(os.environ["RANK"]), timedelta(seconds=30)
            dist.init_process_group(backend, None, timeout, W, rank, store)
            try:
                result = tree_map_only(torch.Tensor, describe, PROGRAMS[name]())
                dist.barrier()
            except Exception:
                result = RuntimeError(traceback.format_exc())
            results[backend, name] = result
            dist.destroy_process_group()
    return results


def describe(tensor):
    return tensor.dtype, tensor.tolist()


@pytest.fixture(scope="module")
def results(processes):
    outcomes = processes(run_all, W, ["gloo", *OURS], NAMES, timeout=280)
    for outcome in outcomes:
        assert outcome.returned, outcome.traceback or outcome.stacks
    return [outcome.value for outcome in outcomes]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("backend", OURS)
def test_the_result_is_gloos(results, backend, name):
    for by_program in results:
        for each in ("gloo", backend):
            if isinstance(error := by_program[each, name], RuntimeError):
                pytest.fail(f"on {each}: {error}", pytrace=False)
        assert by_program[backend, name] == by_program["gloo", name]
