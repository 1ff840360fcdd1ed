"""zero_first, gathered_parameters, and programs that only initialise torch.distributed."""

import os
import time

import pytest
import torch
import torch.distributed as dist

import commbackend as cb
from commbackend import nested


def values(outcomes):
    assert all(each.returned for each in outcomes), "\n".join(each.traceback for each in outcomes)
    return [each.value for each in outcomes]


def test_zero_first_reports_a_failure_and_skips_the_body(ranks, backend):
    def run(world):
        events = []
        try:
            with cb.zero_first():
                events.append("body")
                raise KeyError("no data")
        except (KeyError, cb.PeerError) as error:
            events.append(f"{type(error).__name__}: {error}")
        world.barrier()
        return events

    assert ranks(run, 2, backend) == [
        ["body", "KeyError: 'no data'"],
        ["PeerError: inside zero_first, rank 0 raised KeyError('no data')"],
    ]


def test_zero_first_outlasts_the_group_timeout_and_nests(processes, backend, tmp_path):
    def run():
        dist.init_process_group("gloo")
        dist.barrier()  # so that a slow start does not count against the short timeout
        cb.init(backend, timeout=1)
        with cb.zero_first(timeout=10):
            if cb.is_main_process():
                with cb.zero_first():
                    time.sleep(1.6)
                (tmp_path / "done").touch()
            return (tmp_path / "done").exists(), cb.is_distributed()

    assert values(processes(run, 2)) == [(True, True)] * 2


def test_zero_first_by_host(processes, tmp_path):
    def run():
        dist.init_process_group("gloo")
        rank = dist.get_rank()
        pytest.MonkeyPatch().setenv("LOCAL_RANK", str(rank % 2))
        first = cb.is_local_main_process()
        with cb.zero_first(local=True):
            if first:
                time.sleep(0.05 * rank)
                (tmp_path / str(rank)).touch()
            return first or sorted(path.name for path in tmp_path.iterdir())

    assert values(processes(run, 3)) == [True, ["0", "2"], True]


def test_zero_first_of_each_kind_within_the_other(processes, tmp_path):
    """On two hosts of two ranks. Those that go first are the slowest."""

    def run():
        rank = int(os.environ["RANK"])
        os.environ["LOCAL_RANK"] = str(rank % 2)
        cb.init("shm")
        for local in (False, True):
            with cb.zero_first(local), cb.zero_first(not local):
                time.sleep({0: 0.1, 2: 0.05}.get(rank, 0))
                with open(tmp_path / str(local), "a") as log:
                    log.write(str(rank))
        with cb.zero_first():
            if rank != 2:  # rank 3 must not wait for a block that rank 2 never enters
                with cb.zero_first(local=True):
                    pass
        try:
            with cb.zero_first(), cb.zero_first(local=True):
                return {}[rank] if rank == 2 else None
        except (KeyError, cb.PeerError) as error:
            return str(error)

    failure = "inside zero_first, rank 2 raised KeyError(2)"
    assert values(processes(run, 4)) == [None, failure, "2", failure]
    for local in (False, True):
        assert (tmp_path / str(local)).read_text() in ("0213", "0231")


def test_torch_distributed_alone_is_enough(processes):
    def run():
        dist.init_process_group("gloo")
        x = torch.tensor([dist.get_rank()])
        facts = cb.is_distributed(), cb.is_main_process(), cb.is_initialized()
        pair = dist.new_group([1, 2])
        with pytest.raises(cb.CommError, match=r"call commbackend.init\(\)"):
            nested.gather(x, group=pair)
        world = nested.gather(x).tolist()
        if x == 0:
            with pytest.warns(UserWarning, match="not in the group"):
                return facts, world, nested.gather(x, group=pair)
        return facts, world, nested.broadcast(x, 2, group=pair).tolist()

    assert values(processes(run, 3)) == [
        ((True, rank == 0, False), [0, 1, 2], [2] if rank else None) for rank in range(3)
    ]


def check_fsdp(mesh):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor

    def build():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Linear(5, 1))

    def step(model):
        # torch 2.8's FSDP2 sums gradients on Gloo, and later ones average them: signs are alike.
        model(torch.ones(2, 4)).sum().backward()
        for param in model.parameters():
            param.grad.sign_()
        torch.optim.SGD(model.parameters(), lr=0.5).step()
        model.zero_grad()

    model, reference = fully_shard(build(), mesh=mesh), build()
    step(model)
    step(reference)
    model(torch.ones(2, 4))  # it leaves the root unsharded
    with nested.gathered_parameters(model, modifier_rank=1):
        assert not isinstance(model[0].weight, DTensor)
        torch.testing.assert_close(list(model.parameters()), list(reference.parameters()))
        model[0].weight.data.copy_(torch.arange(20).view(5, 4) * dist.get_rank())
        model[1].bias.data = torch.tensor([9.0 * dist.get_rank()])
    reference[0].weight.data.copy_(torch.arange(20).view(5, 4))
    reference[1].bias.data.fill_(9)
    assert model[0].weight.to_local().shape == (3 - dist.get_rank(), 4)
    step(model)
    step(reference)
    torch.testing.assert_close(model(torch.ones(2, 4)), reference(torch.ones(2, 4)))


def check_dtensors(mesh):
    from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

    rank, values = dist.get_rank(), torch.arange(6.0).view(2, 3)
    params = [
        torch.nn.Parameter(distribute_tensor(values.clone(), mesh, [placement]))
        for placement in (Shard(1), Replicate())
    ]
    loss = params[0].sum()
    loss.backward()
    plain = torch.nn.Parameter(torch.zeros(1))
    with nested.gathered_parameters(params, enabled=False):
        assert isinstance(params[0], DTensor)
    with nested.gathered_parameters(iter(params)), torch.no_grad():
        for param in params:
            assert isinstance(param, torch.nn.Parameter)
            assert torch.equal(param, values)
            param.zero_()

    def change_and_fail():
        params[0].data.zero_()
        if rank == 0:
            raise KeyError

    with pytest.raises(cb.PeerError if rank else KeyError), nested.gathered_parameters(params, 0):
        change_and_fail()
    with nested.gathered_parameters([*params, params[0], plain], 0), torch.no_grad():
        for param in (*params, plain):
            param += 1 + rank
    assert all(torch.equal(param.full_tensor(), values + 1) for param in params)
    assert plain == 1 + rank
    params[0].sum().backward()  # the first graph is still alive
    assert (params[0].grad.full_tensor() == 2).all()
    with pytest.raises(cb.MismatchError, match="sharded parameter 1"):
        nested.gathered_parameters(params[: rank + 1]).__enter__()


@pytest.mark.parametrize("torch_backend", ["gloo", "commbackend"])
def test_gathered_parameters(processes, torch_backend):
    def run():
        dist.init_process_group(torch_backend)
        mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
        check_dtensors(mesh)
        check_fsdp(mesh)
        return "checked"

    assert values(processes(run, 2)) == ["checked"] * 2
