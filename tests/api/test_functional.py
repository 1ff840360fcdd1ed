"""`commbackend.functional`: values and gradients against one process, eager and compiled."""

import os

import pytest
import torch
import torch.distributed as dist
from scenarios import Scenarios, check
from torch.testing import assert_close

import commbackend as cb
from commbackend import ReduceOp, functional

W = 2
scenario = Scenarios()

REDUCTIONS = {
    ReduceOp.SUM: torch.sum,
    ReduceOp.AVG: torch.mean,
    ReduceOp.MAX: torch.amax,
    ReduceOp.MIN: torch.amin,
    ReduceOp.PRODUCT: torch.prod,
}


def inputs():
    """By rank. Small integers, so that there are ties and zeros."""
    return torch.randint(3, (W, 4, 6), generator=torch.Generator().manual_seed(0)).double()


def loss(output, rank):
    return (output.flatten() * (torch.arange(output.numel()) + rank + 1)).square().sum()


def agrees(function, reference):
    """`reference(everyones, rank)` is what `function(own)` must give on that rank."""
    me, everyones = cb.get_rank(), inputs().requires_grad_()
    sum(loss(reference(everyones, rank), rank) for rank in range(W)).backward()
    own = inputs()[me].requires_grad_()
    output = function(own)
    loss(output, me).backward()
    assert_close([output, own.grad], [reference(everyones, me), everyones.grad[me]])
    assert_close(own, inputs()[me])


@scenario
def reductions():
    for op, reduce in REDUCTIONS.items():
        agrees(lambda x, op=op: functional.all_reduce(x, op), lambda xs, r, f=reduce: f(xs, 0))
        agrees(
            lambda x, op=op: functional.reduce_scatter(x, op, dim=1),
            lambda xs, r, f=reduce: f(xs, 0).chunk(W, 1)[r],
        )


@scenario
def moves():
    agrees(functional.all_gather, lambda xs, r: xs.flatten(0, 1))
    agrees(lambda x: functional.all_gather(x.t(), -1), lambda xs, r: xs.flatten(0, 1).t())
    agrees(lambda x: functional.all_gather(x[1, 1]), lambda xs, r: xs[:, 1, 1])
    agrees(lambda x: functional.broadcast(x, 1), lambda xs, r: xs[1])
    agrees(functional.all_to_all, lambda xs, r: xs.chunk(W, 1)[r].flatten(0, 1))
    agrees(
        lambda x: functional.all_to_all(x, [[1, 3][cb.get_rank()]] * W, [1, 3]),
        lambda xs, r: xs.split([1, 3], 1)[r].flatten(0, 1),
    )


@scenario
def second_derivatives():
    x = torch.tensor(1.0 + cb.get_rank(), requires_grad=True)
    (slope,) = torch.autograd.grad(functional.all_reduce(x) ** 2, x, create_graph=True)
    assert (slope.item(), torch.autograd.grad(slope, x)[0].item()) == (12, 8)


@scenario
def inside_a_coalescing_block():
    with cb.coalescing_manager():
        assert functional.all_reduce(torch.ones(1)).item() == W


@scenario
def bad_arguments():
    with pytest.raises(ValueError, match="does not divide among 2 ranks"):
        functional.reduce_scatter(torch.ones(3))
    with pytest.raises(TypeError, match="must be a ReduceOp"):
        functional.all_reduce(torch.ones(3), "sum")
    with pytest.raises(ValueError, match="not in group"):
        functional.all_gather(torch.ones(3), group=_outside())


def _outside():
    return [cb.new_group([rank]) for rank in range(W)][1 - cb.get_rank()]


def compiled(function):
    return torch.compile(function, backend=os.environ["TEST_COMPILER"], fullgraph=True)


@scenario
def compiled_gradients_and_switches():
    @compiled
    def chain(x):
        x = functional.all_gather(functional.reduce_scatter(x * 2, dist.ReduceOp.AVG))
        return functional.all_reduce(functional.all_to_all(x) + functional.broadcast(x, 1))

    def reference(xs, rank):
        x = (xs * 2).mean(0)
        return sum(x.chunk(W)[each].repeat(W, 1) + x for each in range(W))

    agrees(chain, reference)
    own = inputs()[cb.get_rank()].requires_grad_()
    with cb.comm_off():
        assert_close(chain(own), 4 * own.chunk(W)[cb.get_rank()].repeat(W, 1))
    agrees(chain, reference)


@scenario
def compiled_calls_are_not_dropped():
    @compiled
    def send_only(x):
        functional.broadcast(x, 0)
        return x + 1

    if cb.get_rank() == 0:
        send_only(torch.tensor([7.0]))
    else:
        assert functional.broadcast(torch.zeros(1), 0).item() == 7


@scenario
def compiled_inference_all_reduce():
    ours, torchs = cb.new_group(), dist.new_group()

    @compiled
    def layer(x):
        y = x + 1
        cb.inference_all_reduce(y)
        cb.inference_all_reduce(y, group=torchs)
        ours.inference_all_reduce(x, ReduceOp.MAX)
        return y

    with torch.inference_mode():
        assert layer(x := torch.tensor([1.0 * cb.get_rank()])).item() == 6
        assert x.item() == 1
        with ours.comm_off("all_reduce"):
            assert layer(x := torch.tensor([1.0 * cb.get_rank()])).item() == 6
            assert x.item() == cb.get_rank()


@pytest.fixture(
    scope="module", params=["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def results(request, processes):
    return scenario.run(processes, W, COMMBACKEND="shm", TEST_COMPILER=request.param)


@pytest.mark.parametrize("name", scenario.functions)
def test_functional(results, name):
    check(results[name])
