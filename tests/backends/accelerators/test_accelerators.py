"""The results of calls on NCCL and XCCL, and the device that they take."""

import pytest
import torch
import torch.distributed as dist
from accelerator_rig import StreamGloo, on_nccl, rigs

import commbackend as cb
from commbackend import ReduceOp, nested
from commbackend._cli import main
from commbackend_torch._streamed import AcceleratorBackend


def exercise(world):
    rank, size = world.rank, world.size

    def ramp(count, of=rank):
        return torch.arange(count, dtype=torch.float32, device=world.device) + 10 * of

    def check(actual, expected):
        assert [part.tolist() for part in actual] == [part.tolist() for part in expected]

    def total(count):
        return sum(ramp(count, r) for r in range(size))

    everyone = torch.cat([ramp(2, r) for r in range(size)])
    x, y, z = ramp(3), ramp(3), ramp(3)
    work = world.all_reduce(x, async_op=True)
    future = world.all_reduce(y, ReduceOp.MAX, async_op=True).get_future()
    work.wait()
    check(x, total(3))
    check(future.wait(), [ramp(3, size - 1)])
    assert work.wait(30)
    assert work.is_completed()
    world.reduce(z, 0)
    if rank == 0:
        check(z, total(3))

    sums, copies = [ramp(2), ramp(5)], [ramp(2), ramp(5)]
    wholes, parts = [ramp(2 * size), ramp(2 * size)], [ramp(2), ramp(2)]
    with world.coalescing_manager(async_ops=True) as block:
        for tensor in sums:
            world.all_reduce(tensor)
        for tensor in copies:
            world.broadcast(tensor, size - 1)
        for whole in wholes:
            world.all_gather_single(whole, ramp(2))
        for part in parts:
            world.reduce_scatter_single(part, ramp(2 * size))
    block.wait()
    check(sums, [total(2), total(5)])
    check(copies, [ramp(2, size - 1), ramp(5, size - 1)])
    check(wholes, [everyone] * 2)
    check(parts, [total(2 * size).chunk(size)[rank]] * 2)

    output = ramp(size)
    world.all_to_all_single(output, ramp(size))
    check(output, everyone[::2] + rank)
    bits = torch.tensor([1 << rank], dtype=torch.int16, device=world.device)
    world.all_reduce(bits, ReduceOp.BOR)
    assert bits.item() == 2**size - 1

    # A ring of batches; then a batch that meets single calls, while the other ranks sit out.
    before, after, received = (rank - 1) % size, (rank + 1) % size, ramp(4)
    ring = [cb.P2POp(cb.isend, ramp(4), after), cb.P2POp(cb.irecv, received, before)]
    for work in world.batch_isend_irecv(ring):
        work.wait()
    check(received, ramp(4, before))
    if size > 1 and rank == 0:
        for work in world.batch_isend_irecv([cb.P2POp(cb.isend, ramp(n), 1) for n in (2, 3)]):
            work.wait()
    for count in (2, 3) if rank == 1 else ():
        world.recv(received := ramp(count), 0)
        check(received, ramp(count, 0))

    objects = [None] * size
    world.all_gather_object(objects, rank)
    assert objects == list(range(size))
    if size > 1 and rank == 0:
        world.send_object_list(["note"], 1)
    if rank == 1:
        world.recv_object_list(notes := [None], 0)
        assert notes == ["note"]
    world.barrier()
    world.barrier(async_op=True).wait()
    world.monitored_barrier()
    if isinstance(world, AcceleratorBackend):
        with pytest.raises(cb.UnsupportedError, match="no tags"):
            world.isend(x, after, tag=1)
        with pytest.raises(cb.UnsupportedError, match="any source"):
            world.irecv(x)


@rigs()
@pytest.mark.parametrize("size", [1, None])
def test_every_kind_of_call(rig, size):
    rig.run(lambda: exercise(cb.init()), size)


def test_a_plugin_on_streams(processes):
    def rank():
        cb.register_backend("streams", StreamGloo)
        exercise(cb.init("streams"))

    outcomes = processes(rank, 3, stop_on_failure=True)
    assert [(o.traceback, o.exit_code) for o in outcomes] == [("", 0)] * 3


