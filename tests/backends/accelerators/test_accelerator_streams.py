"""How calls on an accelerator are ordered, captured, and let go of."""

import time
import weakref

import pytest
import torch
import torch.distributed as dist
from accelerator_rig import on_nccl, on_nccl_and_stand_in, rigs

import commbackend as cb
from commbackend._base.store import poll

BUSY_CYCLES = 1_000_000_000  # about half a second


@on_nccl_and_stand_in
def test_calls_follow_their_streams_and_the_host_waits_for_none(rig):
    def step(world, cycles):
        runtime = torch.get_device_module(world.device)
        x, y = torch.zeros(2, 4, device=world.device).unbind()
        strided, other = torch.zeros(4, 2, device=world.device)[:, 0], runtime.Stream()
        runtime._sleep(cycles)
        world.all_reduce(x.add_(1))
        works = [world.all_reduce(each.copy_(x), async_op=True) for each in (y, strided)]
        with runtime.stream(other):
            for work in works:
                work.wait()
            copies = [rig.read(y), rig.read(strided)]
        future = world.all_reduce(x, async_op=True).get_future()
        copies.append(future.then(lambda done: rig.read(done.value()[0])).wait())
        world.barrier(async_op=True)
        done = [work.is_completed() for work in works]
        runtime.synchronize()
        return done, [copy.tolist() for copy in copies]

    def rank():
        world = cb.init()
        step(world, 1)  # connects, and loads the kernels
        return step(world, BUSY_CYCLES)

    assert rig.run(rank) == [([False] * 2, [[rig.size**2] * 4] * 3)] * rig.size


@on_nccl_and_stand_in
def test_calls_that_are_handed_over_and_calls_that_are_staged_keep_their_order(rig):
    def rank():
        world = cb.init()
        x = torch.ones(4, device=world.device)
        world.barrier()
        for is_async in (True, False):
            time.sleep(0.1 * world.rank)  # so that a copy which does not wait is too early
            world.all_reduce(x, async_op=True)
            world.all_reduce(x[::2], async_op=is_async)
            world.all_reduce(x, async_op=True).wait()
        return rig.read(x).tolist()

    rig.require_peers()
    assert rig.run(rank, 2) == [[64, 16] * 2] * 2


@on_nccl_and_stand_in
def test_every_wait_for_a_receive_orders_its_own_stream(rig):
    def receive(world, first_wait, cycles):
        runtime, x = torch.get_device_module(world.device), torch.zeros(4, device=world.device)
        streams = [runtime.Stream(), runtime.Stream()]
        runtime._sleep(cycles)
        work = world.irecv(x, 1)
        with runtime.stream(streams[0]):
            first_wait(work)
            first = rig.read(x)
        with runtime.stream(streams[1]):
            work.wait()
            second = rig.read(x)
        was_done = work.is_completed()
        runtime.synchronize()
        return was_done, work.is_completed(), first.tolist(), second.tolist()

    def rank():
        world, seen = cb.init(), []
        for first_wait in (lambda work: work.wait(), lambda work: work.get_future().wait()):
            for cycles in (1, BUSY_CYCLES):
                if world.rank == 1:
                    world.send(torch.ones(4, device=world.device), 0)
                else:
                    seen.append(receive(world, first_wait, cycles))
        return seen[1::2]

    rig.require_peers()
    assert rig.run(rank, 2)[0] == [(False, True, [1] * 4, [1] * 4)] * 2


@on_nccl_and_stand_in
def test_no_future_queues_behind_a_pending_receive(rig):
    def rank():
        world = cb.init()
        runtime, x = torch.get_device_module(world.device), torch.ones(4, device=world.device)
        world.recv(x, 1) if world.rank == 0 else world.send(x, 0)
        dist.all_reduce(x, dist.ReduceOp.MAX)  # connecting would wait for the receive's kernel
        receive = world.irecv(x.clone(), 1) if world.rank == 0 else None
        for _ in range(40):  # more than torch's pool has streams
            future = dist.all_reduce(x, dist.ReduceOp.MAX, async_op=True).get_future()
            future.then(lambda done: done.value()).wait()
        is_free = poll(runtime.current_stream().query, 10)
        world.store.set(f"looked/{world.rank}", "")
        world.store.wait(["looked/0"])
        receive.wait() if receive else world.send(x, 0)
        return is_free

    rig.require_peers()
    assert rig.run(rank, 2) == [True, True]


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
