"""Runs a test's body on NCCL or XCCL where there is a device, and on a stand-in for both."""

import dataclasses
import functools
import os
import warnings

import pytest
import stand_in_device
import stand_in_nccl
import torch
import torch.distributed as dist

import commbackend as cb
from commbackend._setup.registry import backend_class, unavailable_reason
from commbackend.testing._launch import launch
from commbackend_torch import TorchGlooBackend


class StreamGloo(TorchGlooBackend):
    async_mode = "stream"


@dataclasses.dataclass(frozen=True)
class Rig:
    backend: str
    #: torch's own backend for the same device.
    reference: str
    device_type: str
    size: int
    #: NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
    shares_a_device: bool = False

    def outcomes(self, body, size=None, env=None, **options):
        """Each rank's `Outcome` of `body()`. The rig's backend is the default of both inits."""

        def rank():
            if self.device_type == "cpu":
                stand_in_nccl.install()
                cb.register_backend("on_gloo", stand_in_nccl.NCCLOnGloo)
                cb.register_backend("bound_on_gloo", stand_in_nccl.BoundNCCLOnGloo)
            if self.shares_a_device:
                os.environ.update(NCCL_HOSTID=f"rank{os.environ['RANK']}", NCCL_NET="Socket")
            return body()

        env = {"COMMBACKEND": self.backend, **(env or {})}
        return launch(rank, size or self.size, env=env, **{"timeout": 90, **options})

    def run(self, body, size=None, **options):
        """Each rank's result. All must end well."""
        outcomes = self.outcomes(body, size, stop_on_failure=True, **options)
        if any(outcome.exit_code != 0 for outcome in outcomes):
            reports = [f"rank {o.rank}: {o.exit_code}\n{o.traceback}{o.stacks}" for o in outcomes]
            pytest.fail("\n".join(reports), pytrace=False)
        return [outcome.value for outcome in outcomes]

    def read(self, tensor):
        """A copy, made on the current stream."""
        return stand_in_device.read(tensor) if self.device_type == "cpu" else tensor.clone()

    def require_peers(self):
        if self.size == 1:
            pytest.skip("it needs two ranks")


@functools.cache
def find_rig(name):
    if name == "cpu":
        return Rig("on_gloo", "gloo", "cpu", 3)
    if reason := unavailable_reason(name):
        pytest.skip(reason)
    kind = backend_class(name).device_types[0]
    rig = Rig(name, name, kind, min(torch.get_device_module(kind).device_count(), 4))
    if rig.size == 1 and name == "nccl":
        pair = dataclasses.replace(rig, size=2, shares_a_device=True)
        if all(outcome.value == 2 for outcome in pair.outcomes(_sum_on_torchs_nccl, timeout=45)):
            return pair
        warnings.warn("NCCL takes one rank here, so no data moves between ranks", stacklevel=1)
    return rig


def _sum_on_torchs_nccl():
    dist.init_process_group("nccl")
    dist.all_reduce(total := torch.ones(1, device="cuda"))
    result = total.item()
    dist.destroy_process_group()
    return result


def rigs(cpu_marks=()):
    """Gives a test a `rig` of each kind."""
    kinds = [pytest.param("cpu", marks=cpu_marks), "nccl", "xccl"]
    return pytest.mark.parametrize("rig", kinds, indirect=True)


on_stand_in = pytest.mark.parametrize("rig", ["cpu"], indirect=True)
on_nccl_and_stand_in = pytest.mark.parametrize("rig", ["cpu", "nccl"], indirect=True)
on_nccl = pytest.mark.parametrize("rig", ["nccl"], indirect=True)
