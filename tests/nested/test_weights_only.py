"""With `weights_only`, the helpers give the same results, and load no class that is not allowed."""

import pickle
from fractions import Fraction

import pytest
import torch

import commbackend as cb
from commbackend import nested


def test_results_are_the_same(ranks, backend):
    def rank(world):
        r, layer = world.rank, torch.nn.Linear(2, 2)
        ragged = {"x": torch.ones(r + 1), "n": r, "text": f"rank {r}"}
        tied = {"state": layer.state_dict(), "again": layer.weight, "note": (None, 1.5)}
        calls = [
            (nested.gather, ragged),
            (nested.all_gather, ragged),
            (nested.gather_to, ragged),
            (nested.pad_across_processes, ragged),
            (nested.reduce, {"x": torch.ones(2) * r, "n": r}),
            (nested.broadcast, {"x": torch.ones(2) * r, "n": r}),
            (nested.broadcast_from, tied),
            (nested.copy_tensor_to_devices, torch.ones(2) if r else None),
            (nested.broadcast_object_list, [ragged]),
            (nested.gather_object, ragged),
            (nested.gather_scalar, r / 2),
        ]
        for call, data in calls:
            assert repr(call(data, weights_only=True)) == repr(call(data)), call.__name__
        received = nested.broadcast_from(tied, weights_only=True)
        assert received["state"]["weight"].data_ptr() == received["again"].data_ptr()
        assert received["state"]._metadata == tied["state"]._metadata

    ranks(rank, 2, backend)


def test_another_class_is_refused(ranks):
    def rank(world):
        data = {"x": torch.ones(1), "share": Fraction(1, 3)}
        for call in (nested.gather_object, nested.reduce):
            with pytest.raises(pickle.UnpicklingError, match="Fraction"):
                call(data, weights_only=True)
        for call in (nested.broadcast_from, nested.broadcast):
            with pytest.raises(pickle.UnpicklingError if world.rank else cb.PeerError):
                call(data, weights_only=True)
        with pytest.raises(cb.MismatchError, match="weights_only"):
            nested.gather(torch.ones(1), weights_only=world.rank == 0)
        with torch.serialization.safe_globals([Fraction]):
            return nested.broadcast_from(data, weights_only=True)["share"]

    assert ranks(rank, 2, "shm") == [Fraction(1, 3)] * 2
