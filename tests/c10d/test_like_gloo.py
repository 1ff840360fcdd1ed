"""A program that works on Gloo works on us, with the same result, and leaves no more behind."""

import faulthandler
import gc
import json
import os
import pickle
import re
import subprocess
import sys
import traceback
import warnings
from collections import Counter
from dataclasses import dataclass, field
from datetime import timedelta
from unittest import mock

import endings
import pytest
import torch
import torch.distributed as dist
from holdings import holdings
from programs import MEASUREMENTS, NEED_A_BACKEND, PROGRAMS, W
from torch.utils._pytree import tree_map_only

from commbackend._base.store import poll
from commbackend._base.torch_internals import HAS_PYTHON_BACKENDS, HAS_WHOLE_BACKENDS

GLOO = "torch's gloo"
# On one host a plain "hybrid" is only shm.
CONFIGS = ("shm", "ucx", "gloo", "hybrid(inter=ucx)")
#: By name, torch's backend and the value of COMMBACKEND.
OURS = {config: ("commbackend", config) for config in CONFIGS}
if HAS_WHOLE_BACKENDS:  # alone, torch's group is ours; here, every call goes through the dispatcher
    OURS["shm beside another"] = ("cpu:commbackend,cuda:gloo", "shm")
BACKENDS = {GLOO: ("gloo", ""), **OURS}

NAMES = [name for name in PROGRAMS if HAS_PYTHON_BACKENDS or name not in NEED_A_BACKEND]
if not HAS_WHOLE_BACKENDS:  # Gloo cannot run these there
    NAMES = [name for name in NAMES if name not in ("raw_operators", "split_groups")]
if torch.__version__ < (2, 13):  # 2.8's Gloo has no complex broadcast, and sums for FSDP2's mean
    NAMES = [name for name in NAMES if not name.startswith(("fsdp2", "ddp_over_a_complex"))]
CASES = [
    (name, backend)
    for name in NAMES
    for backend in OURS
    # Tracing is slow, and what it records is the same on every transport.
    if backend.startswith("shm") or name not in ("compiled", "traced_by_make_fx")
]

#: Room for a group's own buffers, which is half of the smallest leak that a program can show.
SPARE_MIB = 48
#: A hang can outlast the group's timeout, so a program that takes this long ends its job.
HANG_SECONDS = 120

pytestmark = pytest.mark.upstream


@dataclass
class Run:
    """One program, on one rank of one backend."""

    value: object = None
    error: str = ""
    #: What the process holds after `destroy_process_group`, and did not before the init.
    left: Counter = field(default_factory=Counter)


def run_all(cases, folder):
    """Saves each run as it ends, so that a crash or a hang costs only its own case."""
    warnings.simplefilter("ignore")
    launchers, rank = next(dist.rendezvous("env://"))[0], int(os.environ["RANK"])
    for backend in dict.fromkeys(backend for _, backend in cases):
        # What a backend starts once for the whole process is no leak.
        run(PROGRAMS["eager"], backend, dist.PrefixStore(backend, launchers), None)
    for name, backend in cases:
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        allowed = None if backend == GLOO else load(folder, name, GLOO, rank).left
        store = dist.PrefixStore(f"{name}/{backend}", launchers)
        result = run(PROGRAMS[name], backend, store, allowed)
        path_of(folder, name, backend, rank).write_bytes(pickle.dumps(result))
        store.set(f"saved/{rank}", "")
        store.wait([f"saved/{each}" for each in range(W)])


@mock.patch.dict(os.environ)  # a variable that one backend sets must not reach the next
def run(program, backend, store, allowed):
    torchs_name, os.environ["COMMBACKEND"] = BACKENDS[backend]
    gc.freeze()  # so that collecting and counting look only at what this program makes
    before, result = holdings(), Run()
    rank, timeout = int(os.environ["RANK"]), timedelta(seconds=30)
    dist.init_process_group(torchs_name, None, timeout, W, rank, store)
    try:
        result.value = tree_map_only(torch.Tensor, describe, program())
        dist.barrier()
    except Exception:
        result.error = traceback.format_exc()
    dist.destroy_process_group()

    def settled():
        result.left = holdings() - before
        return allowed is None or result.error or result.left <= allowed

    poll(settled, 5)  # a thread takes a moment to end
    return result


def describe(tensor):
    return str(tensor.dtype), tensor.tolist()


def path_of(folder, name, backend, rank):
    return folder / f"{name} on {backend}, rank {rank}"


