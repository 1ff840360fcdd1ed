"""Groups that torch has bound to a device, with `device_id`."""

import os

import pytest
import stand_in_device
import stand_in_nccl
import torch
import torch.distributed as dist
from accelerator_rig import on_nccl, on_stand_in
from bound_device import DEVICE, as_with_a_gpu
from torch.distributed import distributed_c10d as c10d

import commbackend as cb
from commbackend._base.torch_internals import HAS_WHOLE_BACKENDS
from commbackend._hook import NAME, register

BOUND = {"COMMBACKEND": "cuda:bound_on_gloo"}
splits = pytest.mark.skipif(
    not hasattr(dist.ProcessGroup, "split_group"), reason="torch 2.8 splits only its own NCCL"
)


def total(group, device="cpu"):
    dist.all_reduce(x := torch.tensor([dist.get_rank() + 1.0], device=device), group=group)
    return x.item()


@on_stand_in
@splits
def test_a_bound_world_connects_at_once_and_a_mesh_splits_from_it(rig):
    def rank():
        urgent = stand_in_nccl.StandInNCCL.Options()
        urgent.is_high_priority_stream = True
        with as_with_a_gpu():
            dist.init_process_group(NAME, device_id=DEVICE)
            is_connected = cb.get_world_group()._collectives.group is not None
            mesh = dist.init_device_mesh("cpu", (2, 2))
            pair = dist.split_group(split_ranks=[[0, 1], [2, 3]], pg_options=urgent)
            groups = [mesh.get_group(0), mesh.get_group(1), pair, dist.new_group()]
        assert [group.bound_device_id for group in groups] == [DEVICE] * 4
        options = [group.backend._group.options for group in groups]
        assert [each.group_name for each in options] == [group.group_name for group in groups]
        assert [each.is_high_priority_stream for each in options] == [False, False, True, False]
        return is_connected, [*map(total, groups)]

    sums = [[4, 3, 3, 10], [6, 3, 3, 10], [4, 7, 7, 10], [6, 7, 7, 10]]
    assert rig.run(rank, 4, env=BOUND) == [(True, each) for each in sums]


@on_stand_in
@splits
def test_a_bound_groups_barrier_waits_for_the_stream(rig):
    def rank():
        with as_with_a_gpu():
            dist.init_process_group(NAME, device_id=DEVICE)
        stand_in_device._sleep(10**9)
        dist.barrier()
        return stand_in_device.current_stream().query()

    assert rig.run(rank, 2, env={"COMMBACKEND": "cpu:shm,cuda:bound_on_gloo"}) == [True] * 2


@on_stand_in
def test_a_group_for_the_cpu_alone_can_stand_beside_a_bound_world(rig):
    def rank():
        with as_with_a_gpu():
            dist.init_process_group("gloo", device_id=DEVICE)
            group = dist.new_group(backend=NAME)
        dist.barrier(group)
        return total(group)

    assert rig.run(rank, 2, env={"COMMBACKEND": "shm"}) == [3, 3]


@on_stand_in
def test_no_other_backend_is_asked_to_split_from_ours(rig):
    def rank():
        with as_with_a_gpu():
            dist.init_process_group(NAME, device_id=DEVICE)
            asked = ["nccl"] * HAS_WHOLE_BACKENDS
            source = c10d._get_split_source(dist.group.WORLD, *asked)
            group = dist.new_group([0], backend="gloo")
        return source is None, dist.get_rank(group)

    assert rig.run(rank, 2, env=BOUND) == [(True, 0), (True, -1)]


@on_stand_in
def test_the_backend_config_lists_the_accelerator(rig):
    def rank():
        dist.Backend.backend_list.remove(NAME)
        with as_with_a_gpu():
            register()
            dist.init_process_group(NAME)
        return dist.get_backend_config(), dist.Backend.default_device_backend_map["cuda"]

    assert rig.run(rank, 1, env=BOUND) == [(f"cpu:{NAME},cuda:{NAME}", "nccl")]


@on_nccl
@pytest.mark.parametrize("backends", [(NAME, "nccl"), ("nccl", NAME)], ids="-".join)
def test_a_bound_world_its_mesh_and_a_group_of_the_other_backend(rig, backends):
    def rank(number):
        device = torch.device("cuda", number % torch.cuda.device_count())
        dist.init_process_group(backends[0], device_id=device)
        mesh = dist.init_device_mesh("cuda", (1, rig.size))
        groups = [mesh.get_group(1), dist.new_group(backend=backends[1])]
        torch.cuda._sleep(500_000_000)
        dist.barrier()
        return torch.cuda.current_stream().query(), [total(group, device) for group in groups]

    expected = True, [rig.size * (rig.size + 1) / 2] * 2
    assert rig.run(lambda: rank(int(os.environ["RANK"]))) == [expected] * rig.size
