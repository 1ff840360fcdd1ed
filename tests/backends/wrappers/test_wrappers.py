"""`Wrapper`, and the two backends that are built on it."""

import time

import pytest
import torch

import commbackend as cb
from commbackend.plugin import Wrapper
from commbackend.testing import check_backend
from commbackend_wrappers._link import Link, parse_bandwidth, parse_latency

QUICK = {"rounds": 1, "max_bytes": "16KiB"}


class Counting(Wrapper):
    calls = 0

    def do_all_reduce(self, tensor, op):
        self.calls += 1
        self.inner.do_all_reduce(tensor, op)


class ByHand(cb.Backend):
    """Built on another without `Wrapper`."""

    def do_connect(self):
        self.inner = self.new_inner("shm", range(self.size), "inner")

    def do_isend(self, tensor, dst, tag):
        return self.inner.do_isend(tensor, dst, tag)

    def do_irecv(self, tensor, src, tag):
        return self.inner.do_irecv(tensor, src, tag)

    def do_all_reduce(self, tensor, op):
        self.inner.do_all_reduce(tensor, op)

    def do_close(self):
        self.inner.destroy_process_group()


def test_a_wrapper_gets_every_form_and_what_the_inner_backend_lacks(ranks):
    def rank(world):
        cb.register_backend("counting", Counting)
        cb.register_backend("by_hand", ByHand)
        for spec in ("by_hand", "counting(inner=gloo)", "counting(inner=shm(threads=2))"):
            group = world.new_group(backend=spec)
            group.all_reduce(small := torch.full((2,), world.rank + 1.0).to(torch.float8_e4m3fn))
            group.all_reduce_coalesced(pair := [torch.ones(1), torch.ones(2)])
            assert (small.tolist(), pair[1].tolist()) == ([3, 3], [2, 2])
        return group.calls

    assert min(ranks(rank, 2, "shm")) >= 1


def test_compress_passes_the_check_only_with_a_tolerance():
    dtypes = ["float32", "complex64", "bfloat16", "float8_e5m2", "int64"]
    report = check_backend("compress(dtype=BF16)", 3, dtypes=dtypes, tolerance=0.03, **QUICK)
    assert report.passed, report
    exact = check_backend("compress", ops=["all_reduce", "all_gather"], dtypes=dtypes[::4])
    assert [(each.op, each.dtype) for each in exact.failures] == [("all_reduce", "float32")]
    tight = check_backend("compress", ops=["all_reduce"], dtypes=["float32"], tolerance=1e-5)
    assert not tight.passed


def test_delay_passes_the_check():
    report = check_backend("delay(inner=shm, latency=10us)", dtypes=["float32", "uint16"], **QUICK)
    assert report.passed, report


@pytest.mark.parametrize("inner", ["shm", "hybrid"])
def test_compress_rounds_only_sums_and_still_compares_calls(ranks, inner):
    def rank(world):
        total, largest = torch.full((2,), 1.001), torch.full((2,), 1.001)
        world.all_reduce(total)
        world.all_reduce(largest, cb.ReduceOp.MAX)
        assert (total[0], largest[0]) == (2, torch.tensor(1.001))
        with pytest.raises(cb.MismatchError, match=r"float32(.|\n)*float64"):
            world.all_reduce(total.double() if world.rank else total)

    ranks(rank, 2, f"compress(inner={inner}, dtype=bf16)")


def test_delay_adds_at_least_the_links_time(ranks):
    def rank(world):
        start = time.perf_counter()
        world.all_reduce(x := torch.ones(250))
        world.recv(x, 0) if world.rank else world.send(x + 1, 1)
        world.barrier()
        return time.perf_counter() - start, x[0].item()

    (first, _), (second, value) = ranks(rank, 2, "delay(latency=20ms, bandwidth=100kB/s)")
    assert min(first, second) >= 3 * 0.02 + 2 * 0.01
    assert value == 3


def test_a_links_times():
    link, x = Link(latency=1.0, bandwidth=100), torch.empty(800, dtype=torch.uint8)
    assert link.seconds("do_all_reduce", (x, cb.ReduceOp.SUM), 0, 8) == 3 + 14
    assert link.seconds("do_all_gather", (x, x[:100]), 0, 8) == 3 + 7
    assert link.seconds("do_broadcast", (x, 0), 0, 8) == 3 + 8
    assert link.seconds("do_barrier", (), 0, 1) == 0


def test_rates_as_people_type_them():
    for text in ("10Gbit/s", " 10 gbit ", "10Gbps", "10Gb/s", "1.25GB/s", "1250 MB / s", "10GbE"):
        assert parse_bandwidth(text) == 1.25e9, text
    for text in ("10gb/s", "10", "fast", "0Gbit/s"):
        with pytest.raises(ValueError, match="rate"):
            parse_bandwidth(text)
    assert [*map(parse_latency, ("0", "0 ms", "50us"))] == [0, 0, 50e-6]


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("compress(inner=glo)", "Did you mean 'gloo'"),
        ("compress(dtype=int8)", "unknown value 'int8'"),
        ("delay(inner=shm(timeout=3))", "give it to the wrapper"),
    ],
)
def test_a_bad_option_names_the_cause(spec, cause):
    with pytest.raises(cb.ConfigError, match=cause):
        cb.init(spec)
