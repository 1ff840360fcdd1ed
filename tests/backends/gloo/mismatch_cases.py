"""Collectives that differ on one rank of three, for gloo, hybrid and mpi."""

import torch

import commbackend as cb
from commbackend import ReduceOp

LARGE = 100_000  # elements: more than goes along with a handshake


def all_reduce(odd_count, dtype=torch.float32, op=ReduceOp.SUM, count=4):
    def call(group, odd):
        if odd:
            group.all_reduce(torch.ones(odd_count, dtype=dtype), op)
        else:
            group.all_reduce(torch.ones(count))

    return call


def gathers_instead(group, odd):
    """A MAX of float8 is gathered and reduced on each rank, whatever the backend."""
    x = torch.ones(4, dtype=torch.float8_e5m2)
    group.all_gather_single(x.repeat(3), x) if odd else group.all_reduce(x, ReduceOp.MAX)


def splits_another_way(group, odd):
    """The totals are alike, so the ranks' calls even read the same."""
    splits = torch.tensor([2, 3, 1]).roll(group.rank).tolist() if odd else None
    group.all_to_all_single(torch.ones(6), torch.ones(6), None, splits)


def packs_another_way(group, odd):
    group.all_reduce_coalesced([torch.ones(count) for count in ((1, 3) if odd else (2, 2))])


def switched_off(group, odd):
    with group.comm_off("all_reduce" if odd else "p2p"):
        group.all_reduce(torch.ones(4))
    group.all_reduce(torch.ones(4))


#: By the words that the odd rank's line of the error must have.
DIFFERENCES = {
    "6 elements": all_reduce(6),
    f"{LARGE} elements": all_reduce(LARGE),
    f"{LARGE + 1} elements": all_reduce(LARGE + 1, count=LARGE),
    "int32": all_reduce(4, torch.int32),
    "complex64": all_reduce(2, torch.complex64),
    "AVG": all_reduce(4, op=ReduceOp.AVG),
    "all_gather": gathers_instead,
    "root 1": lambda group, odd: group.broadcast(torch.ones(4), int(odd)),
    "barrier": lambda group, odd: group.barrier() if odd else group.all_reduce(torch.ones(4)),
    "all_to_all": splits_another_way,
    "all_reduce_coalesced": packs_another_way,
    "switched off": switched_off,
}


def a_rank_that_flushes_denormals_gets_the_same_bits(world):
    torch.set_num_threads(2)
    for op, count in ((ReduceOp.SUM, 4), (ReduceOp.SUM, 40_000), (ReduceOp.MAX, LARGE)):
        x = torch.full((count,), 1000, dtype=torch.int32)
        torch.set_flush_denormal(world.rank == 1)
        torch.ones(LARGE).neg_()  # starts torch's other threads, which take over the mode
        world.all_reduce(x.view(torch.float32), op)
        assert (torch.tensor(1e-30) * 1e-10 == 0) == (world.rank == 1)
        torch.set_flush_denormal(False)
        assert x.unique().tolist() == [3000 if op is ReduceOp.SUM else 1000]


def calls_that_differ_raise_everywhere(world, odd_rank=1):
    for words, call in DIFFERENCES.items():
        group, error = world.new_group(), None
        try:
            call(group, world.rank == odd_rank)
        except cb.CommError as raised:
            error = raised
        assert isinstance(error, cb.MismatchError), (words, error)
        lines = [line for line in str(error).splitlines() if words in line]
        assert any(f"rank {odd_rank}" in line for line in lines), error
