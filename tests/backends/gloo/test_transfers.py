"""Sends and receives on gloo, and on hybrid(inter=gloo), which hands them to it."""

import os
import signal
import threading
import time

import pytest
import torch
from transfer_cases import CASES, LARGE, set_timeout
from waiting import once_blocked

import commbackend as cb


@pytest.mark.parametrize(
    ("spec", "cases"), [("gloo", CASES), ("hybrid(inter=gloo)", CASES[:3])], ids=["gloo", "hybrid"]
)
def test_one_meaning(ranks, spec, cases):
    ranks(lambda world: [case(world) for case in cases], 3, spec)


@pytest.mark.slow
def test_a_timeout_can_shrink(ranks):
    def rank(world):
        calls = [
            lambda group: group.recv(torch.ones(1), 1),
            lambda group: group.all_reduce(torch.ones(LARGE)),
        ]
        groups = {call: world.new_group(timeout="1h") for call in calls}
        for call, group in groups.items() if world.rank == 0 else ():
            set_timeout(group, 0.1)
            with pytest.raises(cb.CommTimeoutError, match="rank 1"):
                call(group)
        world.barrier()

    ranks(rank, 2, "gloo")


@pytest.mark.parametrize("size", [2, 3], ids=["the only peer", "one of two"])
def test_a_receive_from_any_source_notices_a_death(processes, size):
    def rank():
        world = cb.init("gloo", timeout="1h")
        world.barrier()
        if world.rank == 1:
            time.sleep(0.1)
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(60 * (world.rank == 2))
        world.recv(torch.ones(1))

    error = processes(rank, size, wait_for=[0])[0].error
    assert (type(error), error.ranks) == (cb.PeerError, (1,))


@pytest.mark.slow
def test_a_rank_that_left_fails_only_the_receives_that_need_it(ranks):
    def rank(world):
        group, x = world.new_group(), torch.tensor([world.rank])
        if world.rank == 1:
            group.destroy_process_group()
        world.barrier()
        if world.rank == 2:
            time.sleep(0.2)
            group.send(x, 0)
            group.destroy_process_group()
        elif world.rank == 0:
            assert (group.recv(x), x.item()) == (2, 2)
            with pytest.raises(cb.PeerError, match="rank 1, rank 2"):
                group.recv(x)
        world.barrier()

    ranks(rank, 3, "gloo")


def test_no_thread_outlives_its_group(ranks):
    def rank(world):
        before, group = set(threading.enumerate()), world.new_group()
        group.irecv(torch.ones(1))
        group.irecv(torch.ones(1), 1 - world.rank, tag=1)
        group.barrier()
        threads = set(threading.enumerate()) - before
        group.destroy_process_group()
        for thread in threads:
            thread.join(20)
        return len(threads) > 0, sum(thread.is_alive() for thread in threads)

    assert ranks(rank, 2, "gloo") == [(True, 0)] * 2


@pytest.mark.slow
@pytest.mark.parametrize("call", ["send", "recv", "broadcast"])
def test_a_death_halfway_through_a_transfer_is_noticed(processes, call):
    """Gloo wakes no transfer that is half done. Rank 2 stays up, and makes no call."""

    def rank():
        world, x = cb.init("gloo", timeout="1h"), torch.zeros(1 << 30, dtype=torch.uint8)
        pair = world.new_group([0, 1])
        world.barrier()
        time.sleep(60 * (world.rank == 2))
        if world.rank == 1:
            once_blocked(
                pair if call == "broadcast" else world, os.kill, os.getpid(), signal.SIGKILL
            )
        if call == "broadcast":
            pair.broadcast(x, 1)
        elif (call == "send") == (world.rank == 0):
            world.send(x, 1 - world.rank)
        else:
            world.recv(x, 1 - world.rank)

    error = processes(rank, 3, wait_for=[0], timeout=30)[0].error
    assert (type(error), error.ranks) == (cb.PeerError, (1,))


@pytest.mark.parametrize("survivor", ["sends", "receives"])
def test_a_transfer_that_is_half_done_leaves_no_thread(processes, survivor):
    def rank():
        world = cb.init("gloo")
        before, group = set(threading.enumerate()), world.new_group()
        world.all_gather_object(pids := [0, 0], os.getpid())
        is_sender = (survivor == "sends") == (world.rank == 0)
        x = torch.full((256 << 20,), is_sender)
        work = group.isend(x, 1 - world.rank) if is_sender else group.irecv(x, 1 - world.rank)
        if not is_sender:
            while not x[0]:
                pass
            os.kill(pids[1], signal.SIGKILL)
        with pytest.raises(cb.PeerError):
            world.barrier() if world.rank == 0 else work.wait()
        threads = set(threading.enumerate()) - before
        group.destroy_process_group()
        return [thread.name for thread in threads if thread.join(2) or thread.is_alive()]

    assert processes(rank, 2, wait_for=[0])[0].value == []
