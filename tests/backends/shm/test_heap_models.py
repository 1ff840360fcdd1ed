"""DDP's buckets and FSDP2's buffers come from the shared heap on request, and change no result."""

import os

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from usage import reserved_bytes

import commbackend as cb

WIDTH = 256


def ddp(model, group):
    return DDP(model, process_group=group, gradient_as_bucket_view=True)


def fsdp2(model, group):
    mesh = torch.distributed.DeviceMesh.from_group(group, "cpu")
    for module in (*model, model):
        fully_shard(module, mesh=mesh).set_allocate_memory_from_process_group_for_comm(True)
    return model


def trained(wrap, backend):
    """The weights, and by how much the heaps have grown."""
    group, before = torch.distributed.new_group(backend=backend), reserved_bytes("heap")
    torch.manual_seed(0)
    model = wrap(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)), group)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(cb.get_rank())
    grown = []
    layer = next(each for each in model.modules() if isinstance(each, nn.Linear))
    layer.register_forward_pre_hook(lambda *_: grown.append(reserved_bytes("heap") - before))
    for _ in range(4):
        optimizer.zero_grad()
        model(torch.randn(4, WIDTH)).square().mean().backward()
        optimizer.step()
    weights = [each.to_local() if wrap is fsdp2 else each for each in model.parameters()]
    return [each.tolist() for each in weights], max(grown)


@pytest.mark.programs
@pytest.mark.skipif(torch.__version__ < "2.16", reason="it asks a Python backend for no memory")
@pytest.mark.parametrize("wrap", [ddp, fsdp2])
def test_training_on_the_heap_gives_gloos_weights(ranks, wrap):
    def rank(world):
        if wrap is ddp:
            assert trained(wrap, "commbackend")[1] == 0
            os.environ["DDP_DISABLE_COMM_MEM"] = "0"
            with pytest.raises(RuntimeError, match="shared heap"):
                DDP(nn.Linear(8, 8, dtype=torch.complex64))
        (ours, grown), (gloos, _) = trained(wrap, "commbackend"), trained(wrap, "gloo")
        return ours == gloos, grown >= 4 * WIDTH * WIDTH

    assert ranks(rank, 2, "shm") == [(True, True)] * 2
