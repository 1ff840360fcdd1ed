"""Every form of call, through compilers, tracers and modes, and on every kind of group."""

import tempfile
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import ReduceOp
from torch.distributed import _functional_collectives as functional
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from .common import W, backend_program, mine, mlp, peer, program

# Every call form, as a function from a tensor of 4 elements to its result.


def in_place(call):
    def form(x):
        y = x.clone()
        call(y)
        return y

    return form


def into(count, call):
    def form(x):
        y = x.new_zeros(count)
        call(y, x)
        return y

    return form


def on_root(parts):
    return list(parts) if dist.get_rank() == 1 else None


def reduce(x):
    dist.reduce(y := x.clone(), 1)
    return y if dist.get_rank() == 1 else x.clone()  # Gloo leaves partial sums elsewhere


def send_then_receive(y, x):
    if dist.get_rank():
        dist.send(x, 0)
    dist.recv(y, peer())
    if not dist.get_rank():
        dist.send(x, 1)


def batch(y, x):
    ops = [dist.P2POp(dist.isend, x, peer()), dist.P2POp(dist.irecv, y, peer())]
    for work in dist.batch_isend_irecv(ops):
        work.wait()


FORMS = {
    "all_reduce": in_place(lambda y: dist.all_reduce(y)),
    "all_reduce_max": in_place(lambda y: dist.all_reduce(y, ReduceOp.MAX)),
    "all_reduce_async": in_place(lambda y: dist.all_reduce(y, async_op=True).wait()),
    "broadcast": in_place(lambda y: dist.broadcast(y, 1)),
    "barrier": in_place(lambda y: dist.barrier()),
    "reduce": reduce,
    "all_gather": into(8, lambda y, x: dist.all_gather(list(y.chunk(W)), x)),
    "all_gather_into_tensor": into(8, lambda y, x: dist.all_gather_into_tensor(y, x)),
    "reduce_scatter": into(2, lambda y, x: dist.reduce_scatter(y, list(x.chunk(W)))),
    "reduce_scatter_tensor": into(2, lambda y, x: dist.reduce_scatter_tensor(y, x)),
    "gather": into(8, lambda y, x: dist.gather(x, on_root(y.chunk(W)), 1)),
    "scatter": into(2, lambda y, x: dist.scatter(y, on_root(x.chunk(W)), 1)),
    "all_to_all_single": into(4, lambda y, x: dist.all_to_all_single(y, x)),
    "send_recv": into(4, send_then_receive),
    "batch_isend_irecv": into(4, batch),
    "functional_all_reduce": lambda x: functional.all_reduce(x, "sum", dist.group.WORLD) + 0,
    "functional_all_gather": lambda x: functional.all_gather_tensor(x, 0, dist.group.WORLD) + 0,
    "functional_reduce_scatter": (
        lambda x: functional.reduce_scatter_tensor(x, "sum", 0, dist.group.WORLD) + 0
    ),
    "functional_all_to_all": (
        lambda x: functional.all_to_all_single(x, None, None, dist.group.WORLD) + 0
    ),
}


def each_form(run, but=()):
    return {name: run(form) for name, form in FORMS.items() if not name.startswith(but)}


@program
def eager():
    dtypes = (torch.float32, torch.bfloat16, torch.int64, torch.uint8)
    return [each_form(lambda form, dtype=dtype: form(mine(4, dtype=dtype))) for dtype in dtypes]


@program
def inference_mode():
    with torch.inference_mode():
        return each_form(lambda form: form(mine(4)))


@program
def compiled():
    def run(form):
        result = torch.compile(form, backend="aot_eager")(mine(4))
        torch.compiler.reset()  # the forms share code, and would pass the limit on recompiling
        return result

    return each_form(run)


