"""Failures and lifecycle on the native backends: each ends in an error that names the rank."""

import os
import signal
import threading
import time

import pytest
import torch
from failures import error_of
from waiting import once_blocked

import commbackend as cb

BLOCKING = {
    "all_reduce": lambda group: group.all_reduce(torch.ones(4)),
    "large async": lambda group: group.all_reduce(torch.ones(1 << 20), async_op=True).wait(),
    "broadcast as root": lambda group: group.broadcast(torch.ones(4), 0),
    "object": lambda group: group.all_gather_object([None] * group.size, 1),
    "send": lambda group: group.send(torch.ones(1 << 17), 1),
    "recv": lambda group: group.recv(torch.ones(4), 1),
    "any source": lambda group: group.recv(torch.ones(4)),
}


@pytest.fixture(params=["shm", "ucx"])
def native(request):
    return request.param


def values(outcomes):
    assert not [outcome.traceback for outcome in outcomes if outcome.error]
    return [outcome.value for outcome in outcomes]


MISMATCHES = {
    "count": (
        lambda g, t: g.all_reduce(t[: 4 + 2 * g.rank]),
        ["all_reduce(SUM, float32, 4 elements)", "all_reduce(SUM, float32, 6 elements)"],
    ),
    "empty against large": (
        lambda g, t: g.all_reduce(t[: len(t) * g.rank]),
        ["all_reduce(SUM, float32, 0 elements)", "all_reduce(SUM, float32, 300000 elements)"],
    ),
    "op": (
        lambda g, t: g.broadcast(t[:4], 0) if g.rank else g.all_reduce(t[:4]),
        ["all_reduce(SUM, float32, 4 elements)", "broadcast(float32, 4 elements, root 0)"],
    ),
    "root": (
        lambda g, t: g.broadcast(t[:4], 1 - g.rank),
        ["broadcast(float32, 4 elements, root 1)", "broadcast(float32, 4 elements, root 0)"],
    ),
    "reduce op": (
        lambda g, t: g.all_reduce(t[:8:2], cb.ReduceOp(4 * g.rank)),
        ["all_reduce(SUM, float32, 4 elements)", "all_reduce(MAX, float32, 4 elements)"],
    ),
    "dtype": (
        lambda g, t: g.all_reduce(t[:4].view(torch.int32) if g.rank else t[:4]),
        ["all_reduce(SUM, float32, 4 elements)", "all_reduce(SUM, int32, 4 elements)"],
    ),
    "coalesced sizes": (
        lambda g, t: g.all_reduce_coalesced(t[:6].split([2, 4] if g.rank else [4, 2])),
        [
            "all_reduce_coalesced(SUM, float32, 6 elements)",
            "all_reduce_coalesced(SUM, float32, 6 elements), in tensors of other sizes",
        ],
    ),
    "splits": (
        lambda g, t: g.all_to_all_single(t[: 2 + g.rank], t[8:10], [1 + g.rank, 1], [1, 1]),
        ["all_to_all sends 1 elements to rank 1", "all_to_all expects 2 elements from rank 0"],
    ),
    "large message": (
        lambda g, t: g.recv(t[:120_000], 0) if g.rank else g.send(t[:80_000], 1),
        ["send(float32, 80000 elements, tag 0)", "recv(float32, 120000 elements, tag 0)"],
    ),
    # A small send has returned by then, so its rank learns of it in the next call.
    "small message": (
        lambda g, t: g.recv(t[:6], 0) if g.rank else g.send(t[:4], 1) or g.barrier(),
        ["send(float32, 4 elements, tag 0)", "recv(float32, 6 elements, tag 0)"],
    ),
}


def test_a_mismatch_shows_each_ranks_call_and_writes_nothing(ranks, native):
    def rank(world):
        found = {}
        for name, (call, _) in MISMATCHES.items():
            tensor = torch.arange(300_000.0) + world.rank
            error = error_of(lambda group: call(group, tensor), world.new_group())  # noqa: B023
            intact = torch.equal(tensor, torch.arange(300_000.0) + world.rank)
            found[name] = type(error), str(error).splitlines()[1:], intact
        return found

    expected = {
        name: (cb.MismatchError, [f"  rank {r}: {text}" for r, text in enumerate(calls)], True)
        for name, (_, calls) in MISMATCHES.items()
    }
    assert ranks(rank, 2, native) == [expected] * 2


@pytest.mark.parametrize("with_child", [False, True], ids=["alone", "its forked child lives on"])
def test_a_killed_rank_is_named_in_every_kind_of_wait(processes, with_child, native):
    def rank():
        world = cb.init(native, timeout=40)
        groups = [world.new_group() for _ in BLOCKING]
        if world.rank == 1:
            if with_child and os.fork() == 0:
                time.sleep(3)
                os._exit(0)
            os.kill(os.getpid(), signal.SIGKILL)
        return [error_of(*pair) for pair in zip(BLOCKING.values(), groups, strict=True)]

    first, _, last = processes(rank, 3, wait_for=[0, 2])
    for errors in values([first, last]):
        assert [(type(error), error.ranks) for error in errors] == [(cb.PeerError, (1,))] * 7
        assert all("rank 1 died" in str(error) for error in errors)


