"""What is particular to XLA: threads as ranks, views without strides, and lazy graphs."""

import copy
import math
import threading

import pytest
import torch
from xla_replicas import on_replicas

import commbackend as cb
from commbackend import ReduceOp, nested

pytestmark = pytest.mark.xla

SIZE = 4
CHECKS = {"xla": {}, "xla(lazy=true)": {}}
# On the CPU, the replicas must run one compiled graph, which the first of them caches.
ONE_AT_A_TIME = threading.Lock()


def check(spec):
    return lambda fn: CHECKS[spec].setdefault(fn.__name__, fn)


def on(world, values, **options):
    return torch.tensor(values, **options).to(world.device)


def same(actual, expected):
    assert actual == expected, f"{actual!r} is not {expected!r}"


@check("xla")
def module_functions_see_their_own_thread(world):
    same((cb.get_rank(), cb.get_world_size(), cb.get_backend()), (world.rank, SIZE, "xla"))
    same(world.device, torch.device("xla", world.rank))
    cb.all_reduce(x := torch.full((2,), world.rank + 1.0, device="xla"), ReduceOp.AVG)
    same(x.tolist(), [2.5, 2.5])


@check("xla")
def switches_belong_to_one_replica(world):
    x, whole = on(world, [world.rank + 1.0]), on(world, [0.0] * SIZE)
    with cb.comm_off("all_reduce", "all_gather"):
        cb.all_reduce(x)
        cb.all_gather_single(whole, x)
    same(whole.tolist(), [world.rank + 1] * SIZE)
    pair = cb.new_group([world.rank & 2, world.rank & 2 | 1])
    cb.all_reduce_comm_off(world.rank >= 2)
    cb.barrier()
    cb.all_reduce(x, group=pair)
    cb.all_reduce_comm_off(False)
    same(x.tolist(), [[3], [3], [3], [4]][world.rank])
    with cb.comm_off("scatter"):
        cb.scatter(x, [x + 1] * SIZE if world.rank == 0 else None)
    same(x.tolist(), [4 if world.rank == 0 else 0])


@check("xla")
def views_parameters_and_inference_tensors(world):
    m = on(world, [[1, 2], [3, 4]]) + 10 * world.rank
    cb.broadcast(m[:, 0], 0)
    same(m.tolist(), [[1, 2 + 10 * world.rank], [3, 4 + 10 * world.rank]])
    x = on(world, [[1, 2], [3, 4]]) * (world.rank + 1)
    cb.all_reduce(x.t())
    same(x.tolist(), [[10, 20], [30, 40]])
    columns = on(world, [[0] * SIZE] * 2)
    cb.all_gather(list(columns.t()), on(world, [world.rank, -world.rank]))
    same(columns.tolist(), [[0, 1, 2, 3], [0, -1, -2, -3]])
    weight = torch.nn.Parameter(on(world, [world.rank + 1.0]))
    weight.square().sum().backward()
    cb.all_reduce_coalesced([weight, weight.grad])
    same((weight.tolist(), weight.grad.tolist()), ([10], [20]))
    with torch.inference_mode():
        y = on(world, [world.rank])
    cb.all_reduce(y)
    same(y.tolist(), [6])


@check("xla")
def replicas_may_compute_different_things(world):
    x = torch.tensor(float(world.rank), device="xla")  # XLA folds a lone 0 or 1 into the graph
    for _ in range(world.rank):
        x = x * 2
    cb.all_reduce(x)
    same(x.item(), 0 + 2 + 8 + 24)


@check("xla")
def moves_keep_every_bit(world):
    odd = torch.tensor([-0.0, math.nan, -math.inf, 1e-45])
    x = odd.to(world.device) if world.rank == 1 else on(world, [math.nan] * 4)
    cb.broadcast(x, 1)
    cb.all_gather_single(whole := on(world, [0.0] * 4 * SIZE), x)
    same(whole.cpu().view(torch.int32).tolist(), odd.view(torch.int32).tolist() * SIZE)


@check("xla")
def a_subgroup_keeps_its_order(world):
    members = [world.rank % 2 + 2, world.rank % 2]
    pair = world.new_group(members, sort_ranks=False)
    pair.all_gather_single(ranks := on(world, [0, 0]), on(world, [world.rank]))
    pair.all_to_all_single(swapped := on(world, [0, 0]), on(world, [0, 10]) + world.rank)
    pair.reduce_scatter_single(part := on(world, [0]), on(world, [1, 2]))
    same(ranks.tolist(), members)
    same(swapped.tolist(), [10 * pair.rank + member for member in members])
    same(part.tolist(), [2 * pair.rank + 2])


