"""Models that train under DDP and FSDP2."""

import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

from .common import W, mine, mlp, program, trained

REALS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# torch 2.8's Gloo cannot broadcast these, and 2.13 is the oldest release where it was seen to.
COMPLEX = (torch.complex32, torch.complex64, torch.complex128) * (torch.__version__ >= (2, 13))


@program
def ddp_hooks():
    from torch.distributed.algorithms.ddp_comm_hooks import DDPCommHookType, register_ddp_comm_hook

    results = {}
    for kind in DDPCommHookType:
        if not kind.name.startswith(("QUANTIZE", "BF16")):  # those insist on a GPU
            register_ddp_comm_hook(kind, model := DDP(mlp()), None)
            results[kind.name] = trained(model)
    return results


@program
def ddp_built_in_hooks():
    results = []
    for kind in (dist.BuiltinCommHookType.ALLREDUCE, dist.BuiltinCommHookType.FP16_COMPRESS):
        (model := DDP(mlp()))._register_builtin_comm_hook(kind)
        results.append(trained(model))
    return results


@program
def ddp_with_uneven_inputs():
    model = DDP(mlp())
    join = functools.partial(model.join, divide_by_initial_world_size=False)
    return trained(model, 2 + 2 * dist.get_rank(), context=join)


@program
def ddp_with_sharded_optimizer_state():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    zero = functools.partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.Adam)
    return trained(DDP(mlp()), optimizer=zero)


class Scale(nn.Module):
    """It only multiplies, which a CPU can do in every dtype."""

    def __init__(self, *dtypes):
        super().__init__()
        # Rank 1 starts from other weights. An odd length makes FSDP2 pad its shards.
        start = [mine(3) * (1 + 1j if dtype.is_complex else 1) for dtype in dtypes]
        self.weights = nn.ParameterList(x.to(dtype) for x, dtype in zip(start, dtypes, strict=True))

    def forward(self, batch):
        products = [weight * batch.sum().to(weight.dtype) for weight in self.weights]
        return sum(torch.view_as_real(x).sum(1) if x.is_complex() else x for x in products) / 64


@program
def ddp_in_every_dtype():
    return {
        (str(dtypes), as_view): trained(DDP(Scale(*dtypes), gradient_as_bucket_view=as_view))
        for dtypes in (*zip(REALS + COMPLEX), REALS + COMPLEX)
        for as_view in (False, True)
    }


@program
def ddp_over_a_complex_linear_layer():
    torch.manual_seed(0)
    model = DDP(nn.Linear(8, 8, dtype=torch.complex64))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(3):
        optimizer.zero_grad()
        model(mine(2, 8) * (0.1 + 0.2j)).abs().sum().backward()
        optimizer.step()
    return [parameter.detach() for parameter in model.parameters()]


@program
def ddp_with_buffers_in_every_dtype():
    integers = (torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64)  # Gloo has no int16
    model = mlp()
    for index, dtype in enumerate(integers + REALS + COMPLEX):
        model.register_buffer(f"buffer{index}", mine(3, dtype=dtype))
    return trained(DDP(model)), list(model.buffers())


def trained_in_shards(model, **precision):
    mesh = init_device_mesh("cpu", (W,))
    fully_shard(model, mesh=mesh, mp_policy=MixedPrecisionPolicy(**precision))
    return [parameter.full_tensor() for parameter in trained(model)]


@program
def fsdp2_in_every_dtype():
    # FSDP2 divides its gradients, which a CPU cannot do in complex32.
    dtypes = [dtype for dtype in REALS + COMPLEX if dtype != torch.complex32]
    return {dtype: trained_in_shards(Scale(dtype)) for dtype in dtypes}


@program
def fsdp2_in_mixed_precision():
    return {
        (compute, reduce): trained_in_shards(
            Scale(torch.float32), param_dtype=compute, reduce_dtype=reduce
        )
        for compute in REALS
        for reduce in REALS
    }
