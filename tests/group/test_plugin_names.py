"""A plugin, or another library's process group, can name its own attributes as it likes."""

import pytest
import torch
import torch.distributed as dist
from store_backend import Minimal
from torch import nn

import commbackend as cb
from commbackend_shm import ShmBackend


class OwnNames:
    _connect = _parts = _origin = None

    def allocate(self, nbytes):
        return bytearray(nbytes)


class Plugin(OwnNames, Minimal):
    native_path = "libtransport.so"

    def __getattr__(self, name):
        raise AssertionError(f"the framework looked for {name}, which is not in the plugin API")


class OnShm(OwnNames, ShmBackend):
    pass


@pytest.mark.parametrize("cls", [Plugin, OnShm])
def test_ddp_asks_a_plugin_for_nothing_outside_the_api(processes, cls):
    def train():
        cb.register_backend("own", cls)
        dist.init_process_group("commbackend")
        model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1, bias=False))
        model(torch.tensor([[dist.get_rank() + 1.0]])).sum().backward()
        return model.module.weight.grad.item()

    outcomes = processes(train, 2, env={"COMMBACKEND": "own"})
    assert [outcome.traceback or outcome.value for outcome in outcomes] == [1.5, 1.5]


def test_another_librarys_group_is_not_taken_for_ours(processes):
    class Foreign(dist.ProcessGroup):
        bridge = "br0"

    def rank():
        dist.Backend.register_backend("foreign", lambda _, r, n, t: Foreign(r, n), devices=["cpu"])
        dist.init_process_group("foreign")
        cb.init("shm")
        cb.all_reduce(total := torch.ones(1), group=dist.group.WORLD)
        return total.item()

    assert [outcome.traceback or outcome.value for outcome in processes(rank, 2)] == [2, 2]
