"""A group that has failed gives back all that it held."""

import gc
import importlib
import multiprocessing
import os
import weakref
from pathlib import Path

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel as DDP

import commbackend as cb

Fork = multiprocessing.get_context("fork").Process


def holdings():
    gc.collect()
    return Path("/proc/self/maps").read_text().count("commbackend (deleted)"), len(
        os.listdir("/proc/self/fd")
    )


def fail_in_backward(dying_rank):
    """Returns references to what must go."""
    model = DDP(torch.nn.Linear(256, 256), gradient_as_bucket_view=True)
    loss = model(torch.ones(2, 256)).sum()
    cb.barrier()
    if cb.get_rank() == dying_rank:
        os._exit(0)
    with pytest.raises(cb.PeerError, match=f"rank {dying_rank}"):
        loss.backward()
    return [weakref.ref(each) for each in (model, model.module.weight, cb.get_world_group())]


def survive_three_deaths(spec, rank, path):
    cb.init(spec, rank=rank, world_size=5, init_method=f"file://{path}", timeout=30)
    held = []
    for dying_rank in (4, 3, 2):
        references = fail_in_backward(dying_rank)
        cb.shrink()
        held.append(holdings())
        assert [each() for each in references] == [None] * 3
    assert all(last <= first for first, last in zip(held[0], held[-1], strict=True)), held


@pytest.mark.programs
def test_nothing_is_left_after_deaths_in_ddps_backward_pass(processes, tmp_path):
    def launcher():
        # Once, for all the ranks. After `init`, these would keep the first world as a default.
        importlib.import_module("torch._dynamo")
        importlib.import_module("torch.distributed.nn")
        gc.freeze()
        statuses = {}
        for spec in ("shm", "gloo", "hybrid"):
            arguments = [(spec, rank, tmp_path / spec) for rank in range(5)]
            ranks = [Fork(target=survive_three_deaths, args=each) for each in arguments]
            for rank in ranks:
                rank.start()
            statuses[spec] = {rank.join() or rank.exitcode for rank in ranks}
        return statuses

    (outcome,) = processes(launcher, 1, timeout=120)
    assert outcome.value == {"shm": {0}, "gloo": {0}, "hybrid": {0}}, outcome.traceback


def test_a_failed_future_does_not_keep_its_callers_alive(ranks, backend):
    def wait_in_vain(group, tensor):
        future = group.all_reduce(tensor, async_op=True).get_future()
        group.abort()
        with pytest.raises(cb.PeerError):
            future.wait()

    def rank(world):
        group, tensor = world.new_group(), torch.ones(4)
        if world.rank == 0:
            wait_in_vain(group, tensor)
        world.barrier()
        group.destroy_process_group()
        references = [weakref.ref(group), weakref.ref(tensor)]
        del group, tensor
        gc.collect()
        return [each() for each in references]

    assert ranks(rank, 2, backend) == [[None, None]] * 2
