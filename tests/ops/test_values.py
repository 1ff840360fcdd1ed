"""Small calls whose right results are written out, each a fault met in other libraries."""

import pytest
import torch
from torch import tensor

import commbackend as cb

MAX, MIN, AVG = cb.ReduceOp.MAX, cb.ReduceOp.MIN, cb.ReduceOp.AVG


def reduced(group, values, op=cb.ReduceOp.SUM):
    group.all_reduce(values, op)
    return values


def test_broadcast_of_a_column_leaves_the_other_column(ranks, backend):
    def run(group):
        matrix = tensor([[1, 2], [3, 4]]) + 10 * group.rank
        group.broadcast(matrix[:, 0], 0)
        return matrix.tolist()

    assert ranks(run, 2, backend) == [[[1, 2], [3, 4]], [[1, 12], [3, 14]]]


def test_all_reduce_of_a_transpose(ranks, backend):
    def run(group):
        blocking, later = ((tensor([[1, 2], [3, 4]]) * (group.rank + 1)).t() for _ in range(2))
        group.all_reduce(blocking)
        group.all_reduce(later, async_op=True).wait()
        return blocking.tolist(), later.tolist()

    assert ranks(run, 2, backend) == [([[3, 9], [6, 12]],) * 2] * 2


def every_op(group, shape):
    """Each op's outputs, where rank r's inputs are filled with r + 1."""
    size, is_root = group.size, group.rank == 0
    results = {}

    def own(*outer):
        return torch.full((*outer, *shape), group.rank + 1.0)

    def each():
        return [own() for _ in range(size)]

    def run(name, output, *arguments, **keywords):
        assert getattr(group, name)(output, *arguments, **keywords) is None
        results[name] = output

    run("all_reduce", own())
    run("inference_all_reduce", own())
    run("all_reduce_coalesced", [own()])
    run("reduce", own(), 0)
    run("broadcast", own(), 0)
    run("scatter", own(), each() if is_root else None, 0)
    run("all_gather", each(), own())
    run("all_gather_single", own(size), own())
    run("all_gather_coalesced", [own(size)], [own()])
    run("reduce_scatter", own(), each())
    run("reduce_scatter_single", own(), own(size))
    run("reduce_scatter_coalesced", [own()], [own(size)])
    run("all_to_all", each(), each())
    run("all_to_all_single", own(size), own(size))
    results["gather"], results["batch_isend_irecv"] = each(), own()
    group.gather(own(), results["gather"] if is_root else None, 0)
    send = cb.P2POp(cb.isend, own(), (group.rank + 1) % size)
    receive = cb.P2POp(cb.irecv, results["batch_isend_irecv"], (group.rank - 1) % size)
    for work in group.batch_isend_irecv([send, receive]):
        work.wait()
    group.barrier()
    results["the next call"] = reduced(group, torch.ones(1))
    return results


def results_on_the_root(size, shape):
    by_rank = [torch.full(shape, rank + 1.0) for rank in range(size)]
    stacked = torch.stack(by_rank)
    total = stacked.sum(0)
    return {
        **dict.fromkeys(["all_reduce", "inference_all_reduce", "reduce"], total),
        **dict.fromkeys(["reduce_scatter", "reduce_scatter_single"], total),
        **dict.fromkeys(["all_reduce_coalesced", "reduce_scatter_coalesced"], (total,)),
        **dict.fromkeys(["broadcast", "scatter"], by_rank[0]),
        **dict.fromkeys(["gather", "all_gather", "all_to_all"], by_rank),
        **dict.fromkeys(["all_gather_single", "all_to_all_single"], stacked),
        "all_gather_coalesced": [stacked],
        "batch_isend_irecv": by_rank[-1],
        "the next call": tensor([float(size)]),
    }


@pytest.mark.parametrize("shape", [(3, 0), ()])
def test_empty_and_0_dim_tensors_through_every_op(ranks, backend, shape):
    results = ranks(every_op, 2, backend, shape)
    torch.testing.assert_close(results[0], results_on_the_root(2, shape), rtol=0, atol=0)
    assert results[1]["the next call"].tolist() == [2]


def test_every_op_in_one_process_without_a_launcher(processes, backend):
    def run():
        world = cb.init(backend)
        objects = [None]
        world.all_gather_object(objects, "only")
        return every_op(world, (2, 3)), objects, world.barrier(async_op=True).wait()

    unset = dict.fromkeys(["RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT"], "")
    (outcome,) = processes(run, 1, env=unset)
    assert outcome.returned, outcome.traceback
    torch.testing.assert_close(outcome.value[0], results_on_the_root(1, (2, 3)), rtol=0, atol=0)
    assert outcome.value[1:] == (["only"], True)


def test_reduce_leaves_the_other_ranks_alone(ranks, backend):
    def run(group):
        values = tensor([group.rank + 1])
        group.reduce(values, 0)
        return values.tolist()

    assert ranks(run, 3, backend) == [[6], [2], [3]]


def test_bool_reductions_keep_their_bytes_0_or_1(ranks, backend):
    def run(group):
        flags = tensor([True, group.rank == 0, False])
        ops = (cb.ReduceOp.SUM, MAX, MIN)
        return [reduced(group, flags.clone(), op).view(torch.uint8).tolist() for op in ops]

    assert ranks(run, 2, backend) == [[[1, 1, 0], [1, 1, 0], [1, 0, 0]]] * 2