@rigs(cpu_marks=pytest.mark.slow)
def test_conformance(rig, tmp_path):
    command = ["check", "--rounds", "1", "--json", str(tmp_path / "check.json")]
    assert rig.run(lambda: main(command), timeout=240) == [0] * rig.size


@rigs(cpu_marks=pytest.mark.slow)
def test_bench_finds_no_wrong_element(rig):
    command = ["bench", "-C", "all", "-b", "1K", "-e", "1M", "-f", "1024", "--batches", "1"]
    assert rig.run(lambda: main([*command, "--iters", "2"])) == [0] * rig.size


@rigs()
def test_at_first_contact_a_batch_meets_single_calls(rig):
    def rank():
        world = cb.init(timeout=30)
        own = torch.full((3,), world.rank + 1.0, device=world.device)
        other = torch.zeros_like(own)
        if world.rank == 0:
            batch = [cb.P2POp(cb.isend, own, 1), cb.P2POp(cb.irecv, other, 1)]
            for work in world.batch_isend_irecv(batch):
                work.wait()
        else:
            world.recv(other, 0)
            world.send(own, 0)
        return other.tolist()

    rig.require_peers()
    assert rig.run(rank, 2) == [[2] * 3, [1] * 3]


@rigs()
def test_the_mean_in_a_group_of_one_is_whole(rig):
    def rank():
        world = cb.init()
        whole = torch.ones(131_073, device=world.device)
        world.reduce_scatter_single(part := torch.zeros_like(whole), whole, ReduceOp.AVG)
        return part.sum().item()

    assert rig.run(rank, 1) == [131_073]


@rigs()
def test_nested_helpers_and_symmetric_tensors(rig):
    def rank():
        world = cb.init()
        device, size = world.device, world.size
        batch = {"ids": torch.arange(world.rank + 1, device=device)}
        gathered = nested.gather(batch)["ids"]
        assert gathered.tolist() == [i for rank in range(size) for i in range(rank + 1)]
        loss = nested.reduce({"loss": torch.tensor(world.rank + 1.0, device=device)}, "sum")["loss"]
        assert loss.item() == size * (size + 1) / 2
        state = nested.broadcast([torch.full((2,), world.rank + 7, device=device)])[0]
        assert state.tolist() == [7, 7]
        assert nested.gather_object([world.rank]) == list(range(size))
        shared = world.symmetric_empty((2, 2), torch.float32).fill_(1)
        world.all_reduce(shared)
        assert world.symmetric_empty(0).numel() == 0
        assert gathered.device == loss.device == state.device == shared.device == device
        world.destroy_process_group()
        assert shared.tolist() == [[size] * 2] * 2

    rig.run(rank)


@on_nccl
def test_a_backend_for_each_device(rig):
    def rank():
        world = cb.init("cpu:shm,cuda:nccl")
        on_host, on_gpu = torch.ones(2), torch.ones(2, device="cuda")
        works = [dist.all_reduce(tensor, async_op=True) for tensor in (on_gpu, on_host)]
        for work in works:
            work.wait()
        torch.cuda._sleep(500_000_000)
        dist.barrier(device_ids=[on_gpu.device.index])
        return world.get_backend(), on_host.tolist(), torch.cuda.current_stream().query()

    assert rig.run(rank) == [("cpu:shm,cuda:nccl", [rig.size] * 2, True)] * rig.size


@on_nccl
def test_the_programs_device_and_options_stand(rig):
    def rank():
        device = torch.device("cuda", torch.cuda.device_count() - 1)
        torch.cuda.set_device(device)
        settings = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        settings.config.max_ctas = 3
        dist.init_process_group("commbackend", device_id=device, pg_options=settings)
        world = cb.get_world_group()
        taken = world._group.options
        return world.device == device, taken.is_high_priority_stream, taken.config.max_ctas

    assert rig.run(rank, 1) == [(True, True, 3)]


@on_nccl
def test_more_ranks_than_devices_is_refused(rig, processes):
    for outcome in processes(lambda: cb.init("nccl"), torch.cuda.device_count() + 1):
        assert isinstance(outcome.error, cb.BackendUnavailableError)
        assert "one rank per device" in str(outcome.error)
