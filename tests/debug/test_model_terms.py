"""Faults in a training job, reported by parameter and step."""

import re

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import commbackend as cb


def training(steps, group=None, **options):
    """Yields each step's number, model and optimizer, for the caller to run the step."""
    torch.manual_seed(0)
    layers = [torch.nn.Linear(2, 3), torch.nn.Tanh(), torch.nn.Linear(3, 2), torch.nn.Linear(2, 1)]
    model = DistributedDataParallel(torch.nn.Sequential(*layers), process_group=group, **options)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(1, steps + 1):
        model.zero_grad()
        yield step, model, optimizer


def loss_of(model):
    return model(torch.ones(2) + dist.get_rank()).sum()


def nan_in_one_layer(world):
    errors = []
    for as_views in (False, True):
        steps = training(5, dist.new_group(), gradient_as_bucket_view=as_views)
        try:
            for step, model, optimizer in steps:
                if (step, world.rank) == (4, 1):
                    spoilt = torch.tensor([[1, 1, 1], [1, 1, torch.nan]])
                    model.module[2].weight.register_hook(spoilt.mul)
                loss_of(model).backward()
                optimizer.step()
        except cb.PeerError as error:
            errors.append(str(error))
    return errors


def test_a_nan_is_reported_with_its_rank_parameter_and_step(ranks):
    for errors in ranks(nan_in_one_layer, 2, "shm(debug_finite=true)"):
        pattern = r"^rank 1 .*: nan at index \[1, 2\] of the gradient of 2.weight, in step 4\n"
        assert [bool(re.search(pattern, error)) for error in errors] == [True, True], errors


def drift(world):
    from torch.distributed.tensor import DTensor, Replicate, Shard

    r = world.rank
    for step, model, optimizer in training(3):
        cb.check_replicas(model)
        loss_of(model).backward()
        if (step, r) != (3, 1):
            optimizer.step()
    with pytest.raises(cb.MismatchError, match=r"at parameter 0.weight and 5 more of 6") as caught:
        cb.check_replicas(model)
    assert caught.value.ranks == (1,)

    square = torch.arange(4.0).view(2, 2)
    same = {"t": square.t().contiguous().t() if r else square, "nan": torch.tensor(torch.nan)}
    cb.check_replicas({**same, "empty": torch.ones(0), "array": np.ones(2), "cache": object()})
    for odd in (torch.tensor(-0.0), torch.tensor([0.0]), torch.tensor(0), 0.0, None):
        with pytest.raises(cb.MismatchError, match=r"differ at data\['x'\]\n"):
            cb.check_replicas({**same, "x": odd if r == 2 else torch.tensor(0.0)})
    with pytest.raises(cb.MismatchError, match="rank 0: nothing"):
        cb.check_replicas([1] * bool(r))
    cycle = []
    cycle.append(cycle)
    with pytest.raises(cb.PeerError if r else ValueError, match="cyclic"):
        cb.check_replicas([] if r else cycle)

    mesh, own = cb.init_device_mesh((3,)), torch.tensor([float(r)])
    cb.check_replicas(DTensor.from_local(own, mesh, [Shard(0)]))
    with pytest.raises(cb.MismatchError, match="differ at data"):
        cb.check_replicas(DTensor.from_local(own, mesh, [Replicate()]))


def test_replicas_that_drift_are_named(ranks):
    ranks(drift, 3, "shm")
    cb.check_replicas(torch.nn.Linear(1, 1))  # a lone process has no other replica


def skip_a_step(world):
    cb.recorder.start()
    for step, model, _ in training(200):
        if (step, world.rank) != (7, 1):
            loss_of(model).backward()
    world.barrier()


def test_a_skipped_step_is_not_placed_where_it_shows(ranks):
    with pytest.raises(cb.MismatchError, match=r"a step apart before .* cannot be known"):
        ranks(skip_a_step, 2, "shm")
