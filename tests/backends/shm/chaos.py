"""Random calls on subgroups from two threads, while a rank is killed, stopped or interrupted.

Each call must end with the right value or the right error. The seed decides the calls, the fault
and its delay; where exactly it strikes is up to the kernel's timer.

    python tests/backends/shm/chaos.py FAULTS [FIRST_SEED]
"""

import collections
import ctypes
import itertools
import random
import signal
import struct
import sys
import threading
from dataclasses import dataclass, field
from pathlib import Path

import torch
from tqdm import tqdm

import commbackend as cb
from commbackend.testing._launch import launch

SIGNALS = {"kill": signal.SIGKILL, "interrupt": signal.SIGINT, "stop": signal.SIGSTOP}
OPTIONS = ["", "chunk=256,one_shot=128", "threads=2,lane=4KiB", "stream=0", "domains=2"]


@dataclass(frozen=True)
class Plan:
    seed: int
    size: int
    victim: int
    fault: str
    after_calls: int
    delay: float
    pauses_first: bool  # a stop that ends in time, and must go unnoticed
    options: str
    timers: list = field(default_factory=list)

    @classmethod
    def draw(cls, seed):
        rng = random.Random(seed)
        size = rng.randint(2, 4)
        fault = ["kill", "interrupt", "kill", "stop", "interrupt", "kill"][seed % 6]
        calls, delay, pause = rng.randint(2, 60), rng.uniform(1e-5, 3e-3), rng.random() < 0.3
        return cls(seed, size, rng.randrange(size), fault, calls, delay, pause, rng.choice(OPTIONS))

    def strike(self, call_number):
        """On the victim's main thread, before each call."""
        if call_number == self.after_calls // 2 and self.pauses_first:
            # It comes first and repeats, since a stopped process can arm nothing.
            self.timers.append(signal_after(signal.SIGCONT, 0.02, every=0.02))
            signal_after(signal.SIGSTOP, self.delay)
        if call_number == self.after_calls:
            if self.fault == "stop" and self.timers:
                librt().timer_delete(self.timers[0])  # this stop is for good
            signal_after(SIGNALS[self.fault], self.delay)


def librt():
    return ctypes.CDLL("librt.so.1")


def signal_after(number, seconds, every=0.0):
    """The kernel sends it, so that it can land on any instruction, whoever holds the GIL."""
    timer = ctypes.c_void_p()
    event = struct.pack("Pii48x", 0, number, 0)  # sigevent, with SIGEV_SIGNAL
    assert librt().timer_create(1, event, ctypes.byref(timer)) == 0  # CLOCK_MONOTONIC
    times = struct.pack("4l", 0, int(every * 1e9), 0, int(seconds * 1e9))
    assert librt().timer_settime(timer, 0, times, None) == 0
    return timer


