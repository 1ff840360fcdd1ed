"""NumPy arrays and other DLPack buffers in the collectives."""

import numpy as np
import pytest
import torch
from foreign_buffer import Foreign

import commbackend as cb


def frozen(values):
    array = np.array(values, dtype=np.float32)
    array.flags.writeable = False
    return array


def every_op(world):
    r = world.rank

    def zeros(*shape):
        return np.zeros(shape, np.float32)

    for wrap in (lambda array: array, Foreign, torch.from_numpy if r else Foreign):
        for _ in range(2):  # the second time, the framework may have kept a plan
            cb.all_reduce(wrap(x := np.array([r + 1.0])))
            assert x.tolist() == [3]
        cb.all_reduce(wrap((grid := np.full((2, 2), r + 1))[:, 0]), async_op=True).wait()
        assert grid.tolist() == [[3, r + 1]] * 2
        with cb.coalescing_manager():
            cb.all_reduce(wrap(x))
            cb.all_reduce_coalesced([wrap(x), wrap(grid)], cb.ReduceOp.MAX)
        assert (x.tolist(), grid.tolist()) == ([6], [[3, 2]] * 2)

    own, both = frozen([r + 1]), frozen([r + 1, 10 * r])
    cb.broadcast(x := zeros(1) if r else own, 0)
    assert x == 1
    cb.reduce(x := own if r else own.copy(), 0)
    assert x == [3, 2][r]
    outputs = [zeros(2, 1) for _ in range(8)]
    cb.all_gather([*outputs[0]], own)
    cb.all_gather_single(outputs[1], own)
    cb.all_gather_coalesced([outputs[2]], [own])
    cb.all_to_all([*outputs[3]], [own, own])
    cb.all_to_all_single(outputs[4], frozen([0, r + 1, r + 1])[:0:-1])
    for root in range(2):
        cb.gather(own, [*outputs[5]] if r == root else None, root)
    assert [output.tolist() for output in outputs[:6]] == [[[1], [2]]] * 6
    cb.reduce_scatter(outputs[6][0], [both[:1], both[1:]])
    cb.reduce_scatter_single(outputs[6][1], both)
    cb.reduce_scatter_coalesced([outputs[7][0]], [both])
    cb.scatter(outputs[7][1], None if r else [frozen([3]), frozen([10])])
    assert [output.tolist() for output in outputs[6:]] == [[[[3], [10]][r]] * 2] * 2
    ring = [cb.P2POp(cb.isend, own, 1 - r), cb.P2POp(cb.irecv, x := zeros(1), 1 - r)]
    assert all(work.wait() for work in cb.batch_isend_irecv(ring))
    assert x == 2 - r
    cb.recv(x, 0) if r else cb.send(frozen([7]), 1)
    assert x == [2, 7][r]
    parts = cb.all_gather_uneven(np.arange(r + 1))
    assert [(type(part), part.tolist()) for part in parts] == [
        (np.ndarray, [0]),
        (np.ndarray, [0, 1]),
    ]

    for call in (
        lambda: cb.all_reduce(own),
        lambda: cb.broadcast(own, 1 - r),
        lambda: cb.all_gather([own, zeros(1)], own),
        lambda: cb.reduce_scatter_single(own, both),
        lambda: cb.irecv(own, 1 - r),
    ):
        with pytest.raises(ValueError, match=f"on rank {r}: .* is a read-only array"):
            call()
    with pytest.raises(TypeError, match="tensor is an array of <U1"):
        cb.all_reduce(np.array(["a"]))
    cb.barrier()


def test_every_op_works_on_their_own_memory(ranks, backend):
    ranks(every_op, 2, backend)