@program
def traced_by_make_fx():
    from torch.fx.experimental.proxy_tensor import make_fx

    # torch records no wait for a call that is not functional, so only a blocking one replays well.
    # Gloo finishes a reduce-scatter in `wait`, so its own replay of that is wrong.
    but = ("all_reduce_async", "send", "batch", "reduce_scatter_tensor")
    graphs = each_form(lambda form: make_fx(form)(mine(4)), but)
    return {name: settled(graph(3 * mine(4))) for name, graph in graphs.items()}


def settled(result):
    dist.barrier()  # Gloo runs even a blocking call on another thread
    return result


@program
def fake_tensors():
    from torch._subclasses import FakeTensorMode

    with FakeTensorMode():
        return each_form(lambda form: tuple(form(torch.ones(4)).shape), ("barrier", "batch"))


@backend_program
def meta_tensors():
    return each_form(lambda form: tuple(form(torch.ones(4, device="meta")).shape), ("batch",))


class Wrapped(torch.Tensor):
    """A subclass with no memory of its own."""

    def __new__(cls, inner):
        self = cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda each: each.inner, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, cls, function(*args, **kwargs))


@backend_program
def subclasses():
    return each_form(lambda form: form(Wrapped(mine(4))).inner, ("functional",))


class Log(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names += [str(function)] if "c10d" in str(function) else []
        return function(*args, **kwargs or {})


@backend_program
def dispatch_modes():
    with Log() as log:
        return each_form(lambda form: form(mine(4))), log.names


@backend_program
def profiled():
    model = DDP(mlp())
    with torch.profiler.profile() as profile:
        results = each_form(lambda form: form(mine(4)))
        model(mine(2, 4)).sum().backward()
        work = dist.all_reduce(mine(4), async_op=True)
        while not work.is_completed():
            pass
        sender = dist.send(mine(4), 1) if peer() else dist.recv(torch.zeros(4))
    return results, sender, [e.name for e in profile.events() if e.name.startswith("c10d::")]


@backend_program
def raw_operators():
    group, x, y = dist.group.WORLD.boxed(), mine(4), torch.zeros(8)
    total = ReduceOp(ReduceOp.SUM).boxed()
    torch.ops.c10d.allreduce_([x], group, total, None, False, -1)[1].wait()
    torch.ops.c10d._allgather_base_(y, mine(4), group, True, -1)[1].wait()
    return x, y


@program
def complex_bool_and_strided():
    dist.all_reduce(z := mine(3, dtype=torch.complex64) * 1j)
    dist.broadcast(flags := mine(3) > 5, 1)
    dist.all_reduce(image := mine(2, 3, 2, 2).contiguous(memory_format=torch.channels_last))
    dist.all_reduce(weight := nn.Parameter(mine(2)), ReduceOp.PRODUCT)
    dist.all_reduce(bits := mine(2, dtype=torch.int32), ReduceOp.BXOR)
    dist.all_reduce(mean := mine(2), ReduceOp.AVG)
    return z, flags, image, weight.detach(), bits, mean


@program
def a_receive_with_room_to_spare():
    if dist.get_rank() == 0:
        dist.send(mine(3), 1)
        dist.send(mine(2, dtype=torch.int32), 1, tag=5)
        return None
    dist.recv(roomy := torch.full((5,), -1.0), 0)
    return roomy, dist.recv(raw := torch.zeros(8, dtype=torch.uint8), tag=5), raw


@program
def methods_of_the_group():
    group, results = dist.group.WORLD, []
    for call in (
        lambda x: group.allreduce(x),
        lambda x: group.allreduce([x], ReduceOp.MAX),
        lambda x: group.broadcast(x, 1),
        lambda x: group.allreduce([x, 2 * x]),
        lambda x: group.broadcast([x, 2 * x]),
        lambda x: group.allgather(list(x.chunk(2)), mine(2)),
        lambda x: group.allgather([list(x.chunk(4)), list(x.clone().chunk(4))], list(mine(2, 1))),
        lambda x: group.alltoall_base(x, mine(4), [], []),
        lambda x: group.barrier(),
    ):
        call(x := mine(4)).wait()
        results.append(x)
    return results, group.rank(), group.size(), group.group_desc


@program
def coalesced():
    dist.all_reduce_coalesced(sums := [mine(2), mine(3)])
    gathered = [[torch.zeros(2), torch.zeros(3)] for _ in range(W)]
    dist.all_gather_coalesced(gathered, [mine(2), mine(3)])
    with dist._coalescing_manager():
        dist.all_gather_into_tensor(first := torch.zeros(4), mine(2))
        dist.all_gather_into_tensor(second := torch.zeros(6), mine(3))
    return sums, gathered, first, second


@program
def sparse():
    dist.all_reduce(x := (mine(4, 2) * (torch.arange(4) > dist.get_rank())[:, None]).to_sparse(1))
    return x.to_dense()


@program
def objects():
    rank = dist.get_rank()
    dist.all_gather_object(everyone := [None] * W, {"rank": rank})
    dist.broadcast_object_list(theirs := [rank, "x" * rank], 1)
    dist.scatter_object_list(part := [None], everyone, 0)
    (dist.recv_object_list if rank else dist.send_object_list)(note := [rank], peer())
    return everyone, theirs, part, note


@program
def subgroups():
    alone, _ = dist.new_subgroups(1)
    both = dist.new_group([0, 1], use_local_synchronization=True, group_desc="both")
    dist.all_reduce(x := mine(2), group=alone)
    dist.broadcast(y := mine(2), group=both, group_src=1)
    dist.monitored_barrier(both, timedelta(seconds=30), wait_all_ranks=True)
    facts = dist.get_process_group_ranks(alone), dist.get_rank(both), both.group_desc
    dist.destroy_process_group(both)
    return x, y, facts


@backend_program
def split_groups():
    half, one = dist.split_group(split_ranks=[[0], [1]]), dist.split_group(split_ranks=[[1]])
    whole = dist.split_group(split_ranks=[[0, 1]], group_desc="whole")
    dist.all_reduce(x := mine(2), group=half)
    y = functional.all_reduce(mine(2), "sum", whole) + 0
    return x, y, dist.get_world_size(one), whole.group_desc


@backend_program
def hooks_on_the_group():
    seen, group = [], dist.group.WORLD
    group.register_pre_hook(1, lambda call: seen.append(str(call.name)))
    dist.all_reduce(mine(2))
    dist.broadcast(mine(2), 0)
    group.unregister_pre_hook(1)
    return seen


@program
def a_stand_alone_group():
    """As trainers make, to send weights to a server. Its ranks are the other way round."""
    c10d = dist.distributed_c10d
    dist.broadcast_object_list(folder := [tempfile.mkdtemp() if peer() else None], 0)
    store = dist.FileStore(f"{folder[0]}/store", W)
    group, _ = c10d._new_process_group_helper(
        W, peer(), [], dist.get_backend(), store, "weights", timeout=timedelta(seconds=30)
    )
    c10d._world.pg_group_ranks[group] = {rank: rank for rank in range(W)}
    group.broadcast(x := mine(2), 0).wait()
    dist.destroy_process_group(group)
    dist.broadcast(y := mine(2), 0)
    return x, y


@program
def sharded_tensor():
    from torch.distributed._shard import sharded_tensor, sharding_spec

    spec = sharding_spec.ChunkShardingSpec(0, [f"rank:{rank}/cpu" for rank in range(W)])
    sharded = sharded_tensor.zeros(spec, 4, 2)
    sharded.local_shards()[0].tensor.copy_(mine(2, 2))
    sharded.gather(0, whole := torch.zeros(4, 2) if peer() else None)
    return whole


@program
def differentiable_collectives():
    from torch.distributed.nn import functional as differentiable

    x, group = mine(4).requires_grad_(), dist.group.WORLD
    loss = differentiable.all_reduce(x * x, group=group) + differentiable.broadcast(x * 2, 1, group)
    loss = loss + differentiable.all_to_all_single(torch.zeros(4), x, group=group).square()
    loss.sum().backward()
    return x.grad
