"""PyTorch's parallel models through the bridge, each against the same model in one process."""

import copy
import os
import time

import pytest
import torch
import torch.distributed as dist
from scenarios import Scenarios, check
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing import assert_close

import commbackend as cb

W = 2
scenario = Scenarios()


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 6))


def batch(seed=1):
    return torch.randn(W * 4, 6, generator=torch.Generator().manual_seed(seed))


def share(data):
    return data.chunk(W)[dist.get_rank()]


def train(model, batches):
    for data in batches:
        model.zero_grad()
        model(data).square().mean().backward()
        with torch.no_grad():
            for parameter in model.parameters():
                if parameter.grad is not None:
                    parameter -= 0.1 * parameter.grad


def weights(model):
    return [getattr(each, "full_tensor", each.detach)() for each in model.parameters()]


def trains_as_one_process(wrap, make=mlp, batches=None, **tolerance):
    batches = batches or [batch(seed) for seed in range(3)]
    train(alone := make(), batches)
    train(parallel := wrap(make()), map(share, batches))
    assert_close(weights(parallel), weights(alone), **tolerance)


@scenario
def ddp():
    trains_as_one_process(DDP)
    trains_as_one_process(lambda m: DDP(m, bucket_cap_mb=1e-5, gradient_as_bucket_view=True))
    trains_as_one_process(lambda m: DDP(m, static_graph=True))


@scenario
def ddp_hooks():
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

    def hooked(state, hook):
        def wrap(model):
            model = DDP(model)
            model.register_comm_hook(state, hook)
            return model

        return wrap

    trains_as_one_process(hooked(None, default_hooks.allreduce_hook))
    trains_as_one_process(hooked(None, default_hooks.fp16_compress_hook), atol=1e-3, rtol=0)
    # Its callbacks make calls of their own. At full rank it loses nothing.
    state = powerSGD_hook.PowerSGDState(None, 6, start_powerSGD_iter=2, min_compression_rate=0)
    trains_as_one_process(hooked(state, powerSGD_hook.powerSGD_hook), atol=1e-3, rtol=0)


@scenario
def ddp_hook_that_chains_calls_over_many_buckets():
    def hook(state, bucket):
        def average(tensor):
            return dist.all_reduce(tensor.div_(W), async_op=True).get_future()

        def again(future):
            time.sleep(0.002 * dist.get_rank())
            return average(future.value()[0]).wait()[0]

        return average(bucket.buffer()).then(again)

    def make():
        torch.manual_seed(0)
        return nn.Sequential(*(nn.Linear(6, 6, bias=False) for _ in range(8)))

    def wrap(model):
        model = DDP(model, bucket_cap_mb=1e-5)
        model.register_comm_hook(None, hook)
        return model

    trains_as_one_process(wrap, make)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.branches = nn.ModuleList(nn.Linear(6, 6) for _ in range(W + 1))

    def forward(self, data, branch):
        return self.branches[branch](data).sum()


@scenario
def ddp_unused_parameters():
    alone, parallel = Branches(), DDP(Branches(), find_unused_parameters=True)
    (sum(alone(batch(), rank) for rank in range(W)) / W).backward()
    parallel(batch(), dist.get_rank()).backward()
    assert_close([p.grad for p in parallel.parameters()], [p.grad for p in alone.parameters()])


@scenario
def ddp_join():
    alone, parallel = mlp(), DDP(mlp())
    with parallel.join(divide_by_initial_world_size=False):
        train(parallel, [share(batch()), *[batch(2), batch(3)] * dist.get_rank()])
    train(alone, [batch(), batch(2), batch(3)])
    assert_close(weights(parallel), weights(alone))


@scenario
def ddp_sparse_gradients():
    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.Linear(4, 2))

    trains_as_one_process(DDP, make, [torch.tensor([0, 3, 3, 3, 8, 1])] * 3)


