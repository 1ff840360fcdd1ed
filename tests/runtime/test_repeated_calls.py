"""A call that only looks like an earlier one is checked and staged afresh."""

from contextlib import nullcontext

import numpy
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import commbackend as cb


def repeated(call, *arguments):
    for _ in range(2):
        call(*(each.clone() if torch.is_tensor(each) else each for each in arguments))


def test_the_same_bytes_in_another_form(ranks):
    def rank(_):
        repeated(cb.all_reduce, torch.ones(4))
        with torch.inference_mode():
            repeated(cb.all_reduce, frozen := torch.ones(4))
        wide = torch.ones(8)
        forms = [wide[::2], torch.ones(2, 2).T, frozen, torch.ones(4).requires_grad_()]
        forms += [torch.ones(4, dtype=torch.int32), torch._neg_view(-torch.ones(4))]
        for tensor in forms * 2:
            cb.all_reduce(tensor)
        return [tensor.flatten().tolist() for tensor in forms], wide[1::2].tolist()

    assert ranks(rank, 2, "gloo") == [([[4] * 4] * 6, [1] * 4)] * 2


def test_an_output_that_overlaps_its_input_this_time(ranks):
    def rank(_):
        repeated(cb.all_to_all_single, torch.zeros(4), torch.ones(4))
        memory = torch.arange(6.0) + 10 * cb.get_rank()
        cb.all_to_all_single(memory[1:5], memory[:4])
        return memory[1:5].tolist()

    assert ranks(rank, 2, "gloo") == [[0, 1, 10, 11], [2, 3, 12, 13]]


def test_a_root_that_only_equals_an_integer(ranks, backend):
    def rank(_):
        calls = [
            lambda root: cb.broadcast(torch.ones(4), root),
            lambda root: cb.broadcast(torch.ones(4), group_src=root),
            lambda root: cb.reduce(torch.ones(4), root),
            lambda root: cb.reduce(torch.ones(4), group_dst=root),
        ]
        for hooked in (nullcontext, lambda: cb.recorder.add_hook(id)):
            with hooked():
                for call in calls:
                    repeated(call, 1)
                    for root in (True, 1.0):
                        with pytest.raises(TypeError, match="must be an integer"):
                            call(root)
                    call(numpy.int64(1))
        return True

    assert ranks(rank, 2, backend) == [True] * 2


def test_mistakes_switches_blocks_and_tracers_still_count(ranks):
    def rank(_):
        repeated(cb.all_reduce, x := torch.ones(4))
        repeated(cb.all_gather_single, torch.zeros(8), x)
        (freed := torch.ones(4)).untyped_storage().resize_(0)
        with pytest.raises(ValueError, match="freed"):
            cb.all_reduce(freed)
        with pytest.raises(TypeError, match="must be a tensor"):
            cb.all_gather_single(torch.zeros(8), [1, 2, 3, 4])
        with pytest.warns(RuntimeWarning), cb.comm_off("all_reduce"):
            cb.all_reduce(x)
        with cb.coalescing_manager():
            cb.all_reduce(x)
            assert x[0] == 1
        graph = make_fx(lambda x: (cb.all_reduce(x), x)[1])(torch.ones(4))
        assert graph(x)[0] == 4
        with pytest.raises(cb.MismatchError):
            cb.all_gather_single(torch.zeros(8), x) if cb.get_rank() else cb.all_reduce(x)
        return True

    assert ranks(rank, 2, "gloo") == [True] * 2
