"""Objects from one rank to another, and gathering tensors whose shapes the peers do not know."""

import fractions
import pickle
import threading
import warnings

import pytest
import torch

import commbackend as cb


def test_object_lists(ranks, backend):
    lists = [[], [1, "two"], [b"x" * 465], [b"x" * 100_000, {"a": None}]]

    def rank(world):
        warnings.simplefilter("ignore")
        received = []
        with cb.comm_off():
            for objects in lists:
                if world.rank == 2:
                    cb.send_object_list(objects, 0)
                elif world.rank == 0:
                    places = [None] * len(objects)
                    received.append((cb.recv_object_list(places), places))
        return received

    assert ranks(rank, 3, backend)[0] == [(2, objects) for objects in lists]


def test_a_bad_object_list_names_the_sender_and_spares_the_group(ranks, backend):
    def rank(world):
        call = cb.send_object_list if world.rank else cb.recv_object_list
        with pytest.raises(cb.PeerError, match="could not pickle the object of rank 1"):
            call([threading.Lock()], 1 - world.rank)
        if world.rank:
            call(["long" * 1000, 2], 0)
        else:
            with pytest.raises(cb.MismatchError, match="rank 1 sent 2 objects"):
                call([None], 1)
        call(last := [world.rank], 1 - world.rank)
        return last

    assert ranks(rank, 2, backend) == [[1], [1]]


def each_object_call(world, value, **options):
    """Calls that bring rank 1's `value` to rank 0, and return it there."""

    def broadcast():
        cb.broadcast_object_list(box := [value], 1, **options)
        return box[0]

    def all_gather():
        cb.all_gather_object(box := [None] * 2, value, **options)
        return box[1]

    def gather():
        cb.gather_object(value, box := None if world.rank else [None] * 2, **options)
        return box and box[1]

    def scatter():
        cb.scatter_object_list(box := [None], [value, None], 1, **options)
        return box[0]

    def send():
        call = cb.send_object_list if world.rank else cb.recv_object_list
        call(box := [value], 1 - world.rank, **options)
        return box[0]

    return broadcast, all_gather, gather, scatter, send


@pytest.mark.parametrize("spec", ["shm", "gloo", "hybrid"])
def test_weights_only(ranks, spec):
    def rank(world):
        def outcomes(value, weights_only):
            value = value if world.rank else None
            for call in each_object_call(world, value, weights_only=weights_only):
                try:
                    yield repr(call())
                except (pickle.UnpicklingError, cb.MismatchError) as error:
                    yield type(error).__name__

        return [
            [*outcomes(fractions.Fraction(1, 3), True)],
            [*outcomes(7, world.rank == 0)],
            [*outcomes({"a": torch.ones(1), "b": ["text", 2]}, True)],
        ]

    refused, unlike, plain = ranks(rank, 2, spec)[0]
    assert refused == ["UnpicklingError"] * 5
    assert unlike == ["MismatchError"] * 5
    assert plain == ["{'a': tensor([1.]), 'b': ['text', 2]}"] * 5


def test_all_gather_uneven(ranks, backend):
    def own(rank):
        return [torch.zeros(0, 3), torch.tensor(5.0), torch.arange(6.0).view(2, 3).T][rank]

    def rank(world):
        warnings.simplefilter("ignore")
        with pytest.raises(cb.MismatchError, match=r"rank 2: all_gather_uneven\(int64\)"):
            cb.all_gather_uneven(torch.ones(1, dtype=torch.int64 if world.rank == 2 else None))
        with cb.comm_off("all_gather"):
            off = cb.all_gather_uneven(torch.ones(world.rank))
        return cb.all_gather_uneven(own(world.rank)), [part.tolist() for part in off]

    results = ranks(rank, 3, backend)
    for gathered, _ in results:
        torch.testing.assert_close(gathered, [own(rank) for rank in range(3)])
    assert results[1][1] == [[], [1], [1, 0]]
