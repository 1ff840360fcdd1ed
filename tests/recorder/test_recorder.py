"""The recorder: statistics, the timeline, hooks, profiler ranges and fuller errors."""

import itertools
import json
import os
import re
import signal
import socket
import sys
import time
import weakref

import pytest
import torch

import commbackend as cb
from commbackend import recorder
from commbackend._group.state import state_of
from commbackend.recorder import _job_trace
from commbackend.recorder._entries import Entry, Trait
from commbackend.recorder._lineup import Report, line_up
from commbackend.recorder._timeline import Part, clock_offsets, waited_for, write_trace

ODD_NAME = 'a "b"\\:\n</script> é'


def slices(path):
    trace = json.loads(path.read_text())
    assert trace["otherData"]["format_version"] == 1
    return [event for event in trace["traceEvents"] if event["ph"] == "X"], trace["otherData"]


def recorded_program(world, path):
    r, x = world.rank, torch.ones(256)
    cb.all_reduce(x)
    recorder.start()
    cb.barrier()
    while r and not world.store.check(["first"]):
        time.sleep(0.01)
    time.sleep(0.2) if r else world.store.set("first", "")
    cb.all_reduce(x)
    world.all_reduce(x[::2] if r else x[:128])  # strided on one rank only
    cb.all_reduce(x, async_op=True).wait()
    cb.all_gather_single(torch.empty(512), x)
    with cb.coalescing_manager():
        cb.broadcast(x[:2], 0)
        cb.broadcast(x[2:4], 0)
    group = cb.new_group(group_desc=ODD_NAME)
    works = [group.isend(x, 1 - r), group.irecv(torch.empty(256), 1 - r)]
    assert all(work.wait() for work in works)
    recorder.save_trace(path)
    statistics = recorder.statistics(across_ranks=True)
    recorder.stop()
    cb.all_reduce(x)
    kept = recorder.statistics()
    recorder.reset()
    return statistics, kept, recorder.statistics()


def test_statistics_and_timeline(ranks, backend, tmp_path):
    results = ranks(recorded_program, 2, backend, tmp_path / "trace.json")
    for statistics, kept, after_reset in results:
        assert [(row.op, row.max_bytes, row.calls, row.bytes) for row in statistics.rows] == [
            ("all_gather_single", 2048, 1, 2048),
            ("all_reduce", 512, 1, 512),
            ("all_reduce", 1024, 2, 2048),
            ("barrier", 0, 1, 0),
            ("broadcast_coalesced", 16, 1, 16),
            ("irecv", 1024, 1, 1024),
            ("isend", 1024, 1, 1024),
        ]
        assert statistics.waited_for == results[0][0].waited_for
        assert statistics.waited_for[1] > 0
        assert re.search(
            r"all_reduce +1,024 +2 +2,048 (.|\n)*waited for(.|\n)*rank 1", str(statistics)
        )
        assert (kept.rows, after_reset.rows) == (statistics.rows, ())
    events, about = slices(tmp_path / "trace.json")
    assert about["clock_offsets_ns"] == {"0": 0, "1": 0}
    numbered = [
        [(e["args"].get("number"), e["args"]["call"]) for e in events if e["pid"] == rank][:6]
        for rank in (0, 1)
    ]
    assert numbered[0] == numbered[1]
    assert numbered[0][2] == (3, "all_reduce(SUM, float32, 128 elements)")
    assert {event["args"]["group"] for event in events} == {"world", ODD_NAME}
    for one, other in itertools.combinations(events, 2):
        assert one["tid"] != other["tid"] or one["ts"] + one["dur"] <= other["ts"] + 1e-3


def test_blocking_and_async_calls_are_recorded_alike(alone, tmp_path):
    x, y = torch.ones(6), torch.ones(6)
    recorder.start()
    for async_op in (False, True):
        works = [
            cb.all_reduce(x, torch.distributed.ReduceOp.MAX, async_op=async_op),
            cb.all_reduce_coalesced([x, y], async_op=async_op),
            cb.broadcast(x, 0, async_op=async_op),
            cb.all_gather_single(x, y, async_op=async_op),
            cb.reduce_scatter_single(x, y, async_op=async_op),
            cb.all_to_all_single(x, y, async_op=async_op),
        ]
    works[-1].wait()
    with pytest.raises(TypeError, match="must be a tensor, not int"):
        cb.all_reduce(3)
    recorder.save_trace(tmp_path / "trace.json")
    calls = [(e["args"]["call"], e["args"]["bytes"]) for e in slices(tmp_path / "trace.json")[0]]
    assert calls[:6] == calls[6:]


