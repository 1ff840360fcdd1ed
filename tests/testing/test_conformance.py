"""The backends pass the conformance suite, and the suite catches planted faults."""

import os
import threading

import pytest
import torch
from store_backend import Minimal

import commbackend as cb
import commbackend_shm
from commbackend.testing import check_backend, check_group

SUM, AVG, MAX = cb.ReduceOp.SUM, cb.ReduceOp.AVG, cb.ReduceOp.MAX
# At each further world size, a few dtypes of each kind stand for the rest.
SOME_DTYPES = "float32,bfloat16,int64,uint8,bool,complex64"
QUICK = {"rounds": 1, "max_bytes": "64KiB"}


def assert_conforms(spec, world_size, **options):
    report = check_backend(spec, world_size, **{"rounds": 1, "seed": world_size, **options})
    assert {result.status for result in report.results} == {"passed"}, str(report)


@pytest.mark.parametrize("world_size", [1, 2, 3, pytest.param(4, marks=pytest.mark.slow)])
def test_shm(world_size):
    assert_conforms("shm", world_size, dtypes=None if world_size == 3 else SOME_DTYPES)


@pytest.mark.parametrize("world_size", [1, 2, 3, pytest.param(5, marks=pytest.mark.slow)])
def test_ucx(world_size):
    assert_conforms("ucx", world_size, dtypes="bfloat16,int64", max_bytes="2MiB")


@pytest.mark.parametrize("world_size", [1, 2, 3, pytest.param(4, marks=pytest.mark.slow)])
def test_gloo(world_size):
    if world_size == 2:
        assert_conforms("gloo", world_size, max_bytes="1MiB")
    else:
        assert_conforms("gloo", world_size, dtypes="float32,int64", max_bytes=256)


@pytest.mark.slow
@pytest.mark.parametrize("world_size", [1, 2, 3, 4, 5])
def test_the_whole_suite(backend, world_size):
    assert_conforms(backend, world_size, rounds=3, max_bytes="16MiB")


@pytest.mark.parametrize("level", ["baseline", "avx2", "avx512"])
def test_shm_at_each_simd_level(level):
    if level not in commbackend_shm.simd_levels():
        pytest.skip(f"this CPU lacks {level}")
    assert_conforms(f"shm(simd={level})", 3, ops="all_reduce,reduce_scatter_single", rounds=2)


@pytest.mark.parametrize("spec", ["shm(chunk=256,one_shot=128)", "shm(threads=2,lane=1KiB)"])
def test_shm_with_small_chunks_and_lanes(spec):
    assert_conforms(spec, 3, dtypes="float32,bfloat16,int8", max_bytes="64KiB")


