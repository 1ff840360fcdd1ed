"""torch.distributed's own functions, on the backend "commbackend"."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from scenarios import Scenarios, check
from torch.testing import assert_close

import commbackend as cb

W = 3
scenario = Scenarios()


def values(rank, *shape):
    return torch.arange(float(torch.Size(shape).numel())).view(shape) + 100 * rank


def mine(*shape):
    return values(dist.get_rank(), *shape)


def everyones(*shape):
    return torch.stack([values(rank, *shape) for rank in range(W)])


@scenario
def collectives():
    rank = dist.get_rank()
    for async_op in (False, True):

        def call(function, *args, async_op=async_op, **kwargs):
            work = function(*args, **kwargs, async_op=async_op)
            assert work.wait() and work.is_completed() if async_op else work is None

        call(dist.all_reduce, x := mine(2, 3).t(), dist.ReduceOp.AVG)
        assert_close(x, everyones(2, 3).mean(0).t())
        call(dist.reduce, x := mine(4), 1, dist.ReduceOp.MAX)
        assert_close(x, values(2 if rank == 1 else rank, 4))
        call(dist.broadcast, x := mine(4), 2)
        assert_close(x, values(2, 4))
        call(dist.all_gather, list(x := torch.zeros(W, 2)), mine(2))
        assert_close(x, everyones(2))
        call(dist.all_gather_into_tensor, x := torch.zeros(W * 2), mine(2))
        assert_close(x, everyones(2).flatten())
        call(dist.reduce_scatter, x := torch.zeros(2), list(mine(W, 2)))
        assert_close(x, everyones(W, 2).sum(0)[rank])
        call(dist.reduce_scatter_tensor, x := torch.zeros(2), mine(W * 2))
        assert_close(x, everyones(W, 2).sum(0)[rank])
        x = torch.zeros(W, 2)
        call(dist.gather, mine(2), list(x) if rank == 1 else None, 1)
        assert_close(x, everyones(2) * (rank == 1))
        if hasattr(dist, "gather_single"):
            call(dist.gather_single, mine(2), x := torch.zeros(W * 2), 1)
            assert_close(x, everyones(2).flatten() * (rank == 1))
        call(dist.scatter, x := torch.zeros(2), list(everyones(2)) if rank == 2 else None, 2)
        assert_close(x, mine(2))
        call(dist.all_to_all, list(x := torch.zeros(W, 2)), list(mine(W, 2)))
        assert_close(x, everyones(W, 2)[:, rank])
        call(dist.all_to_all_single, x := torch.zeros(W * rank), mine(3), [rank] * W, [0, 1, 2])
        assert_close(x, everyones(3).split([0, 1, 2], 1)[rank].flatten())
        call(dist.barrier)
    dist.monitored_barrier(timeout=timedelta(seconds=30))


@scenario
def methods_with_bare_tensors():
    group = dist.group.WORLD
    assert_close(group.allreduce(mine(2)).get_future().wait(), [everyones(2).sum(0)])
    assert_close(group.allreduce([mine(2)], dist.ReduceOp.MIN).result(), [values(0, 2)])
    assert_close(group.broadcast(mine(2), 1).result(), [values(1, 2)])
    assert_close(group.allgather(list(torch.zeros(W, 2)), mine(2)).result(), list(everyones(2)))
    group.reduce(x := mine(2), 0, dist.ReduceOp.MAX).wait()
    assert_close(x, values(2, 2) if group.rank() == 0 else mine(2))
    group.barrier().wait()


@scenario
def transfers():
    rank, x = dist.get_rank(), torch.zeros(2)
    after, before = (rank + 1) % W, (rank - 1) % W
    ops = [dist.P2POp(dist.isend, mine(2), after), dist.P2POp(dist.irecv, x, before)]
    for work in dist.batch_isend_irecv(ops):
        work.wait()
    assert_close(x, values(before, 2))
    pair = dist.new_group([1, 2])
    if rank == 2:
        dist.send(mine(2) + 1, 1, pair, tag=7)
    elif rank == 1:
        assert dist.recv(x, group=pair, tag=7) == 2
        assert_close(x, values(2, 2) + 1)


@scenario
def subgroups_serve_both_apis():
    pair = dist.new_group([1, 2])
    if dist.get_rank() == 0:
        assert cb.get_rank(pair) == -1
        return
    dist.broadcast(x := mine(2), 2, pair)
    assert_close(x, values(2, 2))
    cb.all_reduce(x := mine(2), group=pair)
    assert_close(x, values(1, 2) + values(2, 2))
    dist.destroy_process_group(pair)
    with pytest.raises(cb.CommError, match="destroyed"):
        cb.barrier(pair)


@scenario
def coalescing():
    for device in (None, torch.device("cpu")):
        x, y = mine(2), mine(3)
        with dist._coalescing_manager(device=device, async_ops=True) as block:
            dist.all_reduce(x)
            dist.all_reduce(y)
        block.wait()
        assert_close([x, y], [everyones(2).sum(0), everyones(3).sum(0)])


@scenario
def operators_of_compiled_code():
    ops, name = torch.ops._c10d_functional, dist.group.WORLD.group_name
    x = ops.all_gather_into_tensor_out(mine(2), W, name, out=torch.zeros(W * 2))
    assert_close(ops.wait_tensor(x), everyones(2).flatten())
    x = ops.reduce_scatter_tensor(mine(W * 2), "sum", W, name)
    assert_close(ops.wait_tensor(x), everyones(W, 2).sum(0)[dist.get_rank()])
    x = ops.all_to_all_single(mine(W), [1] * W, [1] * W, name)
    assert_close(ops.wait_tensor(x), everyones(W)[:, dist.get_rank()])
    assert_close(ops.wait_tensor(ops.broadcast(mine(2), 1, name)), values(1, 2))


@scenario
def sparse():
    def rows(rank):  # rank 0 has none
        return values(rank, 4, 2) * (torch.arange(4) < rank)[:, None]

    with cb.comm_off("all_gather"):  # how it is done is not the switches' business
        dist.all_reduce(x := rows(dist.get_rank()).to_sparse(1))
    assert_close(x.to_dense(), sum(map(rows, range(W))))
    with cb.comm_off("all_reduce"):
        dist.all_reduce(x := rows(dist.get_rank()).to_sparse(1))
    assert_close(x.to_dense(), rows(dist.get_rank()))
    with pytest.raises(cb.MismatchError, match=r"rank 2: .*shape \(6,\)"):
        dist.all_reduce(torch.ones(4 + dist.get_rank()).to_sparse())


@scenario
def switches_spare_objects():
    rank = dist.get_rank()
    with cb.comm_off():
        dist.all_reduce(x := mine(2))
        dist.broadcast(x, 1)
        assert_close(x, mine(2))
        assert dist.recv(x) != rank
        assert_close(x, torch.zeros(2))
        dist.all_gather_object(names := [None] * W, "r" * rank)
        assert names == ["", "r", "rr"]
        dist.broadcast_object_list(one := [rank], 1)
        assert one == [1]
        dist.scatter_object_list(one, names, 0)
        dist.gather_object(one[0], back := [None] * W if rank == 0 else None)
        assert back == (names if rank == 0 else None)
        if rank == 0:
            dist.send_object_list(["note"], 1)
        elif rank == 1:
            dist.recv_object_list(one, 0)
            assert one == ["note"]


@scenario
def a_failure_is_our_error():
    if dist.get_rank() == 2:
        dist.distributed_c10d._get_default_store().wait(["called/0", "called/1"])
        dist.group.WORLD.abort()
        return
    work = dist.all_reduce(mine(2), async_op=True)
    dist.distributed_c10d._get_default_store().set(f"called/{dist.get_rank()}", "")
    with pytest.raises(cb.PeerError, match="rank 2"):
        work.wait()
    assert isinstance(work.exception(), cb.CommError)
    with pytest.raises(RuntimeError, match="rank 2"):
        work.get_future().wait()
    with pytest.raises(cb.CommError, match="rank 2"):
        dist.barrier()


@scenario
def the_timeout_is_honoured():
    group = dist.new_group(timeout=timedelta(seconds=20))
    assert (cb.get_world_group().timeout, group.backend.timeout) == (1800, 20)
    if dist.get_rank() != 2:
        with pytest.raises(cb.CommTimeoutError, match="rank 2"):
            dist.monitored_barrier(group, timedelta(seconds=0.3))
    dist.barrier()


@pytest.fixture(scope="module", params=["shm", "gloo"])
def results(request, processes):
    return scenario.run(processes, W, COMMBACKEND=request.param)


@pytest.mark.parametrize("name", scenario.functions)
def test_call(results, name):
    check(results[name])
