"""Fixtures that run a function on several ranks, each in a fresh process."""

import importlib
import os

import pytest

import commbackend as cb
from commbackend.testing import run_ranks
from commbackend.testing._launch import launch

# For `make test`: the ranks' fork server then loads the compiler once, and not each rank anew. The
# other targets leave it out, since before torch 2.14 its import changes how groups are made.
if "PYTEST_XDIST_WORKER" in os.environ:
    importlib.import_module("torch._dynamo")


@pytest.fixture(params=["shm", "gloo"])
def backend(request):
    return request.param


@pytest.fixture(scope="session")
def ranks():
    """`ranks(fn, world_size, backend, *args)` gives each rank's `fn(world, *args)`, or raises."""

    def run(fn, world_size, backend, *args, timeout=60):
        return run_ranks(
            lambda: fn(cb.get_world_group(), *args), world_size, backend, timeout=timeout
        )

    return run


@pytest.fixture(scope="session")
def processes():
    """`processes(fn, world_size, *args)` gives each rank's `Outcome` of `fn(*args)`.

    Nothing has called `init`. The keywords are those of `launch`.
    """

    def run(fn, world_size, *args, **options):
        return launch(fn, world_size, args, **options)

    return run