def load(folder, name, backend, rank):
    return pickle.loads(path_of(folder, name, backend, rank).read_bytes())


def parameters_of_tests_with(request):
    """Of the selected tests that use this fixture, so that `-k` runs only what it needs."""
    return [
        item.callspec.params
        for item in request.session.items
        if item.module is request.module and request.fixturename in item.fixturenames
    ]


@pytest.fixture(scope="module")
def runs(request, processes, tmp_path_factory):
    """`runs(name, backend)` gives each rank's pair of runs: Gloo's, and that backend's."""
    folder = tmp_path_factory.mktemp("runs")
    chosen = parameters_of_tests_with(request)
    cases = list(
        dict.fromkeys((each["name"], on) for each in chosen for on in (GLOO, each["backend"]))
    )

    def unsaved(case):
        return [path for rank in range(W) if not (path := path_of(folder, *case, rank)).exists()]

    while cases:
        outcomes = processes(run_all, W, cases, folder, timeout=600, stop_on_failure=True)
        cases = [case for case in cases if unsaved(case)]
        if cases:
            endings = "".join(
                f"rank {each.rank} ended with {each.exit_code}\n{each.traceback}{each.stacks}"
                for each in outcomes
            )
            for path in unsaved(cases.pop(0)):
                path.write_bytes(pickle.dumps(Run(error=endings)))

    def pairs(name, backend):
        for rank in range(W):
            pair = {each: load(folder, name, each, rank) for each in (GLOO, backend)}
            for each, result in pair.items():
                if result.error:
                    pytest.fail(f"on {each}: {result.error}", pytrace=False)
            yield pair.values()

    return pairs


@pytest.mark.timeout(600)
@pytest.mark.parametrize(("name", "backend"), CASES)
def test_the_result_is_gloos(runs, name, backend):
    for gloos, ours in runs(name, backend):
        if name in MEASUREMENTS:
            for moment, mib in gloos.value.items():
                assert ours.value[moment] <= mib + SPARE_MIB, (ours.value, gloos.value)
        else:
            assert ours.value == gloos.value


@pytest.mark.timeout(600)
@pytest.mark.parametrize(("name", "backend"), CASES)
def test_no_more_is_left_than_on_gloo(runs, name, backend):
    for gloos, ours in runs(name, backend):
        assert not ours.left - gloos.left


@pytest.fixture(scope="module")
def ending(request, tmp_path_factory):
    """`ending(way, config)` gives both ranks' exit statuses, and what they wrote to stderr."""
    folder, chosen = tmp_path_factory.mktemp("endings"), parameters_of_tests_with(request)
    cases = {(each["way"], each["config"]) for each in chosen}
    # Those with a late peer go first, so that the others run while it sleeps.
    ordered = sorted(cases, key=lambda case: (case[0] in endings.FAILURES, case))
    command = [sys.executable, endings.__file__, folder, *map(":".join, ordered)]
    subprocess.run(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, check=True)

    def read(way, config):
        job = folder / f"{way}:{config}"
        errors = [(job / f"stderr of {rank}").read_text() for rank in range(W)]
        return json.loads((job / "statuses").read_text()), errors

    return read


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("way", endings.FAILURES)
def test_a_failing_rank_shows_its_error_and_leaves_and_its_peer_names_it(ending, way, config):
    statuses, (peers_error, own_error) = ending(way, config)
    *_, status, expected = endings.FAILURES[way]
    assert statuses == [1, status], own_error  # None is a rank that hangs
    assert expected in own_error
    assert "commbackend._base.errors" not in own_error  # nothing of ours buries it
    assert re.search(r"commbackend\S+Error: .*\brank 1\b", peers_error), peers_error


# Gloo's own `destroy_process_group` hangs on a call that no peer joins.
@pytest.mark.skipif(torch.__version__ < (2, 16), reason="Gloo hangs at exit there too")
@pytest.mark.parametrize("config", [""], ids=[GLOO])
@pytest.mark.parametrize("way", [way for way in endings.FAILURES if "finally" not in way])
def test_those_endings_are_gloos(ending, way, config):
    statuses, (_, own_error) = ending(way, config)
    *_, status, expected = endings.FAILURES[way]
    assert statuses == [1, status], own_error
    assert expected in own_error


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("way", endings.SUCCESSES)
def test_a_healthy_ranks_pending_call_finishes_when_its_peer_is_late(ending, way, config):
    statuses, errors = ending(way, config)
    assert statuses == [0, 0], errors
