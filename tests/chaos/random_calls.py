"""Seeded calls of every kind, through commbackend or torch.distributed, and their results."""

import collections
import itertools
import random
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

import commbackend as cb


class Member(NamedTuple):
    """This rank in a group. `api` is `commbackend` or `torch.distributed`, and `group` is its."""

    api: Any
    group: Any
    backend: cb.Backend
    scratch: torch.Tensor

    @classmethod
    def of(cls, api, group):
        backend = getattr(group, "backend", group)
        return cls(api, group, backend, backend.symmetric_empty(80_000, torch.int64))


def start_call(member, rng):
    """Starts one random call. Returns its handles, its output and what that must become."""
    api, group, backend, scratch = member
    rank, size, ranks = backend.rank, backend.size, backend.ranks
    count, salt = size * rng.choice([0, 1, 1, 7, 300, 300, 2000, 20_000]), rng.randrange(1000)
    root, async_op = rng.randrange(size), rng.random() < 0.4
    inputs = [torch.arange(count) * (r + 1) + salt for r in range(size)]
    own, total = inputs[rank].clone(), sum(inputs)
    lenders, op = rng.choice([[], range(size), [root]]), rng.randrange(21)
    if rank in lenders and hasattr(backend, "allocate"):
        own = backend.allocate(count, own.dtype).copy_(own)
    on, after, before = {"group": group, "async_op": async_op}, (rank + 1) % size, rank - 1
    if op == 0:
        return [api.all_reduce(own, **on)], own, total
    if op == 1:
        own = scratch[:count].copy_(own)
        return [api.all_reduce(own, group=group)], own.clone(), total
    if op == 2:
        return [api.broadcast(own, ranks[root], **on)], own, inputs[root]
    if op == 3:
        return [api.reduce(own, ranks[root], **on)], own, total if rank == root else inputs[rank]
    if op == 4:
        out = own.new_zeros(count * size)
        return [api.all_gather_into_tensor(out, own, **on)], out, torch.cat(inputs)
    if op == 5:
        out, expected = own.new_zeros(count // size), total.tensor_split(size)[rank]
        return [api.reduce_scatter_tensor(out, own, **on)], out, expected
    if op == 6:
        out, expected = own * 0, torch.cat([part.tensor_split(size)[rank] for part in inputs])
        return [api.all_to_all_single(out, own, **on)], out, expected
    if op == 7:
        manager = cb.coalescing_manager if api is cb else dist._coalescing_manager
        with manager(group, async_ops=async_op) as block:
            for part in own.tensor_split(3):
                api.all_reduce(part, group=group)
        return [block] * async_op, own, total
    if op == 8:
        return [api.barrier(**on)], own, inputs[rank]
    if op == 9:
        out = own.new_zeros(size, count)
        if rank != root:
            return [api.gather(own, None, ranks[root], **on)], own, inputs[rank]
        return [api.gather(own, [*out], ranks[root], **on)], out, torch.stack(inputs)
    if op == 10:
        out, parts = own.new_zeros(count // size), [*own.tensor_split(size)] * (rank == root)
        work = api.scatter(out, parts or None, ranks[root], **on)
        return [work], out, inputs[root].tensor_split(size)[rank]
    if op == 11:
        out, lengths = own.new_zeros(count), [len(part) for part in own.tensor_split(size + 1)]
        lengths[:2] = [sum(lengths[:2])]
        work = api.all_gather([*out.split(lengths)], own.split(lengths)[rank], **on)
        return [work], out, torch.cat([inputs[r].split(lengths)[r] for r in range(size)])
    if op == 12:
        lengths, out = [count if peer == size - 1 - rank else 0 for peer in range(size)], own * 0
        return [api.all_to_all_single(out, own, lengths, lengths, **on)], out, inputs[-1 - rank]
    if op == 13:
        out = own.new_zeros(2, size * count)
        work = cb.all_gather_coalesced([*out], [own, own], **on)
        return [work], out, torch.cat(inputs).expand(2, -1)
    if op == 14:  # a blocking message round the ring
        if rank == 0:
            api.send(own, ranks[1], group, tag=1000)
        api.recv(own, None, group, tag=1000)
        if rank:
            api.send(own, ranks[after], group, tag=1000)
        return [], own, inputs[0]
    if op == 15:  # nobody waits for the send
        api.isend(own, ranks[after], group, tag=salt)
        return [api.irecv(out := own * 0, ranks[before], group, tag=salt)], out, inputs[before]
    if op == 16:
        sides = [(api.isend, own, ranks[after]), (api.irecv, out := own * 0, ranks[before])]
        works = api.batch_isend_irecv([api.P2POp(*side, group, salt) for side in sides])
        return works, out, inputs[before]
    if op == 17:  # a block of collectives and transfers
        with cb.coalescing_manager(group, async_ops=async_op) as block:
            cb.isend(inputs[rank], ranks[after], group, tag=salt)
            cb.irecv(out := own * 0, ranks[before], group, tag=salt)
            cb.all_reduce(out, group=group)
        return [block], out, total
    # Short objects ride in a call's first frame, and long ones do not.
    values = [each[:400].tolist() for each in inputs]
    if op == 18:
        api.all_gather_object(out := [None] * size, values[rank], group)
        return [], torch.tensor(out), torch.tensor(values)
    if op == 19:
        api.broadcast_object_list(out := [values[rank]], ranks[root], group)
        return [], torch.tensor(out[0]), torch.tensor(values[root])
    api.scatter_object_list(out := [None], values if rank == root else None, ranks[root], group)
    return [], torch.tensor(out[0]), torch.tensor(values[rank])


def call_until_failure(members, seed, before_call):
    """Returns the number of right results, and the error that ended them.

    `members` has None for a group that this rank is not in.
    """
    rng, pending, right = random.Random(seed), collections.deque(), 0
    try:
        for number in itertools.count():
            before_call()
            if member := rng.choice(members):
                pending.append(start_call(member, random.Random(seed * 10**6 + number)))
            while len(pending) > 2:
                works, got, expected = pending.popleft()
                for work in filter(None, works):
                    work.wait()
                assert torch.equal(got, expected), f"a wrong value before call {number}"
                right += 1
    except cb.CommError as error:
        return right, error
