"""What torch offers a backend beyond Gloo's programs: timeouts, shrinking, PREMUL_SUM, tracing."""

import os
import sys
import time
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from scenarios import Scenarios, check
from torch.testing import assert_close

import commbackend as cb
from commbackend._base import torch_internals
from commbackend._base.torch_internals import HAS_WHOLE_BACKENDS

W = 2
scenario = Scenarios()
MODERN = torch_internals.HAS_PYTHON_BACKENDS
modern = pytest.mark.skipif(not MODERN, reason="it needs torch 2.14")
SHORT, LONG = timedelta(seconds=0.3), timedelta(minutes=30)


def mine(count=1):
    return torch.full((count,), dist.get_rank() + 1.0)


def late(call, seconds=0.6):
    time.sleep(seconds * dist.get_rank())
    return call()


def set_timeout(group, timeout):
    dist.set_timeout(timeout, group) if hasattr(dist, "set_timeout") else group.set_timeout(timeout)


def all_reduce_within(group, timeout):
    options = dist.AllreduceOptions()
    options.timeout = timeout
    return group.allreduce([x := mine()], options).wait() and x


@scenario
def a_subgroup_has_its_own_timeout():
    set_timeout(dist.group.WORLD, SHORT)
    group = dist.new_group(timeout=LONG)
    late(lambda: dist.barrier(group))


@scenario
def a_timeout_can_be_changed():
    set_timeout(group := dist.new_group(), SHORT)
    set_timeout(group, LONG)
    late(lambda: dist.all_reduce(mine(), group=group))
    set_timeout(group, SHORT)
    if dist.get_rank() == 0:
        with pytest.raises(cb.CommTimeoutError, match="rank 1"):
            dist.all_reduce(mine(), group=group)
    dist.barrier()


@scenario
def a_call_has_its_own_timeout():
    set_timeout(impatient := dist.new_group(), SHORT)
    assert late(lambda: all_reduce_within(impatient, LONG)) == 3
    assert impatient.backend.timeout == SHORT.total_seconds()
    patient = dist.new_group()
    if dist.get_rank() == 0:
        with pytest.raises(cb.CommTimeoutError, match="rank 1"):
            all_reduce_within(patient, SHORT)
    dist.barrier()


@scenario
def premul_sum():
    half, rank = dist._make_nccl_premul_sum(0.5), dist.get_rank()
    dist.all_reduce(x := 2 * mine(), half)
    assert x == 3
    dist.reduce(x := 2 * mine(), 1, dist._make_nccl_premul_sum(torch.tensor([0.5])))
    assert x == (2, 3)[rank]
    dist.reduce_scatter_tensor(x, whole := 2 * mine(2), half, async_op=True).wait()
    assert_close([x, whole], [torch.tensor([3.0]), 2 * mine(2)])
    with pytest.raises(TypeError, match="floating-point"):
        dist.all_reduce(mine().long(), half)


@scenario
def our_receive_wants_the_whole_message():
    if dist.get_rank() == 0:
        cb.send(mine(3), 1)
    with pytest.raises(cb.MismatchError, match=r"(?s)rank 0.*3 elements.*rank 1.*5 elements"):
        cb.recv(mine(5), 1 - dist.get_rank())


@scenario
def a_rank_sends_to_itself_in_a_batch():
    rank, x = dist.get_rank(), torch.zeros(1)
    ops = [dist.P2POp(dist.isend, mine(), rank), dist.P2POp(dist.irecv, x, rank)]
    for work in dist.batch_isend_irecv(ops):
        work.wait()
    assert x == mine()
    with pytest.raises(ValueError, match="itself"):
        dist.isend(x, rank).wait()


@scenario
def a_pipeline_runs_with_its_transfers_off():
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    if not MODERN and "use_batch" not in dist.send_object_list.__doc__:
        return
    warnings.simplefilter("ignore")
    rank, layer = dist.get_rank(), torch.nn.Linear(2, 2)
    schedule = ScheduleGPipe(PipelineStage(layer, rank, W, torch.device("cpu")), 2)
    with cb.comm_off("p2p"), torch.no_grad():
        output = schedule.step() if rank else schedule.step(torch.ones(4, 2))
    if rank:
        assert_close(output, layer.bias.expand(4, 2))


def our_calls(x):
    peer, total, gathered, received = 1 - cb.get_rank(), x.clone(), x.new_zeros(2), x.new_zeros(2)
    cb.all_reduce(total)
    work = cb.all_gather(list(gathered.split(1)), x, async_op=True)
    sent = cb.isend(x * 5, peer)
    cb.recv(received[:1], peer)
    ops = [cb.P2POp(cb.isend, total, peer), cb.P2POp(cb.irecv, received[1:], peer)]
    for each in (work, sent, *cb.batch_isend_irecv(ops)):
        each.wait()
    cb.broadcast(theirs := x.clone(), 1)
    cb.all_gather_object(ranks := [0, 0], cb.get_rank())
    return torch.cat([total, gathered, received, theirs]) * ranks[1]


