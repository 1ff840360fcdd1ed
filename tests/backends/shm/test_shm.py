"""What is particular to shm: its options, its memory, its threads and who may attach."""

import gc
import itertools
import os
import re
import threading
import time
from pathlib import Path

import pytest
import torch
from usage import reserved_bytes
from waiting import eventually

import commbackend as cb
from commbackend_shm import _handover


def shared_bytes():
    """The size of this process's mappings of the groups' memory files."""
    spans = re.findall(
        r"^(\w+)-(\w+) .*memfd:commbackend", Path("/proc/self/maps").read_text(), re.MULTILINE
    )
    return sum(int(end, 16) - int(start, 16) for start, end in spans)


def resources():
    gc.collect()
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    kib = int(status["VmRSS"].split()[0])
    return len(os.listdir("/proc/self/fd")), int(status["Threads"]), shared_bytes(), kib


def noise(count, rank, dtype=torch.float32):
    return torch.randn(count, generator=torch.Generator().manual_seed(rank)).to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_bits_depend_on_no_option_and_no_tier(ranks, dtype):
    def rank(world):
        results = []
        for options in (
            "",
            "one_shot=256KiB,buffer=1MiB",
            "chunk=192,one_shot=0,stream=0",
            "simd=baseline",
            "route=memory",
            "domains=2",
            "threads=3,lane=1KiB",
            f"threads={2 + world.rank},lane=1KiB",
        ):
            results.append(noise(30_011, world.rank, dtype))
            world.new_group(backend=f"shm({options})").all_reduce(results[-1])
        results.append(world.symmetric_empty(30_011, dtype).copy_(noise(30_011, world.rank, dtype)))
        world.all_reduce(results[-1])
        return results

    a, b, c = (noise(30_011, r, dtype).float() for r in range(3))
    for results in ranks(rank, 3, "shm"):
        assert all(torch.equal(result, (a + b + c).to(dtype)) for result in results)


def test_a_rank_that_flushes_denormals_gets_the_same_bits(ranks):
    def rank(world):
        tensors = [torch.full([count], 1e-40) for count in (3, 300_000)]
        torch.set_flush_denormal(world.rank == 1)
        try:
            group = world.new_group(backend="shm(threads=2,lane=4KiB)")
            for tensor in tensors:
                group.all_reduce(tensor)
                group.all_reduce(tensor, async_op=True).get_future().wait()
            still_flushes = (tensors[0] * 2).view(torch.int32)[0].item() == 0
        finally:
            torch.set_flush_denormal(False)
        return torch.cat(tensors).view(torch.int32).unique().tolist(), still_flushes

    bits = [4 * torch.tensor(1e-40).view(torch.int32).item()]
    assert ranks(rank, 2, "shm") == [(bits, False), (bits, True)]


def test_a_group_reserves_only_what_it_uses(ranks):
    def rank(world):
        sizes, tensor = [reserved_bytes()], torch.ones(1000)
        groups = [world.new_group() for _ in range(4)]
        for use in (
            lambda: [group.barrier() for group in groups],
            lambda: groups[0].all_reduce(tensor),
            lambda: groups[1].recv(tensor, 0) if world.rank else groups[1].send(tensor, 1),
        ):
            use()
            sizes.append(reserved_bytes())
        return [after - before >= 512 << 10 for before, after in itertools.pairwise(sizes)]

    assert ranks(rank, 2, "shm") == [[False, True, True], [False, True, False]]


def test_bad_options_raise_on_every_rank(ranks):
    causes = {
        "buffer=100": "'buffer' must be at least 256 bytes",
        "chunk=8": "'chunk' must be from 64 bytes",
        "threads=99": "at most 16",
        "chunk={rank}28KiB": "differ between ranks",
    }

    def rank(world):
        for options, cause in causes.items():
            with pytest.raises(cb.ConfigError, match=cause):
                world.new_group(backend=f"shm({options.format(rank=world.rank)})")
        return len(causes)

    assert ranks(rank, 2, "shm") == [4, 4]


@pytest.mark.parametrize(
    "count", [1 << 23, pytest.param(1 << 28, marks=pytest.mark.slow)], ids=["32 MiB", "1 GiB"]
)
def test_staging_is_bounded(ranks, count):
    def rank(world):
        tensor = torch.ones(count)
        before = resources()[3]
        world.all_reduce(tensor)
        return shared_bytes() // world.size, (resources()[3] - before) << 10, tensor[-1].item()

    for per_rank, growth, last in ranks(rank, 2, "shm"):
        assert 0 < per_rank <= 16 << 20
        assert growth <= 16 << 20
        assert last == 2


def test_it_opens_no_port_and_no_gloo(processes):
    def rank():
        def sockets():
            links = [os.readlink(fd) for fd in Path("/proc/self/fd").iterdir() if fd.exists()]
            return sum(link.startswith("socket:") for link in links)

        before = sockets()
        cb.init("shm").new_group().barrier()
        threads = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
        return sockets() - before, [name for name in threads if "gloo" in name]

    assert [outcome.value for outcome in processes(rank, 2)] == [(1, [])] * 2  # the store's link


