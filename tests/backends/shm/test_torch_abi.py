"""The core's uses of torch's internals: each is probed, and its fallback gives the same results."""

import contextlib
from unittest import mock

import torch
from entries import DECLINED, Entries
from torch.utils._python_dispatch import TorchDispatchMode

import commbackend as cb
from commbackend_shm import _core


@contextlib.contextmanager
def without_speed():
    try:
        yield _core.torch_abi(False)
    finally:
        _core.torch_abi(True)


def names(uses, made):
    return {name for name in uses if uses[name] == made}


def test_every_probe_passes_and_one_use_is_not_for_speed():
    assert names(_core.torch_abi(True), made=False) == set()
    with without_speed() as uses:
        assert names(uses, made=True) == {"dispatch_stack_length"}


def test_a_use_whose_probe_fails_is_not_made():
    with without_speed(), mock.patch.object(torch._C, "_current_graph_task_id", None):
        assert names(_core.torch_abi(True), made=False) == {"graph_task_id"}
    with without_speed(), mock.patch.object(torch.Tensor, "_cdata", 12345):
        assert names(_core.torch_abi(True), made=False) == {"tensor_fields"}


def test_the_fallbacks_take_and_decline_what_they_should(ranks):
    def rank(world):
        entries, own = Entries(world), torch.full((2, 2), world.rank + 1.0)
        gathered = torch.zeros(4, 2)
        with without_speed():
            world.all_gather_single(gathered, own)
            entries.all_reduce(own, cb.ReduceOp.SUM, True).wait()
            odd = own.t(), own.to(torch.complex64).conj(), own.to_sparse(), own.to("meta")
            answers = [entries.all_reduce(each, cb.ReduceOp.SUM, False) for each in odd]
            with TorchDispatchMode():
                answers.append(entries.barrier(False))
        return gathered.flatten().tolist(), own.flatten().tolist(), answers

    assert ranks(rank, 2, "shm") == [([1] * 4 + [2] * 4, [3] * 4, [DECLINED] * 5)] * 2