def start_call(group, scratch, rng):
    """Starts one random call. Returns its handle, its output and what that must become."""
    rank, size = group.rank, group.size
    count, salt = size * rng.choice([0, 1, 7, 300, 5000, 20_000]), rng.randrange(1000)
    root, async_op = rng.randrange(size), rng.random() < 0.4
    inputs = [torch.arange(count) * (r + 1) + salt for r in range(size)]
    own, total = inputs[rank].clone(), sum(inputs)
    lenders, op = rng.choice([[], range(size), [root]]), rng.randrange(16)
    if rank in lenders:
        own = group.allocate(count, own.dtype).copy_(own)
    if op == 0:
        return group.all_reduce(own, async_op=async_op), own, total
    if op == 1:
        own = scratch[:count].copy_(own)
        return group.all_reduce(own), own.clone(), total
    if op == 2:
        return group.broadcast(own, group_src=root, async_op=async_op), own, inputs[root]
    if op == 3:
        work = group.reduce(own, group_dst=root, async_op=async_op)
        return work, own, total if rank == root else inputs[rank]
    if op == 4:
        out = own.new_zeros(count * size)
        return group.all_gather_single(out, own, async_op), out, torch.cat(inputs)
    if op == 5:
        out, expected = own.new_zeros(count // size), total.tensor_split(size)[rank]
        return group.reduce_scatter_single(out, own, async_op=async_op), out, expected
    if op == 6:
        out, expected = own * 0, torch.cat([part.tensor_split(size)[rank] for part in inputs])
        return group.all_to_all_single(out, own, async_op=async_op), out, expected
    if op == 7:
        with group.coalescing_manager(async_ops=async_op) as block:
            for part in own.tensor_split(3):
                group.all_reduce(part)
        return block, own, total
    if op == 8:
        return group.barrier(async_op), own, inputs[rank]
    if op == 9:
        out = own.new_zeros(size, count)
        if rank != root:
            return group.gather(own, None, None, async_op, root), own, inputs[rank]
        return group.gather(own, [*out], None, async_op, root), out, torch.stack(inputs)
    if op == 10:
        out, parts = own.new_zeros(count // size), own.tensor_split(size) if rank == root else None
        work = group.scatter(out, parts, None, async_op, root)
        return work, out, inputs[root].tensor_split(size)[rank]
    if op == 11:
        out, lengths = own.new_zeros(count), [len(part) for part in own.tensor_split(size + 1)]
        lengths[:2] = [sum(lengths[:2])]
        work = group.all_gather(out.split(lengths), own.split(lengths)[rank], async_op)
        return work, out, torch.cat([inputs[r].split(lengths)[r] for r in range(size)])
    if op == 12:
        lengths = [count if peer == size - 1 - rank else 0 for peer in range(size)]
        out = own * 0
        return group.all_to_all_single(out, own, lengths, lengths, async_op), out, inputs[-1 - rank]
    if op == 13:
        out = own.new_zeros(2, size * count)
        work = group.all_gather_coalesced([*out], [own, own], async_op)
        return work, out, torch.cat(inputs).expand(2, -1)
    if op == 14:  # a blocking message round the ring
        if rank == 0:
            group.send(own, group_dst=1, tag=1000)
        group.recv(own, tag=1000)
        if rank:
            group.send(own, group_dst=(rank + 1) % size, tag=1000)
        return None, own, inputs[0]
    group.isend(own, group_dst=(rank + 1) % size, tag=salt)
    out = own * 0
    return group.irecv(out, group_src=(rank - 1) % size, tag=salt), out, inputs[rank - 1]


def call_until_failure(groups, seed, before_call):
    """Returns the number of right results, and the error that ended them."""
    rng, pending, right = random.Random(seed), collections.deque(), 0
    try:
        for number in itertools.count():
            before_call(number)
            group, scratch = rng.choice(groups)
            if group.rank >= 0:
                pending.append(start_call(group, scratch, random.Random(seed * 10**6 + number)))
            while len(pending) > 2:
                work, got, expected = pending.popleft()
                assert work is None or work.wait()
                assert torch.equal(got, expected), f"a wrong value before call {number}"
                right += 1
    except cb.CommError as error:
        return right, error


def run_rank(plan):
    world = cb.init(f"shm({plan.options})", timeout=30)
    rng = random.Random(plan.seed)

    def groups_for_a_thread():
        sets = [range(plan.size), rng.sample(range(plan.size), rng.randint(2, plan.size))]
        world.barrier()
        groups = [
            world.new_group(ranks, timeout=1 if plan.fault == "stop" else 30) for ranks in sets
        ]
        return [(group, group.symmetric_empty(80_000, torch.int64)) for group in groups]

    mine, other, endings = groups_for_a_thread(), groups_for_a_thread(), []

    def work(groups, seed, before_call=lambda number: None):
        try:
            endings.append(call_until_failure(groups, seed, before_call))
        finally:
            for group, _ in groups:  # a peer may be waiting for this rank in another group
                group.abort()

    world.barrier()
    thread = threading.Thread(target=work, args=(other, 2 * plan.seed))
    thread.start()
    try:
        if world.rank == plan.victim:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            work(mine, 2 * plan.seed + 1, plan.strike)
        else:
            work(mine, 2 * plan.seed + 1)
    except KeyboardInterrupt:
        cb.abort()
    thread.join()
    return endings


def run_fault(seed):
    """Raises unless every survivor came through. Returns how many results were checked."""
    plan, files = Plan.draw(seed), set(Path("/dev/shm").iterdir())
    awaited = [r for r in range(plan.size) if r != plan.victim or plan.fault != "stop"]
    outcomes = launch(run_rank, plan.size, (plan,), timeout=25, wait_for=awaited)
    story = f"{plan}\n" + "\n".join(f"{o}\n{o.traceback}{o.stacks}" for o in outcomes)
    survivors = [outcome for r, outcome in enumerate(outcomes) if r != plan.victim]
    if plan.fault == "interrupt":
        assert (outcomes[plan.victim].exit_code, outcomes[plan.victim].error) == (0, None), story
    assert all(o.exit_code == 0 and o.value and len(o.value) == 2 for o in survivors), story
    counts, errors = zip(*(ending for o in survivors for ending in o.value), strict=True)
    kinds = (cb.PeerError, cb.CommTimeoutError) if plan.fault == "stop" else (cb.PeerError,)
    assert all(type(error) in kinds and error.ranks for error in errors), story
    # The others may name a rank that the victim held up, or one that gave up because of it.
    assert any(plan.victim in error.ranks for error in errors) or plan.fault == "stop", story
    assert set(Path("/dev/shm").iterdir()) <= files
    return sum(counts)


if __name__ == "__main__":
    faults, first = int(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 0
    checked = sum(map(run_fault, tqdm(range(first, first + faults), disable=None)))
    print(f"{faults} faults, {checked} results checked: no hang, wrong value or crash")
