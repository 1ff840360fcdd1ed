"""What test_mpi.py starts under mpirun. Each argument names a scenario, which all ranks run."""

import json
import sys
import time
from pathlib import Path

import pytest
import torch

import commbackend as cb
from commbackend._base.store import unprefixed
from commbackend.testing import check_group

sys.path.append(str(Path(__file__).parents[1] / "gloo"))
from mismatch_cases import calls_that_differ_raise_everywhere
from transfer_cases import CASES


def conformance(world):
    report = check_group(world, rounds=1, max_bytes="256K")
    assert report.passed, report


def the_store_has_a_secret(world):
    store = unprefixed(world.store)
    if "tls_psk" in torch.distributed.TCPStore.__init__.__doc__:
        with pytest.raises(RuntimeError, match="requires TLS"):
            torch.distributed.TCPStore(store.host, store.port)
    world.barrier()


def over_two_gibibytes(world):
    count = 2**31 + 8
    tensor = torch.empty(count, dtype=torch.uint8)
    marks = torch.tensor([0, 2**30 - 1, 2**30, 2**31 - 1, 2**31, count - 1])
    transfer = world.recv if world.rank else world.send
    for call in (lambda: world.broadcast(tensor, 0), lambda: transfer(tensor, 1 - world.rank)):
        tensor[marks] = torch.arange(1, 7, dtype=torch.uint8) * (world.rank == 0)
        call()
        assert tensor[marks].tolist() == [1, 2, 3, 4, 5, 6]


def transfers_move_unattended(world):
    """Rank 0 stays out of commbackend until the store says that rank 1 has everything."""
    tensor = torch.arange(1 << 21) * (world.rank == 0)
    if world.rank == 0:
        work = world.isend(tensor, 1, tag=2**31 - 3)
        world.store.wait(["received"])
        work.wait()
    elif world.rank == 1:
        work, deadline = world.irecv(tensor, tag=2**31 - 3), time.monotonic() + 20
        while not tensor.equal(torch.arange(1 << 21)):
            assert time.monotonic() < deadline
        world.store.set("received", "yes")
        work.wait()
        assert work.source_rank() == 0


def only_members_make_a_subgroup(world):
    if world.rank:
        tensor = torch.tensor([10.0 * world.rank])
        world.new_group([1, 2]).broadcast(tensor, 2)
        assert tensor.item() == 20


def calls_that_differ(world):
    calls_that_differ_raise_everywhere(world)


def transfers_have_one_meaning(world):
    for case in CASES:
        case(world)


def abort_reaches_the_peers(world):
    group = world.new_group()
    if world.rank == 2:
        group.abort()
    with pytest.raises(cb.PeerError, match="rank 2 called abort"):
        group.recv(torch.ones(1)) if world.rank else group.barrier()


def second_world(world):
    cb.destroy_process_group()
    tensor = torch.tensor([cb.init("mpi", timeout=30).rank + 1])
    cb.all_reduce(tensor)
    assert tensor.item() == world.size * (world.size + 1) // 2


def stuck_rank(world):
    """The last one: the job must end although rank 1 never does."""
    group = world.new_group(timeout=3)
    if world.rank == 1:
        time.sleep(600)
    with pytest.raises(cb.CommTimeoutError, match="waiting for rank 1"):
        group.barrier()


def hybrid_on_mpi(world):
    group = world.new_group(backend="hybrid(inter=mpi)")
    assert len(group._hosts.members) == 2
    report = check_group(group, dtypes=["float32", "bfloat16"], rounds=1, max_bytes="16K")
    assert report.passed, report


def local_ranks(world):
    gathered = [None] * world.size
    world.all_gather_object(gathered, world.local_rank)
    assert gathered == [0, 0, 1]


if __name__ == "__main__":
    cb.init("mpi", timeout=30)
    for name in sys.argv[1:]:
        cb.barrier()
        globals()[name](cb.get_world_group())
        sys.stdout.write(json.dumps([name, cb.get_rank()]) + "\n")
        sys.stdout.flush()
