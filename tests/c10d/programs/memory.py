"""Gradients are ordinary private memory, and memory that a program drops goes back."""

import multiprocessing

import torch
import torch.distributed as dist
from holdings import resident_mib
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from commbackend._base.store import poll

from .common import W, measurement, mine, peer, program, trained

FLOATS_IN_A_MIB = 1 << 18


def with_gradients_in_buckets():
    """Of 2 MiB, since a backend may treat small buckets differently."""
    torch.manual_seed(0)
    model = DDP(nn.Linear(4, FLOATS_IN_A_MIB // 2, bias=False), gradient_as_bucket_view=True)
    trained(model)  # DDP rebuilds its buckets after the first step
    return model


def gradients(model):
    return model.module.weight.grad[:4].tolist()


def in_a_fork(function, meanwhile=lambda: None):
    """What `function` returns in a child that was forked before `meanwhile` ran here."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=lambda: (theirs.recv(), theirs.send(function())), daemon=True)
    child.start()
    theirs.close()
    meanwhile()
    ours.send("go")
    result = ours.recv()
    child.join()
    return result, child.exitcode


@program
def a_fork_reads_the_gradients_of_its_own_time():
    model = with_gradients_in_buckets()
    at_the_fork = gradients(model)
    seen, status = in_a_fork(lambda: gradients(model), meanwhile=lambda: trained(model, 1))
    assert gradients(model) != at_the_fork
    return seen == at_the_fork, status


@program
def a_fork_cannot_write_to_its_parents_gradients():
    model = with_gradients_in_buckets()
    _, status = in_a_fork(lambda: model.zero_grad(set_to_none=False))
    return gradients(model), status


@program
def a_fork_while_a_call_is_pending():
    """As a data loader's workers start. Their ending must leave the parent's call alone."""
    x = mine(4)
    if dist.get_rank() == 1:
        dist.recv(torch.zeros(1), 0)  # once rank 0's child has ended
    work = dist.all_reduce(x, async_op=True)
    _, status = in_a_fork(lambda: None)
    if dist.get_rank() == 0:
        dist.send(mine(1), 1)
    work.wait()
    return x, status


@program
def freeing_the_storage_of_gradients():
    storage = next(with_gradients_in_buckets().parameters()).grad.untyped_storage()
    return storage.is_shared(), storage.resizable(), storage.resize_(0).nbytes()


@measurement
def a_large_model_that_is_deleted():
    start = resident_mib()
    layers = [nn.Linear(2048, 2048, bias=False, device="meta") for _ in range(12)]  # 192 MiB
    for layer in layers:
        layer.weight = nn.Parameter(torch.zeros(2048, 2048))
    model = DDP(nn.Sequential(*layers), gradient_as_bucket_view=True)
    for _ in range(2):
        model(torch.ones(1, 2048)).sum().backward()
    training = resident_mib() - start
    del model, layers, layer
    return {"while it trains": training, "afterwards": resident_mib() - start}


@measurement
def async_sums_of_losses_with_graphs():
    weight = torch.ones(1, requires_grad=True)
    start = resident_mib()
    for _ in range(300):
        loss = (weight * torch.ones(FLOATS_IN_A_MIB)).sum()  # its graph holds a MiB
        dist.all_reduce(loss, async_op=True).wait()
    return {"afterwards": resident_mib() - start}


@measurement
def large_tensors_that_are_dropped():
    count = 96 * FLOATS_IN_A_MIB
    calls = {
        "all_reduce": lambda x: dist.all_reduce(x),
        "async all_reduce": lambda x: dist.all_reduce(x, async_op=True).wait(),
        "future": lambda x: dist.broadcast(x, 0, async_op=True).get_future().wait(),
        "all_gather": lambda x: dist.all_gather_into_tensor(x, torch.ones(count // W)),
        "isend or irecv": lambda x: (dist.isend if peer() else dist.irecv)(x, peer()).wait(),
    }
    start, growth = resident_mib(), {}
    for name, call in calls.items():
        call(torch.ones(count))
        poll(lambda: resident_mib() - start < 24, 3)  # a worker thread lets go a moment later
        growth[name] = resident_mib() - start
    return growth