def test_memory_is_bounded_and_stopping_restores_the_gate(alone, tmp_path):
    plain = vars(state_of(alone).gate)
    recorder.start(capacity=10)
    for size in range(1, 101):
        cb.all_reduce(torch.ones(size))
    recorder.stop()
    recorder.save_trace(tmp_path / "trace.json")
    recorder.start(capacity=50_000)
    recorder.stop()
    assert [e["args"]["number"] for e in slices(tmp_path / "trace.json")[0]] == [*range(91, 101)]
    assert sum(row.calls for row in recorder.statistics().rows) == 100
    assert vars(state_of(alone).gate) == plain
    with pytest.raises(ValueError, match="capacity"):
        recorder.start(capacity=0)


def entry(number, start, end, name="all_reduce"):
    return Entry("1.0:world", number, name, None, None, None, 0, 0, Trait.MEETS, start, end)


def test_clocks_are_aligned_through_the_calls_themselves():
    skew = 5_000_000_000
    parts = {
        0: Part([entry(1, 0, 1010), entry(2, 2000, 2010)], 0),
        1: Part([entry(1, skew + 1000, skew + 1010), entry(2, skew + 2000, skew + 2010)], 0),
    }
    assert clock_offsets(parts) == {0: 0, 1: -skew}
    assert waited_for(parts) == {0: 0, 1: 1e-6}


def test_ranks_that_share_a_clock_are_never_shifted(tmp_path):
    """Each has read the wall clock at another moment, and the calls even suggest a skew."""
    parts = {
        0: Part([entry(1, 10_000, 11_000)], 0, "one clock", 0),
        1: Part([entry(1, 19_000, 20_000)], 0, "one clock", 7_000),
    }
    write_trace(tmp_path / "trace.json", parts)
    events, about = slices(tmp_path / "trace.json")
    assert [event["ts"] for event in events] == [0, 2]
    assert about["clock_offsets_ns"] == {"0": 0, "1": 0}


def test_the_line_up_joins_ranks_that_agree():
    usual = Report([entry(1, 0, 1), entry(2, 2, 3), entry(3, 4, None)], [], "")
    odd = Report([entry(1, 0, 1), entry(2, 2, 3, "barrier"), entry(3, 4, None)], [], "")
    lines = line_up("world", dict.fromkeys(range(100), usual) | {57: odd}, True).splitlines()
    assert re.search(r"rank 7 and 91 more +rank 57$", lines[3])
    assert re.fullmatch(r" +2 +all_reduce\(\) +barrier\(\) +<- first difference", lines[5])


def test_hooks(alone):
    seen, x = [], torch.ones(2, 3)
    with recorder.add_hook(seen.append, lambda call: seen.append((call, x[0, 0].item()))):
        cb.all_gather_single(x, torch.full((2, 3), 7.0))
        cb.new_group().reduce(x, 0, cb.ReduceOp.MAX, async_op=True).wait()
    cb.all_reduce(x)
    before, (after, value), second, _ = seen
    assert (before.op, before.family, before.group) == ("all_gather_single", "all_gather", "world")
    assert (before.shapes, before.bytes, before.seconds, value) == (((2, 3),), 24, None, 7)
    assert after.seconds > 0
    assert (second.reduce_op, second.root, second.group) == (cb.ReduceOp.MAX, 0, "[0]")
    with pytest.raises(TypeError, match="must be a function"):
        recorder.add_hook()


def test_hooks_see_repeated_calls_and_keep_no_tensor(alone):
    seen = []
    with recorder.add_hook(seen.append, seen.append):
        for shape in [(2, 3), (2, 3), (3, 2), (2, 3)]:
            cb.all_reduce(x := torch.ones(shape))
            assert [call.shapes for call in seen[-2:]] == [(shape,)] * 2
            assert (seen[-2].seconds, seen[-1].seconds > 0) == (None, True)
            gone, x = weakref.ref(x), None
            assert gone() is None
    assert len(seen) == 8
    with recorder.add_hook(lambda call: seen.pop() and len(seen) == 5 and cb.barrier()):
        cb.barrier()
        cb.barrier()
        with pytest.raises(ValueError, match="must not communicate"):
            cb.barrier()
    with pytest.raises(cb.PeerError, match="rank 0 left barrier"):
        cb.barrier()


def test_a_hook_that_raises_ends_the_group(alone):
    errors = []
    outer = recorder.add_hook(after=lambda call: errors.append(call.error))
    inner = recorder.add_hook(lambda call: cb.barrier())
    with outer, inner, pytest.raises(ValueError, match="a hook must not communicate") as raised:
        cb.all_reduce(torch.ones(1))
    assert errors == [raised.value]
    with pytest.raises(cb.PeerError, match="rank 0 left all_reduce"):
        cb.barrier()


def test_so_does_one_that_raises_afterwards(alone):
    with recorder.add_hook(after=lambda call: 1 / 0), pytest.raises(ZeroDivisionError):
        cb.barrier()
    with pytest.raises(cb.PeerError, match="ZeroDivisionError"):
        cb.barrier()


