"""Runs a test's body on NCCL or XCCL where there is a device, and on their code over Gloo."""

import dataclasses
import functools
import os
import warnings

import pytest
import torch
import torch.distributed as dist

import commbackend as cb
from commbackend._runtime.work import HostWork
from commbackend._setup.registry import backend_class, unavailable_reason
from commbackend.testing._launch import launch
from commbackend_torch import TorchGlooBackend
from commbackend_torch._streamed import AcceleratorBackend


class StreamGloo(TorchGlooBackend):
    async_mode = "stream"


class GroupingGloo:
    """A Gloo process group that differs as NCCL's does, above all in having grouped calls."""

    def __init__(self, *arguments):
        self.group, self.works = dist.ProcessGroupGloo(*arguments), None

    def __getattr__(self, name):
        method = getattr(self.group, name)

        def call(*arguments):
            work = method(*arguments)
            if self.works is not None:
                self.works.append(work)
            return work

        return call

    def alltoall(self, outputs, inputs, options):
        whole = outputs[0].new_empty(sum(counts := [output.numel() for output in outputs]))
        splits = [input.numel() for input in inputs]
        self.group.alltoall_base(whole, torch.cat(inputs), counts, splits, options).wait()
        for output, part in zip(outputs, whole.split(counts), strict=True):
            output.copy_(part)

    def reduce(self, tensors, options):
        is_root = options.rootRank == self.group.rank()  # Gloo also writes to the others' inputs
        return self.group.reduce(tensors if is_root else [tensors[0].clone()], options)

    def _start_coalescing(self):
        self.works = []

    def _end_coalescing(self):
        works, self.works = self.works, None
        return GroupedWork(works)


class GroupedWork:
    """NCCL's completes unattended. Gloo's transfers do so only in `wait`, so a poll starts one."""

    def __init__(self, works):
        self.works, self.outcome, self.polled = works, HostWork("grouped", []), False

    def wait(self):
        if self.polled:
            self.outcome.wait()
        self._wait_for_each()

    def is_completed(self):
        if not self.polled:
            self.polled = True
            self.outcome.run_in_background(self._wait_for_each)
        return not self.works or self.outcome.is_completed()

    def _wait_for_each(self):
        while self.works:
            self.works[0].wait()
            del self.works[0]


class AcceleratorOnGloo(AcceleratorBackend):
    priority = None
    _float_ops = TorchGlooBackend._float_ops

    def _bind_device(self):
        return torch.device("cpu")

    def _create_group(self, store, rank, size, timeout):
        return GroupingGloo(store, rank, size, timeout)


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
            cb.register_backend("on_gloo", AcceleratorOnGloo)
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


on_nccl = pytest.mark.parametrize("rig", ["nccl"], indirect=True)
