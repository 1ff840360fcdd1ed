"""The futures of DDP's buckets on shm, and the calls that a backward pass leaves for later."""

import gc
import os
import threading
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from scenarios import Scenarios, check
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from waiting import eventually

import commbackend as cb
from commbackend._c10d import buckets
from commbackend._group.state import state_of

WIDTH = 256  # a layer's gradient takes several rounds of flags
scenario = Scenarios()


def layers():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4)))


def batch(rank):
    return torch.full((2, WIDTH), rank + 1.0, requires_grad=True)


def with_a_bucket_per_layer(model, **options):
    model = DDP(model, bucket_cap_mb=0.1, **options)
    for _ in range(2):  # DDP cuts its buckets after the first step
        model(batch(0)).sum().backward()
        model.zero_grad()
    return model


def has_the_mean_gradient(model):
    alone = layers()
    ((alone(batch(0)).sum() + alone(batch(1)).sum()) / 2).backward()
    model(batch(dist.get_rank())).sum().backward()
    assert_close([p.grad for p in model.parameters()], [p.grad for p in alone.parameters()])


def in_backward(action):
    x = torch.ones(1, requires_grad=True)
    x.register_post_accumulate_grad_hook(lambda _: action() and None)
    x.sum().backward()


@scenario
def ddp_keeps_the_native_path_from_bucket_to_bucket():
    model, busy = with_a_bucket_per_layer(layers()), []
    engine = state_of(dist.group.WORLD.backend).main_engine
    model.module[0].weight.register_hook(lambda _: busy.append(bool(engine.load)))
    time.sleep(0.1 * dist.get_rank())
    has_the_mean_gradient(model)
    assert busy == [False]


@scenario
def ddp_that_ends_in_a_nested_pass_needs_no_thread():
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            first, *rest = self
            return nn.Sequential(*rest)(checkpoint(first, x, use_reentrant=True))

    model = with_a_bucket_per_layer(Checkpointed(*layers()))
    watching = buckets._futures_of_process(os.getpid())._watching
    with watching:  # which keeps the thread from starting
        has_the_mean_gradient(model)


@scenario
def a_python_hook_gets_its_callbacks_during_the_pass():
    def hook(state, bucket):
        future = dist.all_reduce(bucket.buffer().div_(2), async_op=True).get_future()
        assert not buckets._futures_of_process(os.getpid())._unsettled
        called = threading.Event()
        future.add_done_callback(lambda _: called.set())
        assert called.wait(20)
        return future.then(lambda done: done.value()[0])

    model = with_a_bucket_per_layer(layers())
    model.register_comm_hook(None, hook)
    has_the_mean_gradient(model)


@scenario
def blocking_on_a_buckets_future_does_not_hang():
    def as_a_hook_in_cpp_might():
        work = dist.all_reduce(torch.ones(WIDTH * WIDTH), async_op=True)
        assert buckets.future_of(work._pending, work.wait).wait()[0].eq(2).all()

    for _ in range(2):
        in_backward(as_a_hook_in_cpp_might)


@scenario
def a_pass_polls_each_bucket_a_fixed_number_of_times():
    polls = []

    class Counted:
        def __init__(self, pending):
            self.wait, self.result, self._done = pending.wait, pending.result, pending.done

        def done(self):
            if threading.current_thread() is threading.main_thread():
                polls.append(self)
            return self._done()

    def start_many():
        for _ in range(64):
            work = dist.all_reduce(torch.ones(WIDTH * WIDTH), async_op=True)
            futures.append(buckets.future_of(Counted(work._pending), work.wait))

    futures = []
    in_backward(start_many)
    assert len(polls) <= 2 * len(futures)
    assert all(future.wait()[0].eq(2).all() for future in futures)


@scenario
def a_pass_that_raises_leaves_nothing_behind():
    references = []

    def start_and_raise():
        work = dist.all_reduce(x := torch.ones(WIDTH * WIDTH), async_op=True)
        buckets.future_of(work._pending, work.wait)
        references.append(weakref.ref(x))
        raise KeyError

    with pytest.raises(KeyError):
        in_backward(start_and_raise)
    eventually(lambda: gc.collect() >= 0 and references[0]() is None)
    eventually(lambda: all(each.name != "commbackend-buckets" for each in threading.enumerate()))


@scenario
def a_call_in_the_pass_ends_though_nobody_waits():
    x, works = torch.ones(WIDTH * WIDTH), []
    in_backward(lambda: works.append(dist.all_reduce(x, async_op=True)))
    eventually(lambda: x.eq(2).all())
    works[0].wait()


@scenario
def a_peer_that_leaves_between_buckets_is_named():
    group = dist.new_group()
    model = with_a_bucket_per_layer(layers(), process_group=group)
    if dist.get_rank():
        model.module[1].weight.register_hook(lambda _: group.backend.abort())
    with pytest.raises(cb.PeerError, match="rank 1"):
        model(batch(0)).sum().backward()


@pytest.fixture(scope="module")
def tracebacks(processes):
    return scenario.run(processes, 2, COMMBACKEND="shm")


@pytest.mark.parametrize("name", scenario.functions)
def test_scenario(tracebacks, name):
    check(tracebacks[name])
