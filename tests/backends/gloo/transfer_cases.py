"""What sends and receives mean on gloo, hybrid and mpi. Every rank of three runs each case."""

import random
import threading
import time

import pytest
import torch

import commbackend as cb
from commbackend.plugin import Message

LARGE = 100_000  # elements: more than travels with an envelope


def a_message_that_differs_names_both_ranks(world):
    for sent, room, source in [
        (torch.ones(3), torch.zeros(5), 2),
        (torch.ones(5), torch.zeros(3), None),
        (torch.ones(0), torch.zeros(1), 2),
        (torch.ones(4), torch.zeros(4).int(), 2),
        (torch.ones(4).bool(), torch.zeros(4).byte(), 2),
        (torch.ones(LARGE + 1), torch.zeros(LARGE), 2),
    ]:
        group = world.new_group([1, 2])
        if world.rank == 1:
            work = group.irecv(room, source, tag=7)
            group.barrier()  # the sender is not held up by a receive that nobody waits for
            world.barrier()
            with pytest.raises(cb.MismatchError) as caught:
                work.wait()
            assert caught.value.ranks == (2, 1)
            assert str(caught.value).splitlines()[1:] == [
                f"  rank {rank}: {name}({str(x.dtype)[6:]}, {len(x)} elements, tag 7)"
                for rank, name, x in ((2, "send", sent), (1, "recv", room))
            ]
            assert not room.any()
            continue
        if world.rank == 2:
            group.send(sent, 1, tag=7)
            group.barrier()
        world.barrier()


def a_lenient_receive_takes_whatever_fits(world):
    group = world.new_group()
    for count in (0, 3, LARGE):
        sent, room = torch.arange(count, dtype=torch.int32), torch.full((count + 2,), -1.0)
        if world.rank == 0:
            for _ in range(2):
                group.send(sent, 1)
        elif world.rank == 1:
            assert group.do_batch([Message(False, room, None, 0, at_most=True)])[0].wait() == 0
            assert room[:count].view(torch.int32).equal(sent)
            assert room[count:].tolist() == [-1, -1]
            (short,) = group.do_batch(
                [Message(False, room[: max(count - 1, 0)], 0, 0, at_most=True)]
            )
            if count:
                with pytest.raises(cb.MismatchError):
                    short.wait()
    world.barrier()


def thousands_of_transfers_need_few_threads(world):
    """Each rank sends to the next, in another order of tags than that one receives in."""
    group, threads = world.new_group(), threading.active_count()
    after, before = (world.rank + 1) % 3, (world.rank - 1) % 3
    tags = [index % 700 for index in range(2000)]
    counts = [LARGE if tag % 50 == 0 else tag % 5 for tag in tags]
    inbox = [torch.empty(count) for count in counts]
    by_tag = sorted(range(len(tags)), key=lambda index: random.Random(tags[index]).random())

    def receive():
        return [group.irecv(inbox[i], None if tags[i] % 2 else before, tag=tags[i]) for i in by_tag]

    def send():
        payloads = (torch.full((count,), float(index)) for index, count in enumerate(counts))
        return [group.isend(x, after, tag=tag) for x, tag in zip(payloads, tags, strict=True)]

    works = []
    for start in (receive, send) if world.rank else (send, receive):
        works += start()
        for work in works:
            work.is_completed()
        world.barrier()
    for work in works:
        work.wait()
    assert threading.active_count() - threads <= 16
    assert all((x == index).all() for index, x in enumerate(inbox))


def a_sender_far_ahead_loses_nothing(world):
    group = world.new_group()
    if world.rank == 0:
        for index in range(100):
            group.send(torch.tensor([index]), 1)
    elif world.rank == 1:
        for index in range(100):
            group.recv(x := torch.tensor([-1]), 0)
            assert x.item() == index
            time.sleep(0.05 * (index == 0))
    group.barrier()


def set_timeout(group, seconds):
    group.timeout = seconds
    group.do_set_timeout(seconds)


def a_timeout_can_grow(world):
    group, x = world.new_group(), torch.ones(1)
    set_timeout(group, 0.05)
    set_timeout(group, 30)
    work = group.irecv(x, 1) if world.rank == 0 else None
    set_timeout(group, 0.05)  # the receive keeps the timeout that it started with
    if world.rank == 1:
        time.sleep(0.3)
        set_timeout(group, 30)
        group.send(x, 0)
    elif work:
        work.wait()
    set_timeout(group, 30)
    time.sleep(0.3 * (world.rank == 1))
    group.all_reduce(x)
    assert x.item() == 3


CASES = [
    a_message_that_differs_names_both_ranks,
    a_lenient_receive_takes_whatever_fits,
    a_timeout_can_grow,
    thousands_of_transfers_need_few_threads,
    a_sender_far_ahead_loses_nothing,
]
