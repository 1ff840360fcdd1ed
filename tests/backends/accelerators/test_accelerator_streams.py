"""How calls on an accelerator are ordered, captured, and let go of."""

import weakref

import pytest
import torch
import torch.distributed as dist
from accelerator_rig import on_nccl, rigs

import commbackend as cb
from commbackend._base.store import poll

BUSY_CYCLES = 1_000_000_000  # about half a second


@on_nccl
def test_calls_follow_their_streams_and_the_host_waits_for_none(rig):
    def step(world, cycles):
        x, strided = torch.zeros(4, device="cuda"), torch.zeros(4, 2, device="cuda")[:, 0]
        other = torch.cuda.Stream()
        torch.cuda._sleep(cycles)
        world.all_reduce(x.add_(1))
        work = world.all_reduce(strided.copy_(x), async_op=True)
        with torch.cuda.stream(other):
            work.wait()
            doubled = 2 * strided
        future = world.all_reduce(x, async_op=True).get_future()
        tripled = future.then(lambda done: 3 * done.value()[0]).wait()
        world.barrier(async_op=True)
        pending = not work.is_completed()
        torch.cuda.synchronize()
        return pending, doubled.tolist(), tripled.tolist()

    def rank():
        world = cb.init()
        step(world, 1)  # connects, and loads the kernels
        return step(world, BUSY_CYCLES)

    square = rig.size**2
    assert rig.run(rank) == [(True, [2 * square] * 4, [3 * square] * 4)] * rig.size


@on_nccl
def test_an_input_that_was_dropped_is_not_reused_too_soon(rig):
    def rank():
        world = cb.init()
        output = torch.empty(world.size << 20, device="cuda")
        for delay in (1, BUSY_CYCLES):
            if world.rank == 0:
                torch.cuda._sleep(delay)
            world.all_gather_single(output, torch.zeros(1 << 20, device="cuda"), async_op=True)
            world.all_gather_single(output, torch.ones(1 << 20, device="cuda"), async_op=True)
            torch.full((1 << 20,), 7.0, device="cuda")
            world.barrier()
        return output.unique().tolist()

    assert rig.run(rank) == [[1]] * rig.size


@on_nccl
def test_calls_can_be_captured_in_a_graph(rig):
    def rank():
        world = cb.init()
        x, y, z = (torch.ones(4, device="cuda") for _ in range(3))
        gathered, received = x.repeat(world.size), x.clone()
        after, before = (world.rank + 1) % world.size, (world.rank - 1) % world.size

        def step():
            world.all_reduce(x)
            work = dist.all_reduce(y.copy_(x), async_op=True)
            dist.all_gather_into_tensor(gathered, x)
            work.wait()
            world.all_reduce(z.copy_(y), async_op=True).get_future().wait()
            world.all_reduce_coalesced([y, z])
            ring = [cb.P2POp(cb.isend, z, after), cb.P2POp(cb.irecv, received, before)]
            for transfer in world.batch_isend_irecv(ring):
                transfer.wait()

        step()
        world.all_reduce(x, async_op=True)  # nobody waits for it before the capture
        graphs, results = [torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()], []
        for graph in graphs:
            with torch.cuda.graph(graph):
                step()
        for start, graph in enumerate(graphs, 1):
            x.fill_(start)
            graph.replay()
            results.append([tensor[-1].item() / start for tensor in (gathered, y, received)])
        x.fill_(1)
        step()
        return [*results, [tensor[-1].item() for tensor in (gathered, y, received)]]

    size = rig.size
    assert rig.run(rank) == [[[size, size**3, size**4]] * 3] * size


@rigs()
def test_nothing_keeps_a_tensor_alive_after_its_call(rig):
    def rank():
        world = cb.init()

        def is_kept(call):
            tensor = torch.ones(4, device=world.device)
            memory = weakref.ref(tensor.untyped_storage())
            call(tensor)
            del tensor
            return not poll(lambda: memory() is None, 2)  # Gloo lets go on a thread of its own

        def unwaited(tensor):
            world.all_reduce(tensor, async_op=True)
            world.barrier()

        def transfer(tensor):
            world.send(tensor, 1) if world.rank == 0 else world.recv(tensor, 0)

        calls = {
            "blocking": world.all_reduce,
            "waited": lambda tensor: world.all_reduce(tensor, async_op=True).wait(),
            "coalesced": lambda tensor: world.all_reduce_coalesced([tensor, tensor.clone()]),
            "unwaited": unwaited,
            "transfer": transfer,
        }
        return [name for name, call in calls.items() if is_kept(call)]

    rig.require_peers()
    assert rig.run(rank, 2) == [[], []]


def train(backend, wrap, device_type):
    dist.init_process_group(backend)
    if device_type != "cpu":
        runtime = torch.get_device_module(device_type)
        runtime.set_device(dist.get_rank() % runtime.device_count())
    torch.manual_seed(0)
    layers = [torch.nn.Linear(64, 64, device=device_type) for _ in range(3)]
    model = wrap(torch.nn.Sequential(*layers), device_type)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(1 + dist.get_rank())
    losses = []
    for batch in torch.randn(4, 8, 64).to(device_type):
        optimizer.zero_grad()
        (loss := model(batch).square().mean()).backward()
        optimizer.step()
        losses.append(loss.detach())
    losses = torch.stack(losses).cpu()
    dist.destroy_process_group()
    return losses


def ddp(model, device_type):
    return torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.01)


def fsdp2(model, device_type):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.device_mesh.init_device_mesh(device_type, (dist.get_world_size(),))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


@rigs(cpu_marks=pytest.mark.slow)
@pytest.mark.parametrize("wrap", [ddp, fsdp2])
def test_training_gives_the_bits_of_torchs_own_backend(rig, wrap):
    def losses(backend):  # a sum of two has no order
        return rig.run(lambda: train(backend, wrap, rig.device_type), min(rig.size, 2))

    torch.testing.assert_close(losses("commbackend"), losses(rig.reference), rtol=0, atol=0)
