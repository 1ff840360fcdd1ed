"""Tensors from a rank's shared heap, which it allocates alone and its peers read in place."""

import gc
import os

import pytest
import torch
from usage import reserved_bytes

import commbackend as cb

COUNT = 3 * 100_003


def every_op(world, allocate):
    def source():
        return allocate(COUNT).copy_(torch.arange(COUNT) % 97 * (world.rank + 1))

    size, peer = world.size, (world.rank + 1) % world.size
    total, rooted, copied, pieces = source(), source(), source(), source()
    gathered, swapped, received = torch.empty(size * COUNT), allocate(COUNT), allocate(COUNT)
    part, scattered = torch.empty(1, 50_000), torch.empty(50_000)
    sizes = [COUNT - (size - 1) * 70_000 if r == world.rank else 70_000 for r in range(size)]
    world.all_reduce(total, async_op=True).wait()
    world.all_reduce_coalesced(pieces.split([5, 7, COUNT - 12]))
    world.reduce(rooted, 1)
    world.broadcast(copied, 1)
    world.all_gather_single(gathered, source())
    world.reduce_scatter_single(part, source()[: size * 50_000])
    world.scatter(scattered, source().split(50_000)[:size] if world.rank == 0 else None)
    world.all_to_all_single(swapped, source(), sizes, sizes)
    sent = world.isend(source(), peer)
    world.recv(received)
    sent.wait()
    return torch.cat([total, pieces, rooted, copied, gathered, *part, scattered, swapped, received])


def test_every_op_agrees_with_ordinary_tensors_whichever_ranks_use_it(ranks):
    def rank(world):
        def lent(count):
            return world.allocate(count, torch.float32)

        expected = every_op(world, torch.empty)
        ways = (lent, lent if world.rank else torch.empty, torch.empty if world.rank else lent)
        return [torch.equal(every_op(world, allocate), expected) for allocate in ways]

    assert ranks(rank, 2, "shm") == [[True] * 3] * 2
    assert ranks(rank, 3, "shm") == [[True] * 3] * 3


def test_freed_memory_is_reused_and_outlives_the_group_until_then(ranks):
    def rank(world):
        group, before = world.new_group(), reserved_bytes("heap")
        start = group.allocate(3 << 20, torch.uint8).data_ptr()
        thirds = [group.allocate(1 << 20, torch.uint8) for _ in range(3)]
        offsets = [(third.data_ptr() - start) >> 20 for third in thirds]
        del thirds[::2], thirds
        whole = group.allocate(3 << 20, torch.uint8).fill_(7)
        group.destroy_process_group()
        held = whole.data_ptr() == start, whole.unique().item(), reserved_bytes("heap") > before
        del whole
        gc.collect()
        return offsets, held, reserved_bytes("heap") - before

    assert ranks(rank, 2, "shm") == [([0, 1, 2], (True, 7, True), 0)] * 2


def test_freed_memory_goes_back_to_the_system_at_once(ranks):
    def rank(world):
        before = reserved_bytes("heap")
        first, second = (world.allocate(8 << 20, torch.uint8).fill_(7) for _ in range(2))
        with pytest.raises(cb.UnsupportedError, match="shared heap"):
            first.untyped_storage().resize_(0)
        del first
        return (reserved_bytes("heap") - before) >> 20, second.unique().item()

    assert ranks(rank, 2, "shm") == [(8, 7)] * 2


def test_what_it_cannot_serve_is_an_ordinary_tensor(ranks):
    def rank(world):
        group = world.new_group()
        tensors = [group.allocate(count, torch.int16) for count in (COUNT, 0, 5)]
        too_large = group._native.allocate(1 << 50)
        world.barrier()
        group.abort()
        tensors.append(group.allocate(COUNT, torch.int16))
        return too_large, [(len(t), t.untyped_storage().resizable()) for t in tensors]

    assert ranks(rank, 2, "shm")[0] == (None, [(COUNT, False), (0, True), (5, True), (COUNT, True)])


def test_a_forked_child_reads_the_values_at_the_fork_and_cannot_damage_them(ranks):
    def rank(world):
        group = world.new_group()
        gap, tensor = (group.allocate(COUNT, torch.float32).fill_(1) for _ in range(2))
        del gap
        has_changed, say_so = os.pipe()
        values = tensor.numpy()
        if (child := os.fork()) == 0:
            try:
                os.read(has_changed, 1)
                saw = values.max()
                values.fill(5)
                group.allocate(COUNT, torch.float32).numpy().fill(6)
                del tensor, values
                group.do_close()
                os._exit(0 if saw == 1 else 1)
            finally:
                os._exit(2)
        tensor += 1
        os.write(say_so, b"!")
        status = os.waitpid(child, 0)[1]
        group.all_reduce(tensor)
        return status, tensor.unique().tolist()

    assert ranks(rank, 2, "shm") == [(0, [4])] * 2