@check("xla")
def a_block_keeps_the_order_of_overlapping_calls(world):
    x = on(world, [1, 1, 1])
    with cb.coalescing_manager():
        cb.all_reduce(x[:2])
        cb.all_reduce(x[1:])
        cb.broadcast(x[:1], 0)
        cb.broadcast(x[1:], 0)
    same(x.tolist(), [4, 16, 4])


@check("xla")
def bad_calls_raise_at_once_and_leave_the_group_working(world):
    x = on(world, [1])
    with pytest.raises(cb.UnsupportedError, match="no send or receive"):
        cb.send(x, (world.rank + 1) % SIZE)
    with pytest.raises(ValueError, match="takes xla tensors"):
        cb.all_reduce(torch.ones(1))
    with pytest.raises(ValueError, match="share memory"):
        cb.all_gather([x] * SIZE, x + 1)
    cb.all_reduce(x)
    same(x.tolist(), [SIZE])


@check("xla")
def training_with_collectives_in_backward_hooks(world):
    def train(model, data):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        for _ in range(3):
            optimizer.zero_grad()
            model(data).square().mean().backward()
            optimizer.step()
        return [weight.detach().cpu() for weight in model.parameters()]

    def average(weight):  # on autograd's thread
        rows = weight.new_empty((SIZE, *weight.shape))
        world.all_gather_single(rows, weight.grad)
        world.all_reduce(weight.grad, ReduceOp.AVG)
        torch.testing.assert_close(rows.mean(0).cpu(), weight.grad.cpu())

    alone = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 2))
    cb.broadcast_object_list(shared := [alone, torch.randn(2 * SIZE, 3)], 0)
    alone, data = shared
    model = copy.deepcopy(alone).to(world.device)
    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(average)
    share = data.chunk(SIZE)[world.rank].to(world.device)
    torch.testing.assert_close(train(model, share), train(alone, data))


@check("xla")
def nested_helpers(world):
    rank = world.rank
    gathered = nested.gather({"a": on(world, [rank]), "b": (on(world, [[rank, 0.5]]),)})
    same(gathered["a"].tolist(), [0, 1, 2, 3])
    same(gathered["b"][0].tolist(), [[r, 0.5] for r in range(SIZE)])
    same(gathered["a"].device, world.device)
    same(nested.reduce({"x": on(world, [rank + 1.0])}, "sum", scale=0.5)["x"].tolist(), [5])
    same(nested.broadcast({"x": [on(world, [rank])]}, 1)["x"][0].tolist(), [1])
    state = {"w": on(world, [1.5]), "n": on(world, [True]), "step": 3} if rank == 0 else None
    state = nested.broadcast_from(state)
    same((state["w"].tolist(), state["n"].tolist(), state["step"]), ([1.5], [True], 3))
    padded = nested.pad_across_processes(on(world, [7] * (rank + 1)))
    same(padded.tolist(), [7] * (rank + 1) + [0] * (SIZE - rank - 1))
    same(nested.gather_object({"k": rank}), [{"k": r} for r in range(SIZE)])
    same(nested.gather_scalar(on(world, rank), 1), [0, 1, 2, 3] if rank == 1 else None)


@check("xla")
def nested_helpers_on_views(world):
    m = on(world, [[1, 2], [3, 4]]) * (world.rank + 1)
    same(nested.reduce([m[1], m[0, 0]], "sum")[0].tolist(), [30, 40])
    same(nested.broadcast([m[:, 1], m[1, 0]], 0)[0].tolist(), [2, 4])
    same(nested.broadcast_from([m[1]] if world.rank == 0 else None)[0].tolist(), [3, 4])


@check("xla")
def host_tensors_beside_xla_tensors(world):
    both = world.new_group(backend="cpu:gloo,xla:xla")
    both.all_reduce(host := torch.ones(1))
    both.all_reduce(device := on(world, [2]))
    same((host.tolist(), device.tolist()), ([4], [8]))
    both.barrier()


def step():
    import torch_xla

    with ONE_AT_A_TIME:
        torch_xla.sync()


def graph(*tensors):
    import torch_xla

    return torch_xla._XLAC._get_xla_tensors_hlo(list(tensors))


