"""What reaches torch's NCCL backend, as the stand-in for it sees it."""

import pytest
import stand_in_nccl
import torch
import torch.distributed as dist
from accelerator_rig import on_stand_in

import commbackend as cb
from commbackend._base.torch_internals import HAS_PYTHON_BACKENDS
from commbackend._group.state import state_of


def launches_of(action):
    """The methods in each launch, and whether it was on the backend's own stream."""
    stand_in_nccl.launches.clear()
    action()
    return [(methods, is_async) for _, methods, is_async in stand_in_nccl.launches]


@on_stand_in
def test_an_async_call_is_handed_over_whole_and_takes_no_stream_of_ours(rig):
    def rank():
        world = cb.init()
        one, two, parts = torch.ones(3), torch.ones(6), [torch.ones(3), torch.ones(3)]
        on_root = parts if world.rank == 0 else None
        calls = [
            (world.all_reduce, one),
            (world.reduce, one, 0),
            (world.broadcast, one, 0),
            (world.all_gather, parts, one),
            (world.all_gather_single, two, one),
            (world.reduce_scatter, one, parts),
            (world.reduce_scatter_single, one, two),
            (world.gather, one, on_root, 0),
            (world.scatter, one, on_root, 0),
            (world.all_to_all, parts, [one, one]),
            (world.all_to_all_single, two, two.clone()),
            (world.all_to_all_single, two, two.clone(), [3, 3], [3, 3]),
        ]
        seen = launches_of(lambda: [call(*rest, async_op=True).wait() for call, *rest in calls])
        dist.all_reduce(one, async_op=True).get_future().wait()
        return [is_async for _, is_async in seen], "stream" in vars(state_of(world).main_engine)

    assert rig.run(rank, 2) == [([True] * 12, False)] * 2


@on_stand_in
def test_a_block_of_many_calls_is_one_launch(rig):
    def rank():
        world, tensors = cb.init(), [torch.ones(2) for _ in range(20)]

        def block():
            with world.coalescing_manager():
                for tensor in tensors:
                    world.all_reduce(tensor)

        return len(launches_of(block)), torch.cat(tensors).unique().tolist()

    assert rig.run(rank, 2) == [(1, [2])] * 2


@on_stand_in
@pytest.mark.parametrize("first", ["ours", "torch's"])
def test_a_communicator_has_the_name_of_torchs_group(rig, first):
    def rank():
        cb.init() if first == "ours" else dist.init_process_group("commbackend")
        groups, x = [dist.group.WORLD, dist.new_group()], torch.ones(1)
        for group in groups:
            dist.all_reduce(x, group=group)
        dist.send(x, 0) if dist.get_rank() else dist.recv(x, 1)
        *names, pair = dict.fromkeys(name for name, _, _ in stand_in_nccl.launches)
        return names == [group.group_name for group in groups], bool(pair)

    assert rig.run(rank, 2) == [(True, True)] * 2


@on_stand_in
@pytest.mark.skipif(HAS_PYTHON_BACKENDS, reason="torch itself groups an accelerator's batch")
def test_a_batch_is_one_launch_however_the_function_was_imported(rig):
    def rank():
        from torch.distributed import batch_isend_irecv

        dist.init_process_group("commbackend")
        peer = 1 - dist.get_rank()
        batch = [dist.P2POp(op, torch.ones(1), peer) for op in (dist.isend, dist.irecv)]
        return launches_of(lambda: [work.wait() for work in batch_isend_irecv(batch)])[1:]

    assert rig.run(rank, 2) == [[(["send", "recv"], True)]] * 2
