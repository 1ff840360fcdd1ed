"""Comm-off switches."""

import contextlib
import warnings

import pytest
import torch

import commbackend as cb
from commbackend._group.backend import OPERATIONS

NEVER_OFF = {"all_gather_object", "broadcast_object_list", "gather_object", "scatter_object_list"}
NEVER_OFF |= {"send_object_list", "recv_object_list", "all_gather_uneven"}  # or its shapes


def receive_batch(x, out):
    return cb.batch_isend_irecv([cb.P2POp(cb.isend, x, 0), cb.P2POp(cb.irecv, out, 0)])[1]


KEPT, ZEROS, TWICE, OWN_SLICE = [9] * 4, [0] * 4, [3, 4, 3, 4], [3, 4, 9, 9]
# On rank 1 of 2, with x = [1, 2, 3, 4] and out = [9, 9, 9, 9]: the family, a call, and `out` after.
CASES = {
    "all_reduce": ("all_reduce", lambda f, x, out: f(out), KEPT),
    "inference_all_reduce": ("all_reduce", lambda f, x, out: f(out), KEPT),
    "all_reduce_coalesced": ("all_reduce", lambda f, x, out: f([x, out]), KEPT),
    "reduce": ("reduce", lambda f, x, out: f(out, 1), KEPT),
    "broadcast": ("broadcast", lambda f, x, out: f(out, 0), KEPT),
    "gather": ("gather", lambda f, x, out: f(x[2:], out.chunk(2), 1), TWICE),
    "scatter": ("scatter", lambda f, x, out: (f(out[:2], x.chunk(2), 1), f(out[2:])), [3, 4, 0, 0]),
    "all_gather": ("all_gather", lambda f, x, out: f(out.chunk(2), x[2:]), TWICE),
    "all_gather_single": ("all_gather", lambda f, x, out: f(out, x[2:]), TWICE),
    "all_gather_into_tensor": ("backward", lambda f, x, out: f(out, x[2:]), TWICE),
    "all_gather_coalesced": ("all_gather", lambda f, x, out: f([out], [x[2:]]), TWICE),
    "reduce_scatter": ("reduce_scatter", lambda f, x, out: f(out[:2], x.chunk(2)), OWN_SLICE),
    "reduce_scatter_single": ("reduce_scatter", lambda f, x, out: f(out[:2], x), OWN_SLICE),
    "reduce_scatter_tensor": ("backward", lambda f, x, out: f(out[:2], x), OWN_SLICE),
    "reduce_scatter_coalesced": ("reduce_scatter", lambda f, x, out: f([out[:2]], [x]), OWN_SLICE),
    "all_to_all": (
        "all_to_all",
        lambda f, x, out: f([out[:3], out[3:]], [x[:2], x[3:]]),
        [1, 2, 0, 4],
    ),
    "all_to_all_single": ("all_to_all", lambda f, x, out: f(out, x), [1, 2, 3, 4]),
    "barrier": ("barrier", lambda f, x, out: f(), KEPT),
    "monitored_barrier": ("barrier", lambda f, x, out: f(), KEPT),
    "send": ("p2p", lambda f, x, out: f(out, 0), KEPT),
    "isend": ("p2p", lambda f, x, out: f(out, 0), KEPT),
    "recv": ("p2p", lambda f, x, out: f(out, 0), ZEROS),
    "irecv": ("p2p", lambda f, x, out: f(out), ZEROS),
    "batch_isend_irecv": ("p2p", lambda f, x, out: receive_batch(x, out), ZEROS),
}


def test_every_operation_has_a_case():
    assert set(OPERATIONS) == CASES.keys() | NEVER_OFF


