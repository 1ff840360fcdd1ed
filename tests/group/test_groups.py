"""Subgroups, and the ranks outside them."""

import pytest
import torch

import commbackend as cb


def test_members_and_non_members(ranks, backend):
    def rank(world):
        pair = cb.new_group([2, 1], group_desc="pair")
        x = torch.tensor([10 * world.rank])
        if world.rank == 0:
            with pytest.warns(UserWarning, match="not in pair"), pair.coalescing_manager():
                assert cb.all_reduce(x, group=pair, async_op=True) is None
            with pytest.raises(ValueError, match="not in group"):
                pair.new_group()
        else:
            cb.broadcast(x, src=2, group=pair)
            with pytest.raises(ValueError, match=r"ranks are \[1, 2\]"):
                pair.broadcast(x, src=0)
        assert (cb.get_global_rank(pair, 0), cb.get_group_rank(pair, 2)) == (1, 1)
        result = cb.get_rank(pair), cb.get_world_size(pair), x.item()
        cb.destroy_process_group(pair)
        world.barrier()
        return result

    assert ranks(rank, 3, backend) == [(-1, -1, 0), (0, 2, 20), (1, 2, 20)]


def test_only_members_need_call_and_their_order_can_be_kept(ranks, backend):
    def rank(world):
        order = torch.full((2,), -1)
        if world.rank != 1:
            pair = cb.new_group([2, 0], sort_ranks=False)
            pair.new_group(sort_ranks=False).all_gather_single(order, torch.tensor([world.rank]))
        cb.new_group().barrier()
        return order.tolist()

    assert ranks(rank, 3, backend) == [[2, 0], [-1, -1], [2, 0]]


def test_groups_of_the_same_ranks_are_independent(ranks, backend):
    def rank(world):
        groups = [cb.new_group(timeout=30), cb.new_group(backend="gloo")]
        tensors = [torch.tensor([1]), torch.tensor([10])]
        order = [0, 1] if world.rank else [1, 0]
        for work in [groups[i].all_reduce(tensors[i], async_op=True) for i in order]:
            work.wait()
        world.barrier()
        groups[0].abort()
        with pytest.raises(cb.PeerError, match="called abort"):
            groups[0].barrier()
        groups[1].all_reduce(tensors[1])
        cb.destroy_process_group()
        with pytest.raises(cb.CommError, match="destroyed"):
            groups[1].barrier()
        return [t.item() for t in tensors], groups[0].timeout, groups[1].get_backend()

    assert ranks(rank, 2, backend) == [([2, 40], 30, "gloo")] * 2


def test_bad_members_are_refused(ranks):
    def rank(world):
        for members in ([], [0, 0], [1], [-1]):
            with pytest.raises(ValueError, match="new_group"):
                cb.new_group(members)
        with pytest.raises(TypeError, match="integer"):
            cb.new_group(["0"])
        return cb.new_group(range(1)).ranks

    assert ranks(rank, 1, "gloo") == [(0,)]