def test_32_ranks_on_few_cores(ranks):
    def rank(world):
        small, large = torch.tensor([world.rank]), torch.arange(200_000) * world.rank
        spread, column = torch.empty(32, dtype=torch.int64), torch.arange(32) + 100 * world.rank
        world.all_reduce(small)
        world.all_reduce(large)
        world.all_to_all_single(spread, column)
        sent = world.isend(torch.tensor([world.rank]), (world.rank + 1) % 32)
        world.recv(column[:1])
        sent.wait()
        right = torch.equal(large, torch.arange(200_000) * 496)
        return small.item(), right, spread.tolist(), column[0].item()

    assert ranks(rank, 32, "shm") == [
        (496, True, [r + 100 * peer for peer in range(32)], (r - 1) % 32) for r in range(32)
    ]


@pytest.mark.parametrize(
    ("calls", "groups"), [(3000, 20), pytest.param(1_000_000, 1000, marks=pytest.mark.slow)]
)
def test_memory_descriptors_and_threads_stay_flat(ranks, calls, groups):
    def work(world, calls, groups):
        small, large, peer = torch.zeros(4), torch.zeros(10_000), 1 - world.rank
        mix = [
            lambda: world.all_reduce(small),
            lambda: world.all_reduce(large, async_op=True).get_future().wait(),
            lambda: world.broadcast(large[::2], 0),
            lambda: world.all_gather([small[:1], small[1:2]], small[3:]),
            lambda: world.all_gather_object([None, None], "text"),
            lambda: world.send(small, peer) if world.rank else world.recv(small),
            lambda: world.isend(large[:4], peer) and world.irecv(small, peer).wait(),
        ]
        for index in range(calls):
            mix[index % len(mix)]()
        for _ in range(groups):
            group = world.new_group()
            group.all_reduce(group.symmetric_empty(10_000).zero_(), async_op=True)
            group.destroy_process_group()
        eventually(lambda: all(each.name != "commbackend-store" for each in threading.enumerate()))
        return resources()

    def rank(world):
        for late in range(2):  # the worker threads start with the first call that has to wait
            time.sleep(0.1 * (world.rank == late))
            world.all_reduce(torch.zeros(10_000), async_op=True).get_future().wait()
        return work(world, 1000, 5), work(world, calls, groups)

    for before, after in ranks(rank, 2, "shm", timeout=280):
        assert after[:3] == before[:3]
        assert after[3] - before[3] < 4096  # KiB


def test_a_call_from_a_second_thread_waits_its_turn(ranks):
    def rank(world):
        tensors = [torch.empty(50_000) for _ in range(2)]
        sums = set()

        def loop(tensor):
            for _ in range(200):
                world.all_reduce(tensor.fill_(world.rank + 1))
                sums.update(tensor.unique().tolist())

        threads = [threading.Thread(target=loop, args=(tensor,)) for tensor in tensors]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
        return sums

    assert ranks(rank, 2, "shm") == [{3}, {3}]


def test_only_the_token_gets_the_memory():
    with open(__file__) as file, _handover.offering([file.fileno()]) as (name, token):
        with pytest.raises(OSError, match="refused"):
            _handover.fetch((name, token[::-1]), 5)
        (fd,) = _handover.fetch((name, token), 5)
        assert os.path.sameopenfile(fd, file.fileno())
        os.close(fd)
    with pytest.raises(ConnectionRefusedError):
        _handover.fetch((name, token), 5)


@pytest.mark.skipif(os.geteuid() != 0, reason="becoming another user needs root")
@pytest.mark.parametrize("taker_checks", [True, False])
def test_another_user_cannot_attach_even_with_the_token(processes, taker_checks):
    def stranger(ticket):
        os.seteuid(65534)
        if not taker_checks:
            _handover._is_same_user = lambda link: True
        try:
            return _handover.fetch(ticket, 5)
        except OSError:
            return "refused"
        finally:
            os.seteuid(0)

    with open(__file__) as file, _handover.offering([file.fileno()]) as ticket:
        assert processes(stranger, 1, ticket)[0].value == "refused"


def test_the_native_entry_takes_plain_tensors_and_declines_lazy_flags(ranks):
    def rank(world):
        plain, pair = torch.ones(2), torch.ones(2, dtype=torch.complex64)
        negated = torch._neg_view(plain)
        tensors = [plain, torch.nn.Parameter(plain), pair, negated, torch.nn.Parameter(negated)]
        tensors += [pair.conj(), pair[:1].conj().imag, torch.ones(4)[::2]]
        entry = world._commbackend_native_path().entry("all_reduce", lambda *_: "declined", False)
        return [entry(tensor, cb.ReduceOp.SUM, False) is None for tensor in tensors]

    assert ranks(rank, 1, "shm") == [[True] * 3 + [False] * 5]
