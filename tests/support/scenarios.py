"""Many checks in one set of ranks, since loading torch's compiler costs each rank seconds."""

import traceback

import pytest
import torch.distributed as dist


class Scenarios:
    """A decorator that collects functions. Each runs on every rank, and fails by raising."""

    def __init__(self):
        self.functions = {}

    def __call__(self, function):
        self.functions[function.__name__] = function
        return function

    def run(self, processes, world_size, **env):
        """Each rank's traceback or None, by scenario."""
        outcomes = processes(_run_all, world_size, self.functions, env=env, timeout=240)
        for outcome in outcomes:
            assert outcome.returned, outcome.traceback or outcome.stacks
        return {name: [outcome.value[name] for outcome in outcomes] for name in self.functions}


def check(tracebacks):
    if any(tracebacks):
        pytest.fail("\n".join(filter(None, tracebacks)), pytrace=False)


def _run_all(functions):
    results = {}
    for name, function in functions.items():
        dist.init_process_group("commbackend")  # a new world each, so that a failure stays its own
        try:
            function()
            results[name] = None
        except (Exception, pytest.fail.Exception):
            results[name] = traceback.format_exc()
        dist.destroy_process_group()
    return results