def test_profiler_ranges(ranks):
    def run(world):
        recorder.start()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            cb.all_reduce(torch.ones(2))
            cb.broadcast(torch.ones(2), 0, async_op=True).wait()
        return {event.key for event in profile.key_averages()}

    assert {"commbackend::all_reduce", "commbackend::broadcast (start)"} <= ranks(run, 1, "shm")[0]


def lose_rank_1(backend, fate):
    world = cb.init(backend)
    recorder.start()
    group, other = world.new_group(timeout=0.5), world.new_group(group_desc="other")
    group.all_reduce(torch.ones(2))
    if world.rank == 0:
        time.sleep(0.3 * (fate in ("SIGKILL", "SIGSTOP")))
        group.broadcast(torch.ones(3), 1)
    elif fate == "asleep":
        time.sleep(60)
    elif fate == "elsewhere":
        other.barrier()
    elif fate == "different":
        group.all_reduce(torch.ones(3))
    else:
        time.sleep(0.3)
        os.kill(os.getpid(), getattr(signal, fate))


@pytest.mark.parametrize(
    ("backend", "fate", "pattern"),
    [
        (
            "gloo",
            "asleep",
            r"\(not called\) +<- first difference\n  rank 1 is at .*recorder.py:\d+",
        ),
        ("shm", "elsewhere", r"rank 1 is in barrier\(\) on group 'other'"),
        ("shm", "different", r"all_reduce\(SUM, float32, 3 elements\) \[unfinished\] +<- first"),
        ("shm", "SIGKILL", r"\(not called\) +<- first difference\n  no answer from rank 1"),
        ("shm", "SIGSTOP", r"\(not called\) +<- first difference\n  no answer from rank 1"),
    ],
)
def test_an_error_lines_up_the_last_calls(processes, backend, fate, pattern):
    error = processes(lose_rank_1, 2, backend, fate, wait_for=[0])[0].error
    assert isinstance(error, cb.CommError)
    assert re.search(r"1 +(all_reduce\(SUM, float32, 2 elements\) *){2}\n", str(error)), str(error)
    assert re.search(r"2 +broadcast\(float32, 3 elements, root 1\) \[unfinished\]", str(error))
    assert re.search(pattern, str(error)), str(error)


def test_a_wait_that_times_out_has_them_too(ranks):
    def run(world):
        recorder.start()
        if world.rank == 1:
            world.recv(torch.ones(1), 0)
            return world.barrier()
        work = world.barrier(async_op=True)
        with pytest.raises(cb.CommTimeoutError) as raised:
            work.wait(0.3)
        world.send(torch.ones(1), 1)
        work.wait()
        return str(raised.value)

    text = ranks(run, 2, "shm")[0]
    assert "rank 1 last sent and received: recv(float32, 1 elements, peer 0) [unfinished]" in text


def test_nobody_uses_the_store_once_its_host_has_left(processes, tmp_path):
    def run(port):
        os.dup2(os.open(tmp_path / "errors", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
        world = cb.init("shm", init_method=f"tcp://127.0.0.1:{port}")
        recorder.start()
        world.new_group([1])
        world.barrier()
        time.sleep(0.5 * world.rank)

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    outcomes = processes(run, 2, port, env={"TORCHELASTIC_USE_AGENT_STORE": "False"})
    assert [outcome.exit_code for outcome in outcomes] == [0, 0]
    assert "TCPStore" not in (tmp_path / "errors").read_text()


def end_a_job(ending):
    _job_trace._ANSWER_SECONDS = 0.3 if ending == "killed" else 5
    world = cb.init("shm")
    cb.all_reduce(torch.ones(2))
    if ending == "late" and world.rank == 1:
        time.sleep(0.2)
        cb.new_group([1]).barrier()
    elif ending == "raises":
        if world.rank == 0:
            time.sleep(60)
        sys.last_value = RuntimeError("as the interpreter leaves it")
    elif ending == "killed":
        if world.rank == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        cb.barrier()


@pytest.mark.parametrize(
    ("ending", "wait_for", "expected", "missing"),
    [
        ("late", [0], [(0, "all_reduce"), (1, "all_reduce"), (1, "barrier")], []),
        ("raises", [1], [(0, "all_reduce"), (1, "all_reduce")], []),
        ("killed", [1], [(0, "all_reduce"), (1, "all_reduce"), (1, "barrier")], []),
    ],
)
def test_the_variable_writes_a_trace(processes, tmp_path, ending, wait_for, expected, missing):
    path = tmp_path / "job trace.json"
    processes(end_a_job, 2, ending, env={"COMMBACKEND_TRACE": str(path)}, wait_for=wait_for)
    events, about = slices(path)
    assert [(event["pid"], event["name"]) for event in events] == expected
    assert about["missing_ranks"] == missing
    assert list(tmp_path.iterdir()) == [path]
