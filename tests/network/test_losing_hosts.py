"""A host that has vanished is named, however long the timeout. One that is only slow is not."""

import os
import re
import signal
import subprocess
import threading
import time

import pytest
import torch
from routed_hosts import STORE_PORT, routed_hosts

import commbackend as cb

pytestmark = pytest.mark.hosts

SPECS = ("ucx", "hybrid", "gloo")
# An idle machine needs about 5 s. The rest is for a busy one.
BEYOND_PATIENCE = 25


def start(spec, patience="3s"):
    world = cb.init(f"{spec}(patience={patience})" if patience else spec)
    world.all_reduce(torch.ones(1 << 16))
    world.barrier()
    return world


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def error_of(call, *arguments):
    started = time.monotonic()
    with pytest.raises(cb.PeerError) as caught:
        call(*arguments)
    return caught.value.ranks, str(caught.value), time.monotonic() - started


def cut_then_shrink(spec, patience):
    def job(network):
        world = start(spec, patience)
        if world.rank in (2, 3):
            time.sleep(1)  # the barrier has ended everywhere
            network.cut(1)
        error = error_of(world.all_reduce, torch.ones(1 << 16))
        if world.rank in (2, 3):
            return error, error_of(cb.shrink)[1]
        cb.shrink().all_reduce(total := torch.tensor(world.rank))
        return error, total.item()

    with routed_hosts(3) as network:
        errors, sequels = zip(*network.run([0, 0, 1, 1, 2], job, timeout=120), strict=True)
    assert [ranks for ranks, *_ in errors] == [(2, 3), (2, 3), (0, 1, 4), (0, 1, 4), (2, 3)], errors
    assert "host1 (ranks 2-3) has not answered" in errors[0][1]
    assert sequels[0] == sequels[1] == sequels[4] == 5
    assert "needs the rendezvous store" in sequels[2]
    return max(seconds for *_, seconds in errors)


@pytest.mark.parametrize("spec", SPECS)
def test_a_link_that_is_down_for_ten_seconds_is_survived(spec):
    def job(network):
        world = start(spec, patience=None)
        if world.rank == 1:
            network.cut(1)
            threading.Timer(10, network.filter).start()
        started = time.monotonic()
        world.all_reduce(total := torch.ones(1 << 16))
        world.barrier()
        return total.sum().item(), time.monotonic() - started > 9

    with routed_hosts(2) as network:
        assert network.run([0, 1], job) == [(2 << 16, True)] * 2


@pytest.mark.parametrize("spec", SPECS)
def test_a_cut_link_is_named_and_shrink_goes_on(spec):
    assert 3 < cut_then_shrink(spec, "3s") < 3 + BEYOND_PATIENCE


@pytest.mark.slow
def test_a_cut_link_with_the_default_patience():
    assert 30 < cut_then_shrink("auto", None) < 45


@pytest.mark.parametrize("victim", [0, 1], ids=["the store's host", "another"])
def test_a_host_that_loses_power_while_the_others_make_a_group(victim):
    def job(network):
        world = start("auto")
        if world.rank == victim:
            time.sleep(1)
            network.cut(victim)
            die()
        return error_of(cb.new_group)

    with routed_hosts(3) as network:
        results = network.run([0, 1, 2], job)
    for ranks, message, seconds in filter(None, results):
        assert ranks == (victim,), message
        assert f"host{victim} (rank {victim}) has not answered" in message
        assert seconds < 3 + BEYOND_PATIENCE
    assert results.count(None) == 1


@pytest.mark.parametrize("spec", SPECS)
def test_a_stopped_rank_is_not_taken_for_lost(spec):
    def job(_):
        world, data = start(spec, "2s"), torch.ones(1 << 22)  # more than the sockets can buffer
        if world.rank == 0:  # it hosts the store
            subprocess.Popen(["sh", "-c", f"sleep 9; kill -CONT {os.getpid()}"])
            os.kill(os.getpid(), signal.SIGSTOP)
        world.broadcast(data, 1)
        world.barrier()
        return data.sum().item()

    with routed_hosts(2) as network:
        assert network.run([0, 1], job) == [1 << 22] * 2


@pytest.mark.parametrize("spec", SPECS)
def test_a_killed_rank_whose_forked_child_lives_on(spec):
    def job(_):
        world = start(spec, patience=None)
        if world.rank == 1:
            if not os.fork():
                os.setpgid(0, 0)  # it ends with its host
                time.sleep(60)
                os._exit(0)
            time.sleep(1)
            die()
        return error_of(world.all_reduce, torch.ones(1 << 16))

    with routed_hosts(2) as network:
        first, _, last = network.run([0, 1, 0], job)
    for ranks, message, seconds in (first, last):
        assert (ranks, "died" in message) == ((1,), True), message
        assert seconds < 30


@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize("peer", ["in the call", "busy"])
def test_a_connection_between_live_ranks_is_reset(spec, peer):
    def job(_):
        world = start(spec, patience=None)
        for other in {0, 1, 2} - {world.rank}:  # a transport may connect only when it must
            sent = world.isend(torch.ones(1), other)
            world.recv(torch.ones(1), other), sent.wait()
        world.barrier()
        time.sleep(1)
        if world.rank == 2:
            reset = ["ss", "--kill", "--tcp", "dst", "10.0.1.2"]
            subprocess.run(reset, check=True, stdout=subprocess.DEVNULL)
            time.sleep(4 if peer == "busy" else 0)
        error = error_of(world.all_reduce, torch.ones(1 << 16))
        time.sleep(6 if world.rank == 0 else 1)  # rank 0 hosts the store
        return error

    with routed_hosts(3) as network:
        for ranks, message, _ in network.run([0, 1, 2], job):
            assert re.search("link between rank 1 .*and rank 2.* both alive", message), message
            assert ranks == ()


@pytest.mark.parametrize("spec", ["ucx", "gloo"])
def test_a_firewall_that_starts_to_reset_connections(spec):
    def job(network):
        world = start(spec, patience=None)
        time.sleep(1)
        if world.rank == 1:
            store = (f"tcp {side} {STORE_PORT} accept" for side in ("sport", "dport"))
            network.filter(*store, "meta l4proto tcp reject with tcp reset")
        time.sleep(3 - 3 * world.rank)
        error = error_of(world.all_reduce, torch.ones(1 << 16))
        time.sleep(5 if world.rank == 0 else 1)
        return error

    with routed_hosts(2) as network:
        for _, message, _ in network.run([0, 1], job):
            assert "link between" in message, message
            assert "rank 0 on host0" in message
            assert "rank 1 on host1" in message
