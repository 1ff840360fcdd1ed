"""What the ranks of an accelerator's group see when one of them is late, aborts or exits."""

import sys
import time

import pytest
import torch
from accelerator_rig import on_nccl, rigs

import commbackend as cb

SHORT_TIMEOUT = 0.5


@pytest.fixture(autouse=True)
def _two_ranks(rig):
    rig.require_peers()


def warm_group(timeout):
    """A group that has made each kind of call once. NCCL connects, and loads kernels, only then."""
    world = cb.init(timeout=60)
    group = world.new_group()
    for each in (world, group):
        each.all_reduce(torch.ones(4, device=each.device))
        each.all_gather_object([None] * each.size, None)
        each.barrier()
    group.timeout = timeout
    group.do_set_timeout(timeout)
    return world, group


def error_of(call, *arguments):
    with pytest.raises(cb.CommError) as raised:
        call(*arguments)
    return raised.type, raised.value.ranks


def stay_away(world):
    """Rank 1 does so until rank 0 has raised."""
    if world.rank == 1:
        world.store.wait(["raised"])
    else:
        world.store.set("raised", "")


HOST_WAITS = {
    "barrier": lambda group: group.barrier(),
    "objects": lambda group: group.all_gather_object([None] * group.size, None),
}


@rigs()
@pytest.mark.parametrize("call", HOST_WAITS)
def test_where_the_host_waits_a_timeout_names_the_late_rank(rig, call):
    def rank():
        world, group = warm_group(SHORT_TIMEOUT)
        error = error_of(HOST_WAITS[call], group) if world.rank == 0 else None
        stay_away(world)
        world.all_reduce(total := torch.ones(4, device=world.device))
        return error, total[0].item()

    assert rig.run(rank, 2) == [((cb.CommTimeoutError, (1,)), 2), (None, 2)]


@rigs()
def test_a_first_call_times_out_too(rig):
    def rank():
        world = cb.init(timeout=60)
        groups = [world.new_group(), world.new_group()]
        tensor, errors = torch.ones(4, device=world.device), None
        for group in groups:
            group.timeout = SHORT_TIMEOUT
        if world.rank == 0:
            errors = error_of(groups[0].all_reduce, tensor), error_of(groups[1].send, tensor, 1)
        stay_away(world)
        return errors

    assert rig.run(rank, 2)[0] == ((cb.CommTimeoutError, (1,)),) * 2


@rigs(cpu_marks=pytest.mark.slow)
def test_with_blocking_wait_every_call_raises_its_timeout(rig):
    def rank():
        world, group = warm_group(SHORT_TIMEOUT)
        tensor = torch.ones(4, device=world.device)
        error = error_of(group.all_reduce, tensor) if world.rank == 0 else None
        stay_away(world)
        return error

    outcomes = rig.run(rank, 2, env={"TORCH_NCCL_BLOCKING_WAIT": "1"})
    assert outcomes[0] == (cb.CommTimeoutError, (1,))


@on_nccl
@pytest.mark.parametrize("count", [1, 2], ids=["single", "coalesced"])
def test_elsewhere_the_watchdog_ends_the_process_before_it_reads_a_result(rig, count):
    def rank():
        world, group = warm_group(SHORT_TIMEOUT)
        tensors = [torch.ones(4, device="cuda") for _ in range(count)]
        if world.rank == 1:
            time.sleep(90)
        group.all_reduce_coalesced(tensors)
        return tensors[0].tolist()

    env = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100"}
    outcome = rig.outcomes(rank, 2, env=env, wait_for=[0], timeout=60)[0]
    assert (outcome.returned, outcome.signal and outcome.signal.name) == (False, "SIGABRT")


@rigs()
def test_an_abort_wakes_the_peers(rig):
    def rank():
        world, group = warm_group(60)
        if world.rank == 1:
            time.sleep(0.3)
            group.abort()
        error = error_of(HOST_WAITS["objects"], group)
        stay_away(world)
        return error

    assert rig.run(rank, 2, timeout=45) == [(cb.PeerError, (1,))] * 2


@on_nccl
def test_calls_that_an_abort_cut_short_raise(rig):
    def rank():
        world, group = warm_group(60)
        x, y, errors = torch.ones(4, device="cuda"), torch.ones(4, device="cuda"), None
        group.recv(y, 1) if world.rank == 0 else group.send(y, 0)
        torch.cuda.synchronize()
        if world.rank == 0:
            works = group.all_reduce(x, async_op=True), group.irecv(y, 1)
            group.abort()
            torch.cuda.synchronize()
            errors = [error_of(work.wait) for work in works]
        stay_away(world)
        return errors

    assert rig.run(rank, 2, timeout=45)[0] == [(cb.PeerError, (0,))] * 2


@rigs(cpu_marks=pytest.mark.slow)
def test_a_rank_that_exits_does_not_wait_for_its_peers(rig):
    def rank():
        world = cb.init(timeout=600)
        HOST_WAITS["objects"](world)
        if world.rank == 1:
            sys.exit(1)
        return error_of(HOST_WAITS["objects"], world)

    survivor, failing = rig.outcomes(rank, 2, finalize=True, timeout=45)
    assert (failing.exit_code, survivor.exit_code) == (1, 0), survivor.traceback + survivor.stacks
    assert survivor.value == (cb.PeerError, (1,))


@rigs(cpu_marks=pytest.mark.slow)
def test_a_job_that_never_destroys_its_group_ends_well(rig):
    def rank():
        world = cb.init()
        tensor = torch.full((4,), 3.0 - world.rank, device=world.device)
        for delay in (0, world.rank):
            time.sleep(delay)
            world.broadcast(tensor.add_(1), 0)
        return tensor.tolist() if world.rank else None

    assert rig.run(rank, 2, finalize=True)[1] == [5] * 4


@on_nccl
def test_a_job_ends_while_a_graph_holds_its_calls(rig):
    def rank():
        world, tensor = cb.init(), torch.ones(4, device="cuda")
        world.all_reduce(tensor)
        sys.modules["__main__"].graph = graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            world.all_reduce(tensor)
        graph.replay()
        return tensor.tolist()

    assert rig.run(rank, 2, finalize=True, timeout=45) == [[4] * 4] * 2