def test_shm_accumulates_bfloat16_in_float32(ranks):
    def run(group):
        value = 1 if group.rank else 256
        counts = (1, 100_003)
        terms = [torch.full((count,), value, dtype=torch.bfloat16) for count in counts]
        return [reduced(group, term).unique().tolist() for term in terms]

    assert ranks(run, 3, "shm") == [[[258], [258]]] * 3


def test_avg(ranks, backend):
    def run(group):
        results = []
        for dtype in (torch.float32, torch.int32):
            values = tensor([2, 4], dtype=dtype) * (group.rank + 1)
            part = values.new_zeros(1)
            group.reduce_scatter_single(part, values, AVG)
            results.append((reduced(group, values, AVG).tolist(), part.tolist()))
        return results

    assert ranks(run, 2, backend) == [[([3, 6], [3])] * 2, [([3, 6], [6])] * 2]


def test_inference_all_reduce_honours_its_op(ranks, backend):
    def run(group):
        values = tensor([[2.0], [5.0]])[group.rank]
        cb.inference_all_reduce(values, MAX)
        return values.tolist()

    assert ranks(run, 2, backend) == [[5], [5]]


def test_inference_all_reduce_honours_its_group(ranks, backend):
    def run(group):
        values, pair = tensor([[9.0], [2.0], [7.0], [5.0]])[group.rank], cb.new_group([1, 3])
        if group.rank in (1, 3):
            cb.inference_all_reduce(values, MAX, group=pair)
        return values.tolist()

    assert ranks(run, 4, backend) == [[9], [5], [7], [5]]


def test_all_to_all_of_uneven_lists(ranks, backend):
    def run(group):
        inputs = [[[1], [2, 3]], [[4], [5]]][group.rank]
        outputs = [torch.zeros(count, dtype=torch.int64) for count in (group.rank + 1, 1)]
        group.all_to_all(outputs, [tensor(values) for values in inputs])
        return [output.tolist() for output in outputs]

    assert ranks(run, 2, backend) == [[[1], [4]], [[2, 3], [5]]]


def test_roots_are_global_ranks(ranks, backend):
    def run(world):
        group, is_root = cb.new_group([1, 2]), world.rank == 2
        if world.rank == 0:
            return None
        value = 10 * world.rank
        sent, scattered, total, received = (tensor([value]) for _ in range(4))
        gathered = [tensor([0]), tensor([0])] if is_root else None
        listed, dealt, collected = [value], [None], [None, None] if is_root else None
        rooted = [
            lambda root: cb.broadcast(sent, root, group),
            lambda root: cb.scatter(scattered, [sent, sent] if is_root else None, root, group),
            lambda root: cb.reduce(total, root, group=group),
            lambda root: cb.gather(tensor([value]), gathered, root, group),
            lambda root: cb.broadcast_object_list(listed, root, group),
            lambda root: cb.scatter_object_list(dealt, [value] * 2 * is_root or None, root, group),
            lambda root: cb.gather_object(value, collected, root, group),
        ]
        for call in rooted:
            with pytest.raises(ValueError, match="rank 0"):
                call(0)
            call(2)
        if is_root:
            cb.send(received, 1, group)
        else:
            assert cb.recv(received, 2, group) == 2
        from_root = [sent.item(), scattered.item(), received.item(), *listed, *dealt]
        return from_root, total.item(), gathered and torch.cat(gathered).tolist(), collected

    assert ranks(run, 3, backend) == [
        None,
        ([20] * 5, 10, None, None),
        ([20] * 5, 30, [10, 20], [10, 20]),
    ]


def test_both_ranks_send_more_than_any_buffer_before_they_receive(ranks, backend):
    def run(group):
        count, peer = 12_000_001, 1 - group.rank
        values = torch.arange(count + 1, dtype=torch.int32)
        incoming = torch.empty(count, dtype=torch.int32)
        works = [group.isend(values[group.rank :][:count], peer), group.irecv(incoming, peer)]
        for work in works:
            work.wait()
        return torch.equal(incoming, values[peer:][:count])

    assert ranks(run, 2, backend) == [True, True]


HUGE = 2**31 + 8
TAIL = bytes(range(1, 9))


@pytest.mark.slow
def test_a_tensor_past_2_gib(ranks, backend):
    def run(group):
        words = torch.arange(HUGE // 8) if group.rank == 0 else torch.zeros(HUGE // 8, dtype=int)
        data = words.view(torch.uint8)
        if group.rank == 0:
            data[-8:] = tensor(list(TAIL))
        group.broadcast(data, 0)
        tails = [bytes(data[-8:].tolist())]
        data[-8:] += group.rank
        group.all_reduce(data, MAX)
        tails.append(bytes(data[-8:].tolist()))
        step = 2**22
        pieces = enumerate(words[:-1].split(step))
        return all(torch.equal(p, torch.arange(step) + i * step) for i, p in pieces), tails

    assert ranks(run, 2, backend, timeout=280) == [(True, [TAIL, bytes(range(2, 10))])] * 2


@pytest.mark.slow
def test_an_object_past_2_gib(ranks, backend):
    def run(group):
        objects = [TAIL.rjust(HUGE, b"x") if group.rank == 0 else None]
        group.broadcast_object_list(objects, 0)
        return len(objects[0]), objects[0].count(b"x"), objects[0][-8:]

    assert ranks(run, 2, backend, timeout=280) == [(HUGE, HUGE - 8, TAIL)] * 2