def test_a_stopped_rank_is_named_by_a_timeout(processes, native):
    def rank():
        world = cb.init(native)
        group = world.new_group(timeout=1)
        if world.rank == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        return error_of(BLOCKING["all_reduce"], group)

    first, _, last = processes(rank, 3, wait_for=[0, 2])
    for error in values([first, last]):
        assert (type(error), error.ranks) == (cb.CommTimeoutError, (1,))
        assert "waiting for rank 1" in str(error)


def test_a_rank_that_has_finished_is_no_failure_until_it_is_needed(processes, native):
    def rank():
        world, tensor = cb.init(native), torch.full((1 << 18,), 7.0 * cb.get_rank())
        world.broadcast(tensor, 1)
        if world.rank == 1:
            return None
        return tensor.unique().tolist(), str(error_of(BLOCKING["all_reduce"], world))

    got, text = values(processes(rank, 2))[0]
    assert got == [7.0]
    assert "rank 1 had left" in text


def test_abort_wakes_a_blocked_thread(ranks, native):
    def rank(world):
        errors = []
        for call in BLOCKING.values():
            group = world.new_group()
            if world.rank == 0:
                once_blocked(group, group.abort)
                errors.append(str(error_of(call, group)))
            world.barrier()
            if world.rank == 1:
                errors.append(str(error_of(BLOCKING["all_reduce"], group)))
        return errors

    for errors in ranks(rank, 2, native):
        assert [text.startswith("rank 0 called abort") for text in errors] == [True] * 7


def test_ctrl_c_ends_a_wait_and_tells_the_peers(ranks, native):
    def rank(world):
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        errors = []
        for name in ("all_reduce", "object", "send", "recv"):
            group = world.new_group()
            if world.rank == 0:
                signal.setitimer(signal.ITIMER_REAL, 0.2)
                with pytest.raises(KeyboardInterrupt):
                    BLOCKING[name](group)
            world.barrier()
            errors.append(str(error_of(BLOCKING["all_reduce"], group)))
        return errors

    for errors in ranks(rank, 2, native):
        assert [text.startswith("rank 0 ") and "nterrupt" in text for text in errors] == [True] * 4


def test_a_signal_handler_can_destroy_the_group_that_it_interrupts(ranks, native):
    def rank(world):
        group = world.new_group()
        error = None
        if world.rank == 0:
            signal.signal(signal.SIGALRM, lambda *_: group.destroy_process_group())
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            error = str(error_of(BLOCKING["all_reduce"], group))
        world.barrier()
        return error

    assert "has been destroyed" in ranks(rank, 2, native)[0]


def test_an_unpicklable_object_names_its_rank_and_spares_the_group(ranks, backend):
    def rank(world):
        with pytest.raises(cb.PeerError) as caught:
            world.gather_object(
                threading.Lock() if world.rank else 1, None if world.rank else [None] * 2
            )
        total = torch.ones(1)
        world.all_reduce(total)
        return caught.value.ranks, "rank 1" in str(caught.value), total.item()

    assert ranks(rank, 2, backend) == [((1,), True, 2)] * 2


@pytest.mark.parametrize("backend", ["shm", "ucx", "gloo"])
def test_a_forked_child_gets_a_clear_error_and_harms_nobody(ranks, backend):
    def rank(world):
        if (child := os.fork()) == 0:
            try:
                cb.all_reduce(torch.ones(1))
            except cb.CommError as error:
                cb.destroy_process_group()
                os._exit(0 if "forked child" in str(error) else 1)
            os._exit(2)
        status, total = os.waitpid(child, 0)[1], torch.ones(1)
        cb.all_reduce(total)
        return status, total.item()

    assert ranks(rank, 2, backend) == [(0, 2)] * 2


def test_a_script_can_end_with_async_work_and_no_destroy(processes, native):
    def rank():
        world, tensor = cb.init(native), torch.ones(1 << 20)
        time.sleep(0.2 * world.rank)
        handles = [world.all_reduce(tensor, async_op=True) for _ in range(3)]
        if world.rank == 0:
            world.isend(torch.tensor([5.0]), 1)
            world.irecv(torch.ones(1), 1)
            return None
        handles[-1].wait()
        world.recv(tensor[:1], 0)
        return tensor[:2].tolist()

    outcomes = processes(rank, 2, finalize=True)
    assert values(outcomes) == [None, [5, 8]]
    assert [outcome.exit_code for outcome in outcomes] == [0, 0]


def test_two_jobs_on_one_host_never_see_each_other(processes, tmp_path, native):
    def rank():
        job, own = divmod(int(os.environ["RANK"]), 2)
        cb.init(native, rank=own, world_size=2, init_method=f"file://{tmp_path}/{job}")
        sums = set()
        for _ in range(200):
            tensor = torch.full((5000,), 10.0**job)
            cb.all_reduce(tensor)
            sums.update(tensor.unique().tolist())
        return sums

    assert values(processes(rank, 4)) == [{2}, {2}, {20}, {20}]