@check("xla(lazy=true)")
def a_step_is_one_graph_with_fused_collectives(world):
    grads = [on(world, [world.rank + 1.0] * count) * 2 for count in (2, 3, 4)]
    whole, part = on(world, [0.0] * 2 * SIZE), on(world, [0.0] * 2)
    with cb.coalescing_manager():
        for grad in grads:
            cb.all_reduce(grad, ReduceOp.AVG)
    cb.all_gather_single(whole, grads[0])
    cb.reduce_scatter_single(part, whole)
    # Objects and barriers run at once, and leave the step pending.
    cb.all_gather_object(ranks := [None] * SIZE, world.rank)
    cb.gather_object("x" * 1000, [None] * SIZE if world.rank == 0 else None)
    cb.barrier()
    text = graph(part, *grads)
    counts = [text.count(f" {op}(") for op in ("all-reduce", "all-gather", "reduce-scatter")]
    step()
    same((counts, ranks), ([1, 1, 1], [0, 1, 2, 3]))
    same((grads[2].tolist(), part.tolist()), ([5] * 4, [20] * 2))


@check("xla(lazy=true)")
def one_graph_with_torch_xlas_own_collectives(world):
    import torch_xla.core.xla_model as xm

    pinned = world.new_group(backend="xla(lazy=true, pin_layout=true)")
    for group, pin_layout in ((pinned, True), (world, False)):
        weight = torch.nn.Parameter(on(world, [10.0, 20.0]))
        loss = (weight * on(world, [world.rank + 1.0])).sum()
        loss.backward()
        xm.optimizer_step(torch.optim.SGD([weight], lr=2), pin_layout=pin_layout)
        losses, part = on(world, [0.0] * SIZE), on(world, [0.0])
        group.all_gather_single(losses, loss.detach().view(1))
        group.all_to_all_single(swapped := torch.zeros_like(losses), losses)
        group.reduce_scatter_single(part, losses)
        group.all_reduce(part)
        step()
        same((weight.tolist(), part.tolist()), ([5, 15], [1200]))
        same(swapped.tolist(), [30 * world.rank + 30] * SIZE)


@check("xla(lazy=true)")
def an_infinity_stays_out_of_later_collectives(world):
    overflowed, next_part = on(world, [0.0]), on(world, [0.0])
    cb.reduce_scatter_single(overflowed, on(world, [math.inf] * SIZE))
    cb.all_gather_single(whole := on(world, [0.0] * SIZE), overflowed)
    cb.reduce_scatter_single(next_part, on(world, [1.0] * SIZE))
    step()
    same((whole.tolist(), next_part.tolist()), ([math.inf] * SIZE, [4]))


@check("xla(lazy=true)")
def no_dtype_or_op_cuts_the_graph(world):
    import torch_xla.debug.metrics as metrics

    cb.barrier()
    executions = metrics.metric_data("ExecuteTime")
    tensors = []
    for dtype, op in [
        (torch.int32, ReduceOp.AVG),
        (torch.uint8, ReduceOp.BXOR),
        (torch.bool, ReduceOp.SUM),
        (torch.bfloat16, ReduceOp.SUM),
        (torch.complex64, ReduceOp.PRODUCT),
    ]:
        tensors.append(on(world, [world.rank + 1] * 2, dtype=dtype))
        cb.all_reduce(tensors[-1], op)
    same(metrics.executed_fallback_ops(), [])
    same(metrics.metric_data("ExecuteTime"), executions)
    cb.barrier()
    step()
    same([tensor.tolist()[0] for tensor in tensors], [2, 4, True, 10, 24])


@check("xla(lazy=true)")
def a_rank_that_reads_no_result_still_takes_part(world):
    """The last check: these graphs differ by rank, which the CPU cannot run."""
    from torch_xla.core.xla_model import get_stablehlo

    cb.reduce(x := on(world, [1.0]), 0)
    same(graph(x).count(" all-reduce("), int(world.rank == 0))
    same(get_stablehlo().count("stablehlo.all_reduce"), 1)  # all that the next sync would run


def run_checks(world, spec):
    for name, fn in CHECKS[spec].items():
        try:
            fn(world)
        except Exception as error:
            raise AssertionError(f"{name} on rank {world.rank}: {error!r}") from error


@pytest.mark.parametrize("spec", CHECKS)
def test_checks(spec):
    on_replicas(lambda world: run_checks(world, spec), SIZE, spec)