@scenario
def ddp_switched_off():
    train(alone := mlp(), [share(batch())] * 3)
    with cb.comm_off():
        train(parallel := DDP(mlp()), [share(batch())] * 3)
    assert not torch.equal(parallel.module[0].weight, mlp()[0].weight)
    # DDP divides by the number of ranks before the sum that is now missing.
    parallel.load_state_dict({f"module.{k}": v for k, v in alone.state_dict().items()})
    with cb.comm_off("all_reduce"):
        train(parallel, [share(batch())])
    train(alone, [share(batch())])
    assert_close(parallel.module[0].weight.grad * W, alone[0].weight.grad)


def fails_in_backward(model):
    loss = model(batch()).sum()
    with pytest.raises(cb.MismatchError, match=r"rank 1: all_reduce\(SUM, float32, 3 elements"):
        dist.all_reduce(torch.ones(3)) if dist.get_rank() else loss.backward()


@scenario
def ddp_backward_raises_our_error():
    fails_in_backward(DDP(mlp()))


@scenario
def ddp_hook_raises_our_error():
    def hook(state, bucket):
        work = dist.all_reduce(bucket.buffer(), async_op=True)
        return work.get_future().then(lambda future: future.value()[0])

    model = DDP(mlp())
    model.register_comm_hook(None, hook)
    fails_in_backward(model)


@scenario
def ddp_static_graph_raises_our_error():
    fails_in_backward(DDP(mlp(), static_graph=True))


def sharded(model, shape=(W,), names=("shard",)):
    from torch.distributed.fsdp import fully_shard

    mesh = cb.init_device_mesh(shape, names)
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return model


@scenario
def fsdp2():
    trains_as_one_process(sharded)
    trains_as_one_process(lambda model: sharded(model, (W, 1), ("replicate", "shard")))


def tensor_parallel(model):
    from torch.distributed.tensor import parallel

    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    return parallel.parallelize_module(model, cb.init_device_mesh((W,)), plan)


@scenario
def tensor_parallel_eager():
    train(alone := mlp(), [batch(), batch(2)])
    train(parallel := tensor_parallel(mlp()), [batch(), batch(2)])
    assert_close(weights(parallel), weights(alone))


@scenario
def tensor_parallel_compiled():
    compiler = os.environ["TEST_COMPILER"]
    parallel = torch.compile(tensor_parallel(mlp()), backend=compiler, fullgraph=True)
    train(alone := mlp(), [batch(), batch(2)])
    train(parallel, [batch(), batch(2)])
    assert_close(weights(parallel), weights(alone))
    with cb.comm_off():
        assert not torch.allclose(parallel(batch()), alone(batch()))


@scenario
def checkpoints():
    import torch.distributed.checkpoint as checkpoint

    train(trained := sharded(mlp()), [share(batch())])
    for save in (checkpoint.save, lambda *a, **k: checkpoint.async_save(*a, **k).result()):
        folder = os.path.join(os.environ["TEST_FOLDER"], save.__name__)
        save(trained.state_dict(), checkpoint_id=folder)
        restored = tensor_parallel(mlp())  # sharded another way
        checkpoint.load(restored.state_dict(), checkpoint_id=folder)
        assert_close(weights(restored), weights(trained))


@scenario
def pipelining():
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    rank, alone = dist.get_rank(), mlp()
    part = copy.deepcopy(alone[2:] if rank else alone[:2])
    stage = PipelineStage(part, rank, W, torch.device("cpu"))
    schedule = Schedule1F1B(stage, 4, nn.functional.mse_loss)
    schedule.step(target=batch(2)) if rank else schedule.step(batch())
    nn.functional.mse_loss(alone(batch()), batch(2)).backward()
    expected = (alone[2:] if rank else alone[:2]).parameters()
    assert_close([p.grad for p in part.parameters()], [p.grad for p in expected])


@pytest.fixture(
    scope="module",
    params=[("shm", "aot_eager"), pytest.param(("shm", "inductor"), marks=pytest.mark.slow)],
    ids="-".join,
)
def results(request, processes, tmp_path_factory):
    backend, compiler = request.param
    folder = str(tmp_path_factory.mktemp("checkpoints"))
    return scenario.run(
        processes, W, COMMBACKEND=backend, TEST_COMPILER=compiler, TEST_FOLDER=folder
    )


@pytest.mark.parametrize("name", scenario.functions)
def test_model(results, name):
    check(results[name])