def test_a_switch_stops_every_form_of_its_family(ranks, backend):
    def rank(world):
        warnings.simplefilter("ignore")
        gate, results = cb.new_group(), {}
        # Rank 0 makes none of the calls: one that waited for it would hang.
        for name, (family, call, _) in CASES.items() if world.rank else ():
            for form, block in (
                ("alone", contextlib.nullcontext),
                ("block", cb.coalescing_manager),
            ):
                x, out = torch.tensor([1, 2, 3, 4]), torch.full((4,), 9)
                with cb.comm_off(family), block():
                    call(getattr(cb, name), x, out)
                assert x.tolist() == [1, 2, 3, 4]
                results[name, form] = out.tolist()
        gate.barrier()
        if world.rank == 0:  # and a send that had got through would arrive here
            stray = world.irecv(torch.zeros(4, dtype=torch.int64), 1)
            with pytest.raises(cb.CommTimeoutError, match="not done"):
                stray.wait(0.05)
        gate.barrier()
        return results

    expected = {(name, form): c[2] for name, c in CASES.items() for form in ("alone", "block")}
    assert ranks(rank, 2, backend)[1] == expected


def test_what_follows_skipped_calls_is_right(ranks, backend):
    def rank(world):
        warnings.simplefilter("ignore")
        x, y, objects = torch.tensor([world.rank + 1]), torch.tensor([world.rank + 1]), [0, 0]
        with cb.comm_off():
            work = cb.all_reduce(x, async_op=True)
            cb.broadcast(x, 0)
            cb.all_gather_object(objects, "ab"[world.rank] * 1000)
        cb.all_reduce(y)
        assert objects == ["a" * 1000, "b" * 1000]
        assert work.wait(10)
        assert work.is_completed()
        return work.get_future().wait()[0].item(), y.item()

    assert ranks(rank, 2, backend) == [(1, 3), (2, 3)]


def test_scopes_setters_and_the_warning(ranks, backend):
    def rank(world):
        other = cb.new_group()

        def sums():
            tensors = torch.ones(2, 1)
            world.all_reduce(tensors[0])
            other.all_reduce(tensors[1])
            return tensors.flatten().tolist()

        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert other.comm_off("AllReduce, broadcast")(sums)() == [2, 1]
            with cb.comm_off("all_reduce"):
                with contextlib.suppress(KeyError), cb.comm_off("all-reduce"):
                    raise KeyError
                assert sums() == [1, 1]
            cb.reduce_comm_off(True)
            assert sums() == [2, 2]
            world.all_reduce_comm_off(True)
            assert sums() == [1, 2]
            world.all_reduce_comm_off(False)
            assert sums() == [2, 2]
        return [str(warning.message).split(":")[0] for warning in caught]

    said = [f"communication is off for {names}" for names in ("all_reduce, broadcast", "reduce")]
    assert ranks(rank, 2, backend) == [said] * 2


def test_an_unknown_family_lists_the_valid_ones(monkeypatch):
    with pytest.raises(ValueError, match=r"Did you mean 'all_reduce'.*Valid: .*p2p"):
        cb.comm_off("all_redcue")
    monkeypatch.setenv("COMMBACKEND_OFF", "brodcast")
    with pytest.raises(cb.ConfigError, match=r"COMMBACKEND_OFF.*'broadcast'"):
        cb.init("gloo")


def test_the_environment_switches_off(processes):
    def rank():
        with pytest.warns(RuntimeWarning, match="no longer valid"):
            cb.init("gloo")
        x = torch.ones(1)
        cb.all_reduce(x)
        return x.item()

    outcomes = processes(rank, 2, env={"COMMBACKEND_OFF": "All_Reduce, broadcast"})
    assert [o.value or o.traceback for o in outcomes] == [1, 1]


def test_a_switch_on_one_rank_only_shows_in_the_error(ranks, backend):
    def rank(world):
        warnings.simplefilter("ignore")
        group = cb.new_group(timeout=0.5)
        group.all_reduce_comm_off(world.rank == 1)
        message = None
        try:
            group.all_reduce(torch.ones(1))
        except cb.CommError as error:
            message = str(error)
        world.barrier()
        return message

    message = ranks(rank, 2, backend)[0]
    assert "rank 1" in message
    assert "switched off" in message
