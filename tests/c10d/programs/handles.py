"""What a program can do with the handles of its calls, and with their tensors afterwards."""

import threading
import weakref

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

from commbackend._base.store import poll

from .common import W, mine, mlp, peer, program


@program
def futures_and_waits():
    works = [
        dist.all_reduce(mine(2), async_op=True),
        dist.broadcast(mine(2), 1, async_op=True),
        dist.all_gather([torch.zeros(2), torch.zeros(2)], mine(2), async_op=True),
        dist.all_to_all_single(torch.zeros(2), mine(2), async_op=True),
    ]
    futures = [work.get_future().wait() for work in works]
    return futures, [
        (work.wait(), work.is_completed(), isinstance(work, dist.Work)) for work in works
    ]


@program
def a_handle_that_only_cpp_holds():
    boxed = dist.all_reduce(x := mine(2), async_op=True).boxed()
    for _ in range(300):  # more than a cache of recent handles would keep
        dist.all_reduce(mine(1), async_op=True).wait()
    return dist.Work.unbox(boxed).wait(), x


@program
def a_handle_in_and_out_of_its_box():
    work = dist.all_reduce(x := mine(2), async_op=True)
    held = dist.Work.unbox(work.boxed()).wait()
    dropped = dist.Work.unbox(dist.all_reduce(y := mine(3), async_op=True).boxed()).wait()
    return held, x, dropped, y


@program
def many_calls_between_forward_and_backward_under_join():
    """DDP's C++ holds the handle of the call that counts the ranks, until the backward pass."""
    model, metrics = DDP(mlp()), dist.new_group()
    with model.join(divide_by_initial_world_size=False):
        loss = model(mine(2, 4)).square().sum()
        for group in (None, metrics):
            for _ in range(300):
                dist.all_reduce(loss.detach().clone(), group=group, async_op=True).wait()
        loss.backward()
    return [parameter.grad for parameter in model.parameters()]


@program
def handles_as_keys():
    sends = {dist.isend(mine(1) + tag, peer(), tag=tag): tag for tag in range(5)}
    arrived = torch.zeros(5, 1)
    receives = {dist.irecv(arrived[tag], peer(), tag=tag): tag for tag in range(5)}
    sums = {dist.all_reduce(mine(1), async_op=True): index for index in range(5)}
    barriers = {dist.barrier(async_op=True): index for index in range(5)}
    for work in (*sends, *receives, *sums, *barriers):
        work.wait()
    return [list(each.values()) for each in (sends, receives, sums, barriers)], arrived


@program
def a_dropped_handle_is_gone():
    works = [dist.all_reduce(mine(1), async_op=True), dist.isend(mine(1), peer())]
    works.append(dist.irecv(torch.zeros(1), peer()))
    waited = [work.wait() for work in works]
    references = [weakref.ref(work) for work in works]
    works.clear()
    # A worker thread may hold one for a moment after its wait has returned.
    return waited, poll(lambda: all(reference() is None for reference in references), 5)


@program
def a_long_chain_of_handles():
    """Freeing it must not take a frame of the stack for each link."""
    x, chain = mine(1), [None]
    for _ in range(2000):
        work = waited(dist.all_reduce(x, dist.ReduceOp.MAX, async_op=True))
        if not hasattr(work, "__dict__"):  # Gloo's handles take no attributes
            break
        work.previous, chain[0] = chain[0], work
    del work
    for _ in range(300):  # more than a cache of recent handles would keep
        waited(dist.all_reduce(mine(1), async_op=True))
    # On this stack, 2,000 links go as deep as 250,000 do on the usual 8 MiB.
    usual = threading.stack_size(64 << 10)
    (freeing := threading.Thread(target=chain.clear)).start()
    threading.stack_size(usual)
    freeing.join()
    return x


def waited(work):
    work.wait()
    return work


#: Each takes a tensor of 4 elements, and returns its finished handles.
ASYNC_CALLS = {
    "all_reduce": lambda x: waited(dist.all_reduce(x, async_op=True)),
    "broadcast": lambda x: waited(dist.broadcast(x, 1, async_op=True)),
    "gathered from": lambda x: waited(
        dist.all_gather_into_tensor(torch.zeros(W * len(x)), x, async_op=True)
    ),
    "gathered into": lambda x: waited(
        dist.all_gather_into_tensor(x, mine(len(x) // W), async_op=True)
    ),
    "send or receive": lambda x: waited((dist.isend if peer() else dist.irecv)(x, peer())),
}


def after_each_async_call(use):
    """For a small tensor and a large one, while the call's handle is still held."""
    results = {}
    for name, call in ASYNC_CALLS.items():
        for count in (4, 1 << 18):
            _work = call(x := mine(count))
            results[name, count] = use(x)
    return results


@program
def lazy_clones_after_async_calls():
    def use(x):
        clone = torch._lazy_clone(x)
        x += 1
        return x[:4].clone(), clone[:4].clone()

    return after_each_async_call(use)


@program
def async_calls_on_lazy_clones():
    results = {}
    for name, call in ASYNC_CALLS.items():
        call(clone := torch._lazy_clone(x := mine(4)))
        results[name] = x, clone
    return results


@program
def resizing_after_async_calls():
    def use(x):
        grown = x.resize_(2 * len(x))[:4].clone()
        return grown, x.untyped_storage().resize_(0).nbytes()

    return after_each_async_call(use)


@program
def sharing_memory_after_async_calls():
    return after_each_async_call(lambda x: (x.is_shared(), x.share_memory_()[:4].clone()))
