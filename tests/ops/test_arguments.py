"""The operations' signatures, and what a bad argument does."""

import inspect

import pytest
import torch
import torch.distributed as dist

import commbackend as cb
from commbackend._base.torch_internals import _RELEASE, NEWEST_TESTED
from commbackend._group.backend import OPERATIONS


def freed(start):
    """Two elements of a storage that has been resized to nothing."""
    view = torch.ones(1000)[start : start + 2]
    view.untyped_storage().resize_(0)
    return view


def bad_calls(x, y):
    """Each has two ranks' worth of room in `y`, and is made on rank 0 of 2."""
    yield TypeError, "must be a tensor", lambda: cb.all_reduce([1.0])
    yield TypeError, "on rank 0: op must be a ReduceOp", lambda: cb.all_reduce(x, "sum")
    yield TypeError, "BAND has no meaning", lambda: cb.all_reduce(x, cb.ReduceOp.BAND)
    yield TypeError, "sparse", lambda: cb.all_reduce(x.to_sparse())
    for view in (freed(0), freed(500)):
        yield ValueError, "storage was freed", lambda view=view: cb.all_reduce(view)
        yield ValueError, "storage was freed", lambda view=view: cb.all_gather_single(y, view)
        yield ValueError, "storage was freed", lambda view=view: cb.all_reduce_coalesced([x, view])
    yield TypeError, "group must come", lambda: cb.all_reduce(x, group="world")
    yield ValueError, "on meta", lambda: cb.all_reduce(x.to("meta"))
    yield ValueError, "share memory", lambda: cb.all_reduce(x.expand(3, 2))
    yield ValueError, "share memory", lambda: cb.all_reduce_coalesced([y, y[1:]])
    yield TypeError, "must be a tensor", lambda: cb.all_reduce_coalesced([x, None])
    yield ValueError, "one device", lambda: cb.all_reduce_coalesced([x, y.to("meta")])
    yield ValueError, "src is rank 2", lambda: cb.broadcast(x, 2)
    yield ValueError, "src is rank -1", lambda: cb.broadcast(x, -1)
    for root in (True, torch.tensor(0.0), torch.tensor([0, 1]), x.numpy()):
        yield TypeError, "on rank 0: src must be an integer", lambda r=root: cb.broadcast(x, r)
    yield ValueError, "pass src or group_src", lambda: cb.broadcast(x)
    yield ValueError, "not both", lambda: cb.reduce(x, 0, group_dst=0)
    yield ValueError, "root must pass", lambda: cb.gather(x)
    yield ValueError, "only the root", lambda: cb.gather(x, list(y.chunk(2)), 1)
    yield ValueError, "has shape", lambda: cb.scatter(x, [y[:2], y[:3]])
    yield ValueError, "1 entries", lambda: cb.all_gather([y[:2]], x)
    yield ValueError, "has shape", lambda: cb.all_gather_single(y[:3], x)
    yield ValueError, "one dtype", lambda: cb.all_gather_single(y, x.int())
    yield ValueError, "entries", lambda: cb.all_gather_coalesced([y], [x, x])
    yield ValueError, "has shape", lambda: cb.reduce_scatter_single(y, x)
    yield ValueError, "do not divide", lambda: cb.all_to_all_single(y[:3], torch.ones(3))
    yield ValueError, "add up", lambda: cb.all_to_all_single(y, x, [1, 1], [1, 1])
    yield ValueError, "tag must be", lambda: cb.isend(x, 1, tag=-1)
    yield ValueError, "itself", lambda: cb.send(x, 0)
    good, bad = cb.P2POp(cb.isend, x, 1), cb.P2POp(cb.irecv, y, 5)
    yield ValueError, "rank 5", lambda: cb.batch_isend_irecv([good, bad])
    yield TypeError, "a P2POp", lambda: cb.batch_isend_irecv([good, ("send", x, 0, 1, None)])
    alone = cb.P2POp(cb.isend, x, 1, cb.new_group([0]))
    yield ValueError, "same group", lambda: cb.batch_isend_irecv([good, alone])
    yield ValueError, "3 entries", lambda: cb.all_gather_object([0, 0, 0], 1)
    yield ValueError, "barrier on rank 0: .* above zero", lambda: cb.barrier(timeout=-1)
    yield ValueError, "on rank 0: 'soon' is not a time", lambda: cb.monitored_barrier(None, "soon")
    yield TypeError, r"on rank 0: \[5\] is not a time", lambda: cb.barrier(timeout=[5])


def test_a_bad_argument_raises_before_anything_is_sent_or_written(ranks, backend):
    def rank(world):
        x, y = torch.arange(2.0), torch.arange(4.0)
        for kind, cause, call in bad_calls(x, y) if world.rank == 0 else ():
            with pytest.raises(kind, match=cause):
                call()
        # Rank 1 has made none of those calls, so these work only if they left no trace.
        cb.all_reduce(y, dist.ReduceOp.SUM)
        cb.recv(x, 0) if world.rank else cb.send(x + 5, 1)
        return x.tolist(), y.tolist()

    assert ranks(rank, 2, backend) == [([0, 1], [0, 2, 4, 6]), ([5, 6], [0, 2, 4, 6])]


def parameters(function):
    return [
        (name, getattr(parameter.default, "name", parameter.default))
        for name, parameter in inspect.signature(function).parameters.items()
    ]


@pytest.mark.parametrize("name", sorted(OPERATIONS))
def test_a_module_function_is_its_method_with_a_group(name):
    function = [entry for entry in parameters(getattr(cb, name)) if entry[0] != "group"]
    assert function == parameters(getattr(cb.Backend, name))[1:]


@pytest.mark.skipif(_RELEASE < NEWEST_TESTED, reason="an older torch has fewer arguments")
@pytest.mark.parametrize("name", [name for name in OPERATIONS if hasattr(dist, name)])
def test_a_module_function_has_torchs_arguments(name):
    # `config` tunes one call of torch's own NCCL backend.
    torchs = [entry for entry in parameters(getattr(dist, name)) if entry[0] != "config"]
    assert parameters(getattr(cb, name)) == torchs