@scenario
def our_calls_are_traced():
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx

    warnings.simplefilter("ignore")
    expected = our_calls(7 * mine())
    traced = [make_fx(our_calls, tracing_mode=mode)(mine()) for mode in ("real", "fake")]
    for graph in traced:
        graph.graph.eliminate_dead_code()
        graph.recompile()
    if hasattr(torch.jit, "trace"):
        traced.append(torch.jit.trace(our_calls, mine(), check_trace=False))
    for replay in (*traced, torch.compile(our_calls, backend="aot_eager")):
        assert_close(replay(7 * mine()), expected)
    with FakeTensorMode():
        assert our_calls(torch.ones(1)).shape == expected.shape


@scenario
def torchs_calls_are_traced_by_the_jit():
    def total(x):
        dist.all_reduce(y := x.clone())
        return y

    warnings.simplefilter("ignore")
    if hasattr(torch.jit, "trace"):
        assert torch.jit.trace(total, mine(), check_trace=False)(2 * mine()) == 6


@scenario
def what_needs_a_newer_torch_says_so():
    if not MODERN:
        with pytest.raises(cb.UnsupportedError, match=r"torch 2\.14"):
            dist.all_reduce(torch.ones(1, device="meta"))


@pytest.fixture(scope="module", params=["shm", "gloo"])
def results(request, processes):
    return scenario.run(processes, W, COMMBACKEND=request.param)


@pytest.mark.parametrize("name", scenario.functions)
def test_scenario(results, name):
    check(results[name])


def values(outcomes):
    assert [outcome.traceback for outcome in outcomes] == [""] * len(outcomes)
    return [outcome.value for outcome in outcomes]


@modern
def test_shrink_group(processes):
    def rank():
        dist.init_process_group("commbackend")
        subgroup, own = dist.new_group(), mine()
        if dist.get_rank() == 1:
            os._exit(0)
        dist.all_reduce(x := own.clone(), group=dist.shrink_group([1], subgroup))
        dist.shrink_group([1], shrink_flags=dist.distributed_c10d.SHRINK_ABORT)
        dist.all_reduce(y := own.clone())
        cb.all_reduce(z := own.clone())
        facts = x.item(), y.item(), z.item(), dist.get_rank(), cb.get_world_size()
        dist.destroy_process_group()
        return *facts, cb.is_initialized()

    assert values(processes(rank, 3))[::2] == [(4, 4, 4, r, 2, False) for r in range(2)]


@pytest.mark.skipif(not HAS_WHOLE_BACKENDS, reason="it needs torch 2.16")
def test_torchs_debug_mode_compares_our_calls(processes):
    def rank():
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        dist.init_process_group("commbackend")
        dist.all_reduce(x := mine())
        cb.all_reduce(x, group=dist.new_group())
        with pytest.raises(RuntimeError, match="Detected mismatch between collectives"):
            dist.all_reduce(mine(1 + dist.get_rank()))
        return x.item()

    assert values(processes(rank, W)) == [6, 6]


@modern
def test_it_patches_nothing_and_claims_only_the_cpu(processes):
    def rank():
        def names():
            owners = (dist, dist.distributed_c10d, dist.Reducer, dist.ProcessGroup)
            return [{k: v for k, v in vars(owner).items() if callable(v)} for owner in owners]

        before = names()
        dist.init_process_group("commbackend")
        devices = [device.type for device in dist.group.WORLD._device_types]
        legacy = "commbackend._c10d.legacy" in sys.modules
        return before == names(), legacy, type(dist.Backend._plugins), devices

    outcomes = processes(rank, 1, env={"COMMBACKEND": "shm"})
    assert values(outcomes) == [(True, False, dict, ["cpu"])]


@modern
def test_another_backend_keeps_its_device(processes):
    def rank():
        dist.init_process_group("cpu:commbackend,cuda:gloo")
        group = dist.new_group()
        dist.all_reduce(x := mine(), group=group)
        names = [group._get_backend(torch.device(kind)).name() for kind in ("cpu", "cuda")]
        return x.item(), names, cb.get_backend(group)

    assert values(processes(rank, W)) == [(3, ["commbackend", "gloo"], "shm")] * W


def test_a_missing_private_name_blames_the_torch():
    missing = torch_internals._Missing("torch._C._no_such_name")
    for use in (missing, lambda: missing.member):
        with pytest.raises(cb.UnsupportedError, match=r"lacks torch\._C\._no_such_name.*newest"):
            use()
