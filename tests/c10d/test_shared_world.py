"""Our API and torch.distributed in one program: who makes the world, and who ends it."""

import os
import subprocess
import sys
import sysconfig

import pytest
import torch
import torch.distributed as dist

import commbackend as cb


def total(api, **group):
    api.all_reduce(x := torch.tensor([1.0 + int(os.environ["RANK"])]), **group)
    return x.item()


def alive():
    return cb.is_initialized(), dist.is_initialized()


@pytest.fixture
def values(processes):
    def run(function, *args, size=2, **options):
        outcomes = processes(function, size, *args, **options)
        for outcome in outcomes:
            assert outcome.returned, outcome.traceback or outcome.stacks
            assert outcome.exit_code == 0
        return [outcome.value for outcome in outcomes]

    return run


def test_either_init_serves_both_and_either_destroy_ends_both(values):
    def rounds():
        before = sys.excepthook, dist.init_process_group
        cb.init().destroy_process_group()
        seen = [before == (sys.excepthook, dist.init_process_group)]
        for init in (cb.init, lambda: dist.init_process_group("commbackend")):
            for destroy in (cb.destroy_process_group, dist.destroy_process_group):
                init()
                with cb.comm_off("all_reduce"):
                    off = total(dist) == 1 + cb.get_rank()
                facts = (
                    total(cb),
                    total(dist),
                    off,
                    dist.group.WORLD.backend is cb.get_world_group(),
                )
                destroy()
                seen.append((*facts, *alive()))
        return seen

    assert values(rounds) == [[True, *[(3, 3, True, True, False, False)] * 4]] * 2


def test_two_inits_in_any_order_need_two_destroys(values):
    def rounds():
        seen, launchers = [], next(dist.rendezvous("env://"))[0]
        for name, spec in [("commbackend", None), ("commbackend", "gloo"), ("gloo", "shm")]:
            for order in (1, -1):
                for first, second in [(cb, dist), (dist, cb)]:
                    # torch's Gloo would find the keys of its last round in the launcher's store.
                    store = dist.PrefixStore(str(len(seen)), launchers)
                    place = {"store": store, "rank": int(os.environ["RANK"]), "world_size": 2}
                    inits = [(cb, "init", spec, {}), (dist, "init_process_group", name, place)]
                    for api, function, backend, keywords in inits[::order]:
                        getattr(api, function)(backend, **keywords)
                    facts = [dist.get_backend() == name, cb.get_backend() == (spec or "shm")]
                    facts += [total(cb), total(dist)]
                    first.destroy_process_group()
                    facts += [first.is_initialized(), total(second)]
                    second.destroy_process_group()
                    seen.append((*facts, *alive()))
        return seen

    assert values(rounds) == [[(True, True, 3, 3, False, 3, False, False)] * 12] * 2


def test_one_init_each_is_the_limit(values):
    def twice():
        dist.init_process_group("commbackend")
        shared = cb.init() is dist.group.WORLD.backend
        with pytest.raises(cb.CommError, match="initialised already"):
            cb.init()
        with pytest.raises(ValueError, match="twice"):
            dist.init_process_group("commbackend")
        dist.all_reduce(torch.ones(1 << 20), async_op=True)  # and exits with it under way
        return shared

    assert values(twice, finalize=True) == [True, True]


def test_groups_of_torchs_own_gloo(values):
    def use():
        dist.init_process_group("gloo")
        pair = dist.new_group([1, 2])
        ours = dist.new_group([0, 1], backend="commbackend")
        cb.init("shm")
        rank = cb.get_rank()
        if rank == 1:
            assert cb.get_global_rank(pair, cb.get_rank(pair)) == 1  # alone: it must not wait
        in_pair = total(cb, group=pair) if rank else cb.get_world_size(pair)
        whole = total(cb, group=dist.group.WORLD)
        cb.destroy_process_group()
        return whole, in_pair, total(dist, group=ours) if rank < 2 else None

    assert values(use, size=3) == [(6, -1, 3), (6, 5, 3), (6, 5, None)]


def test_the_environment_chooses_and_switches(values):
    def use():
        dist.init_process_group("commbackend")
        return cb.get_backend(), cb.get_world_group().timeout, total(dist)

    env = {"COMMBACKEND": "cpu:gloo(timeout=40s)", "COMMBACKEND_OFF": "all_reduce"}
    assert values(use, env=env) == [("gloo", 40, 1), ("gloo", 40, 2)]


def test_a_bad_config_string_leaves_torch_uninitialised(values):
    def use():
        with pytest.raises(cb.ConfigError, match="Did you mean 'shm'"):
            dist.init_process_group("commbackend")
        return alive()

    assert values(use, env={"COMMBACKEND": "smh"}) == [(False, False)] * 2


def test_registering_leaves_torchs_own_groups_alone(values):
    def use():
        dist.init_process_group("cpu:gloo")
        return dist.group.WORLD.name(), total(dist), cb.is_initialized()

    assert values(use) == [("gloo", 3, False)] * 2


def test_device_mesh(values):
    def use():
        mesh = cb.init_device_mesh((2, 2), ("dp", "tp"))
        with pytest.raises(ValueError, match="does not hold the 4 ranks"):
            cb.init_device_mesh((3,))
        with pytest.raises(ValueError, match="one dim only"):
            cb.barrier(mesh)
        return total(cb, group=mesh["dp"]), total(dist, group=mesh.get_group("tp"))

    assert values(use, size=4) == [(4, 3), (6, 3), (4, 7), (6, 7)]


def test_torch_imports_where_only_site_packages_is_borrowed():
    """Without its .pth files, an editable install shows torch our entry point but not our tree."""
    code = "import sys; sys.path.append(sys.argv[1]); import commbackend._hook"
    subprocess.run([sys.executable, "-IS", "-c", code, sysconfig.get_path("purelib")], check=True)
