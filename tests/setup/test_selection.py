"""The registry, `auto`, and backends by device."""

import logging
import os

import pytest
import torch

import commbackend as cb
from commbackend._setup import registry
from commbackend_torch import TorchGlooBackend


class Best(TorchGlooBackend):
    priority = 1000


class MissingOnRankOne(Best):
    priority = 1000

    @classmethod
    def unavailable_reason(cls):
        return "libfast is not installed" if os.environ["RANK"] == "1" else None


class RefusesOnRankOne(Best):
    priority = 1000

    def do_connect(self):
        if self.rank == 1:
            raise cb.BackendUnavailableError("the ranks are on different hosts")
        super().do_connect()


class RefusingAccelerator(RefusesOnRankOne):
    device_types = ("cuda",)
    priority = 1000


class ShapesOnly(TorchGlooBackend):
    """Serves meta tensors, the one other device type that every build of torch has."""

    device_types = ("meta",)

    def do_all_reduce(self, tensor, op):
        ShapesOnly.seen = tensor.device.type


def total():
    x = torch.tensor([cb.get_rank() + 1])
    cb.all_reduce(x)
    return x.item()


def values(outcomes):
    assert [outcome.traceback for outcome in outcomes if not outcome.returned] == []
    return [outcome.value for outcome in outcomes]


def test_register_backend_refuses_what_cannot_work():
    class Half(cb.Backend):
        def do_connect(self):
            pass

    with pytest.raises(TypeError, match="lacks do_irecv, do_isend"):
        cb.register_backend("half", Half)
    with pytest.raises(TypeError, match="not a subclass"):
        cb.register_backend("dict", dict)
    with pytest.raises(ValueError, match="already"):
        cb.register_backend("Gloo", Best)
    for name in ("auto", "a b", "cpu:x"):
        with pytest.raises(ValueError, match="cannot name"):
            cb.register_backend(name, Best)


@pytest.mark.parametrize("name", ["nccl", "xccl"])
def test_an_unavailable_backend_says_what_is_missing(name):
    if registry.unavailable_reason(name) is None:
        pytest.skip(f"{name} is available here")
    with pytest.raises(cb.BackendUnavailableError, match=r"built without|GPU is visible"):
        cb.init(name)
    assert not cb.is_initialized()


@pytest.mark.parametrize("source", ["import libnothing", "raise SystemExit(1)", "Plugin = 3"])
def test_a_broken_plugin_does_not_stop_the_others(processes, tmp_path, monkeypatch, source):
    metadata = tmp_path / "broken-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: broken\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[commbackend.backends]\nbroken = broken:Plugin\n")
    (tmp_path / "broken.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)

    def rank():
        registry.installed.cache_clear()
        with pytest.raises(cb.BackendUnavailableError, match=r"broken:Plugin .* failed to load"):
            cb.init("broken")
        cb.init()
        return total()

    assert values(processes(rank, 2)) == [3, 3]


def choose(cls, spec):
    cb.register_backend("mine", cls)
    records = []
    logger = logging.getLogger("commbackend")
    logger.setLevel(logging.INFO)
    logger.addFilter(lambda record: records.append(record.getMessage()))
    return cb.init(spec).get_backend(), total(), "\n".join(records)


def test_auto_takes_the_highest_priority(processes):
    for name, result, log in values(processes(choose, 2, Best, "cpu:auto")):
        assert (name, result) == ("mine", 3)
        assert "highest priority" in log


@pytest.mark.parametrize(
    ("cls", "why"),
    [
        (MissingOnRankOne, "on rank 1: libfast is not installed"),
        (RefusesOnRankOne, "different hosts"),
    ],
)
def test_what_one_rank_lacks_auto_passes_over_and_a_name_raises(processes, cls, why):
    first, second = values(processes(choose, 2, cls, "auto"))
    assert first[:2] == second[:2]
    assert "mine" not in first[0]
    assert why in first[2]
    for outcome in processes(choose, 2, cls, "mine"):
        assert isinstance(outcome.error, cb.BackendUnavailableError)
        assert why in str(outcome.error)


def test_auto_leaves_out_a_device_that_it_cannot_serve(processes):
    for name, result, log in values(processes(choose, 2, RefusingAccelerator, "auto")):
        assert "mine" not in name
        assert result == 3
        assert "different hosts" in log or "nccl" in name


def test_ranks_that_ask_for_different_backends_all_raise(processes):
    for outcome in processes(lambda: cb.init(["gloo", "auto"][int(os.environ["RANK"])]), 2):
        assert isinstance(outcome.error, cb.ConfigError)
        assert "rank 0: gloo" in str(outcome.error)
        assert "rank 1: auto" in str(outcome.error)


def test_the_environment_names_the_default(processes):
    def rank():
        world = cb.init()
        return world.get_backend(), world.timeout

    outcomes = processes(rank, 1, env={"COMMBACKEND": " Gloo(timeout=2m) "})
    assert values(outcomes) == [("gloo", 120)]


def test_each_device_goes_to_its_backend(processes, backend):
    def rank():
        cb.register_backend("shapes", ShapesOnly)
        world = cb.init(f"meta:shapes,cpu:{backend}")
        cb.all_reduce(torch.empty(3, device="meta"))
        with pytest.warns(RuntimeWarning), world.comm_off():
            alone = total()
        x = torch.zeros(1)
        work = world.isend(torch.ones(1), 1 - world.rank)
        world.recv(x)
        work.wait()
        names = world.get_backend(), cb.new_group().get_backend()
        return names, ShapesOnly.seen, alone, total(), x.item()

    names = (f"cpu:{backend},meta:shapes",) * 2
    assert values(processes(rank, 2)) == [(names, "meta", r + 1, 3, 1) for r in range(2)]
