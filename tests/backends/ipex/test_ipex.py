"""With the real intel-extension-for-pytorch loaded. It is imported only in the ranks."""

import sys

import pytest
import torch
import torch.distributed as dist
from stand_in_nccl import StandInNCCL, install
from test_accelerators import exercise
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import commbackend as cb
from commbackend.testing import check_group
from commbackend_torch import TorchXCCLBackend

pytestmark = pytest.mark.ipex

IPEX = "intel_extension_for_pytorch"


def train(batches, wrap):
    import intel_extension_for_pytorch as ipex

    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.Tanh(), nn.Flatten(), nn.Linear(8 * 4 * 4, 16), nn.Linear(16, 2)
    )
    start = {name: value.clone() for name, value in model.state_dict().items()}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    model, optimizer = ipex.optimize(model, optimizer=optimizer)
    assert type(model[0]).__module__.startswith(IPEX)
    wrapped = wrap(model)
    for batch in batches:
        optimizer.zero_grad()
        (wrapped(batch) - 1).square().mean().backward()
        optimizer.step()
    return {name: value - start[name] for name, value in model.state_dict().items()}


def test_an_optimized_model_trains_under_ddp_as_in_one_process(processes):
    def rank():
        dist.init_process_group("commbackend")
        batches = torch.randn(3, 8, 3, 6, 6, generator=torch.Generator().manual_seed(1))
        shares = batches.chunk(2, dim=1)[dist.get_rank()]
        together = train(shares, DistributedDataParallel)
        references = [train(data, lambda m: m) for data in (batches, shares)]
        report = check_group(ops="all_reduce, coalescing", dtypes="float32, bfloat16", rounds=1)
        return cb.get_backend(), report, together, *references

    for outcome in processes(rank, 2, env={"COMMBACKEND": "shm"}, timeout=240):
        assert outcome.returned, outcome.traceback
        backend, report, together, whole_batch, own_share = outcome.value
        assert backend == "shm"
        assert report.passed, str(report)
        torch.testing.assert_close(together, whole_batch)
        assert not any(torch.allclose(together[name], own_share[name]) for name in together)


class XCCLOnGloo(TorchXCCLBackend):
    """All of `xccl` but its device and its process group, which need an Intel GPU."""

    device_types = ("cpu",)
    priority = None

    @classmethod
    def unavailable_reason(cls):
        return None

    def _bind_device(self):
        self.had_ipex = IPEX in sys.modules
        return torch.device("cpu")

    def _create_group(self, store, rank, size, timeout, **settings):
        options = StandInNCCL.Options()
        options._timeout = timeout
        group = StandInNCCL(store, rank, size, options)
        group.eager_connect_single_device(self.device)
        return group


def test_only_xccl_imports_ipex_and_before_it_binds_a_device(processes):
    def rank():
        cb.register_backend("xccl_on_gloo", XCCLOnGloo)
        world = cb.init("auto")
        loaded_by_auto = IPEX in sys.modules
        install()
        exercise(group := world.new_group(backend="xccl_on_gloo"))
        return loaded_by_auto, group.had_ipex

    outcomes = processes(rank, 2, timeout=240)
    assert [(o.traceback, o.value) for o in outcomes] == [("", (False, True))] * 2


def test_without_a_gpu_xccl_says_what_is_missing(processes):
    assert TorchXCCLBackend.details()["ipex"].startswith("2.8")
    (outcome,) = processes(lambda: cb.init("xccl"), 1)
    assert isinstance(outcome.error, cb.BackendUnavailableError)
    assert "install an XPU build" in str(outcome.error)


def test_ipex_is_left_alone_beside_another_torch(monkeypatch):
    assert "ipex" in TorchXCCLBackend.details()
    monkeypatch.setattr(torch, "__version__", "2.9.0")
    assert "ipex" not in TorchXCCLBackend.details()