def start_fsdp_step(world, pin_layout):
    from torch_xla.distributed.fsdp import XlaFullyShardedDataParallel

    model = torch.nn.Linear(512, 1, bias=False)
    torch.nn.init.ones_(model.weight)
    with ONE_AT_A_TIME:  # it syncs
        model = XlaFullyShardedDataParallel(
            model.to(world.device), pin_layout_in_collective_ops=pin_layout
        )
    loss = model(on(world, [[world.rank + 1.0] * 512])).view(1)
    world.all_reduce(mean := loss.detach().clone(), ReduceOp.AVG)
    loss.backward()
    return mean, next(model.parameters()).grad


def fsdp_step(world):
    import torch_xla

    results = start_fsdp_step(world, pin_layout=False)
    with ONE_AT_A_TIME:  # a whole sync frees FSDP's buffers, which waits for the step to end
        torch_xla._XLAC._xla_sync_multi(results, [], wait=False)
    return [result.tolist() for result in results]


def test_one_graph_with_torch_xlas_fsdp():
    results = on_replicas(fsdp_step, SIZE, "xla(lazy=true)")
    assert results == [[[1280], [2.5] * 128]] * SIZE


def test_layouts_can_be_pinned_as_that_fsdp_pins_them():
    """Its pinned gather differs by rank, which the CPU cannot run, so the graph is only read."""

    def trace(world):
        lines = graph(*start_fsdp_step(world, pin_layout=True)).splitlines()
        sums = [line for line in lines if " all-reduce(" in line or " reduce-scatter(" in line]
        return len(sums) > 2, all("constrain_layout=true" in line for line in sums)

    assert on_replicas(trace, 2, "xla(lazy=true, pin_layout=true)") == [(True, True)] * 2


def partitions_agree(world):
    splits = {
        "xla(lazy=true)": [[0, 3], [1, 4], [2, 5]],
        "xla(lazy=true, pin_layout=true)": [[4, 2, 0], [5, 3, 1]],
        "xla(lazy=true, replica_groups=0+5/1+3/2+4)": [[0, 5], [1, 3], [2, 4]],
        "xla(lazy=true, replica_groups=0+5/1+2+3+4)": [[0, 5], [1, 2, 3, 4]],
    }
    for spec, parts in splits.items():
        members = next(part for part in parts if world.rank in part)
        group = world.new_group(members, backend=spec, sort_ranks=False)
        group.all_reduce(total := on(world, [2.0**world.rank] * 2))
        step()
        same(total.tolist(), [sum(2**member for member in members)] * 2)
    with pytest.raises(cb.ConfigError, match="each of the 6 replicas once"):
        world.new_group(backend="xla(replica_groups=0+1)")


def test_subgroups_of_any_shape_share_a_step():
    on_replicas(partitions_agree, 6, "xla(lazy=true)")


def test_float64_travels_as_a_tpu_holds_it():
    values = torch.tensor([-0.0, math.inf, -(2.0**40) - 1, 1 + 2.0**-45], dtype=torch.float64)

    def move(world):
        from commbackend_xla import _words

        _words.emulates_float64 = lambda: True
        x = (values if world.rank == 1 else values * math.nan).to(world.device)
        cb.broadcast(x, 1)
        cb.all_gather_single(whole := x.new_zeros(8), x)
        casts = [line for line in graph(_words.to_words(x)).splitlines() if "bitcast-c" in line]
        return whole.cpu().view(torch.int64).tolist(), ["s32[8]" in line for line in casts]

    assert on_replicas(move, 2) == [(values.view(torch.int64).tolist() * 2, [True])] * 2


def test_where_xla_can_only_sum_64_bits_the_other_ops_reduce_locally():
    values = torch.tensor([[3, -(2**33), 5, 7], [-4, 2**12, 6, 2]])
    folds = {"MIN": torch.minimum, "MAX": torch.maximum, "PRODUCT": torch.mul}

    def reduce(world):
        from commbackend_xla import _collectives, _words

        _words.emulates_float64 = lambda: True
        for name in folds:  # so that asking XLA for one of them fails
            _collectives._NATIVE_OPS.pop(cb.ReduceOp[name], None)
        results = []
        for dtype in (torch.int64, torch.float64):
            for name in folds:
                cb.all_reduce(x := values[world.rank].to(dtype).to(world.device), cb.ReduceOp[name])
                results.append(x.cpu().tolist())
        return results

    assert on_replicas(reduce, 2) == [[fold(*values).tolist() for fold in folds.values()] * 2] * 2