def check_plugin(cls, world_size=2, **options):
    """In threads of this process, as under torch_xla.launch, on groups built by hand."""
    store, reports = torch.distributed.HashStore(), {}

    def rank_main(rank):
        group = cls(store, rank, world_size, timeout=5)
        reports[rank] = check_group(group, **QUICK | options)
        group.destroy_process_group()

    threads = [threading.Thread(target=rank_main, args=(rank,)) for rank in range(world_size)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert list(reports.values()) == [reports[0]] * world_size
    return reports[0]


@pytest.fixture
def register(monkeypatch):
    monkeypatch.setattr("commbackend._setup.registry.registered", {})
    return cb.register_backend


def test_three_methods_make_a_whole_backend(register):
    register("minimal", Minimal)
    report = check_backend(
        "minimal", 3, timeout=5, dtypes=SOME_DTYPES + ",uint64,float8_e4m3fn", **QUICK
    )
    assert report.passed, str(report)
    others = [(r.op, r.status, r.detail) for r in report.results if r.status != "passed"]
    assert others == [("any_source", "unsupported", "a key names its sender")]


class BytesOnly(Minimal):
    unsupported = {"p2p": "it has only collectives"}  # noqa: RUF012

    def can_move(self, dtype):
        return dtype == torch.uint8

    def can_reduce(self, dtype, op):
        return False


def test_a_transport_of_bytes_without_transfers(register):
    register("bytes_only", BytesOnly)
    report = check_backend("bytes_only", 2, timeout=5, dtypes="float16,complex128", **QUICK)
    assert report.passed, str(report)
    assert {result.op for result in report.results if result.status == "unsupported"} == {
        *("send_recv", "batch_isend_irecv", "message_order"),
        *("tags", "any_source", "pending_transfers"),
    }


class LosesTheTailOfAChunk(Minimal):
    def do_broadcast(self, tensor, root):
        super().do_broadcast(tensor[:-1] if tensor.nbytes == 32768 + 4 else tensor, root)


class WritesPastTheEnd(Minimal):
    def do_all_reduce(self, tensor, op):
        super().do_all_reduce(tensor, op)
        if len(tensor):
            tensor.as_strided((1,), (1,), tensor.untyped_storage().nbytes() // 4 - 1).zero_()


class RoundsByRank(Minimal):
    """Each rank adds its own term first."""

    def do_all_reduce(self, tensor, op):
        if op is not SUM:
            return super().do_all_reduce(tensor, op)
        rows = tensor.new_empty(self.size, len(tensor))
        self.do_all_gather(rows.view(-1), tensor)
        tensor.copy_(sum(rows.roll(-self.rank, 0)))


class DropsNan(Minimal):
    def do_all_reduce(self, tensor, op):
        if op is MAX:
            tensor.masked_fill_(tensor.isnan(), -torch.inf)
        super().do_all_reduce(tensor, op)


class AveragesAfterOverflow(Minimal):
    def do_all_reduce(self, tensor, op):
        super().do_all_reduce(tensor, SUM if op is AVG else op)
        if op is AVG:
            tensor.div_(self.size, rounding_mode="trunc")


class ReducesEverywhere(Minimal):
    def do_reduce(self, tensor, op, root):
        self.do_all_reduce(tensor, op)


class WrongOnOneRank(Minimal):
    def do_all_gather(self, output, input):
        super().do_all_gather(output, input)
        if self.rank == 2:
            output.copy_(output.roll(len(input)))


class IgnoresTags(Minimal):
    def next_key(self, src, dst, tag):
        return super().next_key(src, dst, min(tag, 0))


class SkipsTheBarrier(Minimal):
    def do_barrier(self):
        pass


@pytest.mark.parametrize(
    ("cls", "op", "dtype", "detail"),
    [
        (LosesTheTailOfAChunk, "sizes", "float32", "element 8192 is"),
        (WritesPastTheEnd, "all_reduce", "float32", "memory outside the view"),
        (RoundsByRank, "all_reduce", "float32", "different bits"),
        (DropsNan, "all_reduce", "float32", "not nan"),
        (AveragesAfterOverflow, "all_reduce", "int64", "AVG"),
        (ReducesEverywhere, "reduce", "int32", "in an input"),
        (WrongOnOneRank, "all_gather_single", "int16", "rank 2: all_gather_single"),
        (IgnoresTags, "tags", "float32", "with tags"),
        (SkipsTheBarrier, "barrier", "float32", "returned before rank"),
    ],
)
def test_a_planted_fault_is_caught(cls, op, dtype, detail):
    (failure,) = check_plugin(cls, 3, ops=[op], dtypes=[dtype], rounds=6).failures
    assert detail in failure.detail


class RaisesOnOneRank(Minimal):
    def do_connect(self):
        self.inner = self.new_inner("gloo", range(self.size), "transport")

    def do_isend(self, tensor, dst, tag):
        return self.inner.do_isend(tensor, dst, tag)

    def do_irecv(self, tensor, src, tag):
        return self.inner.do_irecv(tensor, src, tag)

    def do_abort(self, cause):
        self.inner.do_abort(cause)

    def do_close(self):
        self.inner.destroy_process_group()

    def do_all_gather_list(self, outputs, input):
        if self.rank == 1:
            raise KeyError("planted")
        super().do_all_gather_list(outputs, input)


def test_the_suite_goes_on_after_a_call_raises(register):
    register("raises", RaisesOnOneRank)
    report = check_backend("raises", 2, ops="gather,all_gather,all_to_all", dtypes="int8", **QUICK)
    assert [result.status for result in report.results] == ["passed", "failed", "passed"]
    assert not report
    assert "all_gather on int8: rank 1: all_gather(int8" in str(report)
    assert "KeyError: 'planted'" in str(report)


class Crashes(Minimal):
    def do_barrier(self):
        os._exit(3) if self.rank else super().do_barrier()


def test_a_crash_is_an_error_that_names_the_rank(register):
    register("crashes", Crashes)
    with pytest.raises(cb.PeerError, match="rank 1 exited with code 3"):
        check_backend("crashes", ops="barrier")


def test_the_suite_leaves_the_global_generator_alone():
    before = torch.get_rng_state()
    report = check_plugin(Minimal, ops=[" All_Reduce ", "objects"], dtypes=[torch.float32])
    assert [(r.op, r.dtype, r.status) for r in report.results] == [
        ("all_reduce", "float32", "passed"),
        ("objects", None, "passed"),
    ]
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ops": ["allreduce"]}, "Did you mean 'all_reduce'"),
        ({"dtypes": "bfloat"}, "Did you mean 'bfloat16'"),
        ({"dtypes": []}, "at least one dtype"),
        ({"rounds": 0}, "at least 1"),
        ({"max_bytes": "lots"}, "not a size"),
    ],
)
def test_a_bad_choice_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        check_backend("gloo", **options)
