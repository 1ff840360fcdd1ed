"""Failures on Gloo, which itself names no rank and has no abort; and monitored barriers."""

import os
import signal
import sys
import time

import pytest
import torch
from failures import error_of
from waiting import once_blocked

import commbackend as cb

BLOCKING = {
    "all_reduce": lambda group: group.all_reduce(torch.ones(4)),
    "reduce_scatter": lambda group: group.reduce_scatter_single(torch.ones(1), torch.ones(3)),
    "recv": lambda group: group.recv(torch.ones(4), 1),
    "any_source": lambda group: group.recv(torch.ones(4)),
}


def blamed(call, group):
    error = error_of(call, group)
    assert "rank 1" in str(error)
    return type(error), error.ranks


@pytest.mark.parametrize("busy", [False, True], ids=["all wait", "rank 2 is busy"])
def test_a_killed_rank_is_named(processes, busy):
    def rank():
        world = cb.init("gloo")
        world.barrier()
        if world.rank == 1:
            time.sleep(0.1)
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(60 if busy and world.rank == 2 else 0)
        return blamed(lambda group: group.broadcast(torch.ones(1), 1), world)

    waiting = [0] if busy else [0, 2]
    outcomes = processes(rank, 3, wait_for=waiting)
    for r in waiting:
        assert (outcomes[r].value or outcomes[r].traceback) == (cb.PeerError, (1,))
        assert outcomes[r].exit_code == 0


def test_a_late_rank_is_named_and_hears_of_it(ranks):
    def rank(world):
        group = cb.new_group(timeout=0.5)
        if world.rank == 1:
            world.barrier()
        time.sleep(0.1 * world.rank)
        result = blamed(BLOCKING["all_reduce"], group)
        if world.rank != 1:
            world.barrier()
        return result

    assert ranks(rank, 3, "gloo") == [(cb.CommTimeoutError, (1,))] * 3


def test_abort_wakes_blocked_calls_here_and_on_the_peers(ranks):
    def rank(world):
        results = []
        for call in BLOCKING.values():
            group = cb.new_group()
            if world.rank == 1:
                once_blocked(group, group.abort)
                call = lambda group: group.recv(torch.ones(1), 0, tag=5)  # noqa: E731
            elif world.rank == 2:
                call = BLOCKING["recv"] if call is BLOCKING["any_source"] else call
            results.append(blamed(call, group))
        for size in (1, 1 << 22):
            group = cb.new_group()
            if world.rank == 1:
                once_blocked(group, group.abort)
                results.append(blamed(lambda g, n=size: g.all_reduce(torch.ones(n)), group))
            world.barrier()
        return set(results)

    assert ranks(rank, 3, "gloo") == [{(cb.PeerError, (1,))}] * 3


def test_ctrl_c_ends_a_wait_and_tells_the_peers(ranks):
    def rank(world):
        if world.rank == 0:
            return blamed(BLOCKING["recv"], world)
        once_blocked(world, os.kill, os.getpid(), signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            world.barrier()

    assert ranks(rank, 2, "gloo")[0] == (cb.PeerError, (1,))


def test_a_wrong_interface_on_one_rank_raises_on_all(processes):
    def rank():
        if os.environ["RANK"] == "1":
            os.environ["GLOO_SOCKET_IFNAME"] = "nonesuch0"
        cb.init("gloo")

    for outcome in processes(rank, 2):
        assert isinstance(outcome.error, cb.BackendUnavailableError)
        assert "rank 1" in str(outcome.error)
        assert "GLOO_SOCKET_IFNAME" in str(outcome.error)


def test_exit_with_pending_receives_and_a_forked_child(processes):
    def rank():
        world = cb.init("gloo")
        world.irecv(torch.ones(1), 1 - world.rank)
        world.irecv(torch.ones(1), tag=1)
        if not (child := os.fork()):
            with pytest.raises(cb.CommError, match="forked child"):
                world.barrier()
            sys.exit(7)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        world.all_reduce(torch.ones(1 << 20), async_op=True)
        return code

    outcomes = processes(rank, 2, finalize=True)
    assert [(o.value or o.traceback, o.exit_code) for o in outcomes] == [(7, 0)] * 2


def test_monitored_barrier_names_every_missing_rank(ranks, backend):
    def rank(world):
        group = cb.new_group()
        group.monitored_barrier()
        if world.rank in (1, 3):
            return world.barrier()
        with pytest.raises(cb.CommTimeoutError, match="rank 1, rank 3 did not reach") as caught:
            group.monitored_barrier(timeout=0.3)
        world.barrier()
        return caught.value.ranks

    assert ranks(rank, 4, backend) == [(1, 3), None] * 2


def test_monitored_barrier_can_outlast_the_groups_timeout(ranks, backend):
    def rank(world):
        group, x = cb.new_group(timeout=0.5), torch.ones(1)
        time.sleep(0.8 * world.rank)
        group.monitored_barrier(timeout=30)
        group.all_reduce(x)
        return x.item()

    assert ranks(rank, 2, backend) == [2, 2]
