"""The list of programs, and the tensors and models that they share."""

import contextlib

import torch
import torch.distributed as dist
from torch import nn

W = 2
PROGRAMS = {}
#: Those that need a c10d backend, which torch before 2.14 cannot have in Python.
NEED_A_BACKEND = set()
#: Those that return MiB of memory by name, of which we may take less than Gloo does.
MEASUREMENTS = set()


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def backend_program(function):
    NEED_A_BACKEND.add(function.__name__)
    return program(function)


def measurement(function):
    MEASUREMENTS.add(function.__name__)
    return program(function)


def mine(*shape, dtype=torch.float32):
    count = torch.Size(shape).numel()
    return (torch.arange(count).view(shape) + 10 * dist.get_rank() + 1).to(dtype)


def peer():
    return 1 - dist.get_rank()


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))


def trained(model, steps=3, optimizer=torch.optim.SGD, context=contextlib.nullcontext):
    optimizer = optimizer(model.parameters(), lr=0.01)
    with context():
        for step in range(steps):
            optimizer.zero_grad()
            model(mine(2, 4) / (10 + step)).square().sum().backward()
            optimizer.step()
    return [parameter.detach() for parameter in model.parameters()]
