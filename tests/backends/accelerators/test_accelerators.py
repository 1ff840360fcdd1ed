"""NCCL and XCCL where there is a device, and their code on Gloo and CPU streams everywhere."""

import pytest
import torch
import torch.distributed as dist

import commbackend as cb
from commbackend import ReduceOp
from commbackend._setup.registry import backend_class, unavailable_reason
from commbackend_torch import TorchGlooBackend
from commbackend_torch._accelerators import AcceleratorBackend


class StreamGloo(TorchGlooBackend):
    async_mode = "stream"


class GroupingGloo:
    """A Gloo process group with the one thing that it lacks of NCCL's: grouped calls."""

    def __init__(self, *arguments):
        self.group, self.works = dist.ProcessGroupGloo(*arguments), []

    def __getattr__(self, name):
        method = getattr(self.group, name)

        def call(*arguments):
            self.works.append(method(*arguments))
            return self.works[-1]

        return call

    def _start_coalescing(self):
        self.works = []

    def _end_coalescing(self):
        return GroupedWork(self.works)


class GroupedWork:
    def __init__(self, works):
        self.works = works

    def wait(self):
        while self.works:
            self.works.pop(0).wait()

    def is_completed(self):
        return not self.works


class AcceleratorOnGloo(AcceleratorBackend):
    def _bind_device(self):
        return torch.device("cpu")

    def _create_group(self, *arguments):
        return GroupingGloo(*arguments)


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
    world.barrier()
    world.barrier(async_op=True).wait()
    world.monitored_barrier()
    if isinstance(world, AcceleratorBackend):
        with pytest.raises(cb.UnsupportedError, match="no tags"):
            world.isend(x, after, tag=1)
        with pytest.raises(cb.UnsupportedError, match="any source"):
            world.irecv(x)


@pytest.mark.parametrize("cls", [StreamGloo, AcceleratorOnGloo])
@pytest.mark.parametrize("size", [1, 3])
def test_on_cpu_streams(processes, cls, size):
    def rank():
        cb.register_backend("streams", cls)
        exercise(cb.init("streams"))

    outcomes = processes(rank, size, stop_on_failure=True)
    assert [(o.traceback, o.exit_code) for o in outcomes] == [("", 0)] * size


@pytest.fixture(params=["nccl", "xccl"])
def accelerator(request):
    """The backend's name, and how many devices it has."""
    if reason := unavailable_reason(request.param):
        pytest.skip(reason)
    runtime = torch.get_device_module(backend_class(request.param).device_types[0])
    return request.param, runtime.device_count()


def test_on_devices(ranks, accelerator):
    name, devices = accelerator
    ranks(exercise, min(devices, 4), name, timeout=240)


def test_symmetric_tensors(ranks, accelerator):
    def rank(world):
        x = world.symmetric_empty((2, 2), torch.float32).fill_(1)
        world.all_reduce(x)
        return x.device == world.device, x.tolist(), world.symmetric_empty(0).numel()

    name, devices = accelerator
    size = min(devices, 4)
    assert ranks(rank, size, name, timeout=240) == [(True, [[size] * 2] * 2, 0)] * size


def test_more_ranks_than_devices_is_refused(processes, accelerator):
    name, devices = accelerator
    for outcome in processes(lambda: cb.init(name), devices + 1, timeout=240):
        assert isinstance(outcome.error, cb.BackendUnavailableError)
        assert "one rank per device" in str(outcome.error)


@pytest.mark.parametrize("accelerator", ["nccl"], indirect=True)
def test_the_host_waits_for_nothing(ranks, accelerator):
    def rank(world):
        x = torch.ones(4, device="cuda")
        world.all_reduce(x)  # creates the communicator
        world.all_reduce(x, async_op=True).wait()
        world.barrier()
        torch.cuda._sleep(2_000_000_000)
        world.all_reduce(x)
        work = world.all_reduce(x, async_op=True)
        work.wait()
        world.barrier(async_op=True)
        return x.device.index, work.is_completed(), x.tolist()

    assert ranks(rank, 1, "nccl", timeout=240) == [(0, False, [1] * 4)]
