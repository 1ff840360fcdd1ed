"""The core's entries: what they take, that they match the general path, and their handles."""

import gc
import os
import signal
import threading
import time
import weakref

import pytest
import torch
from entries import DECLINED, Entries
from torch.utils._python_dispatch import TorchDispatchMode
from waiting import eventually

import commbackend as cb

SUM, MAX = cb.ReduceOp.SUM, cb.ReduceOp.MAX
LARGE = 1 << 18


def every_op(group, count, strided=False):
    """(op, the entry's arguments, the same call of the public method, the tensors) for each op.

    Only the general path takes strided tensors.
    """
    rank, size, made = group.rank, group.size, []

    def new(length=count, dtype=torch.float32):
        values = (torch.arange(length) + 7 * rank + len(made)).to(dtype)
        made.append(torch.stack([values, values], 1)[:, 0] if strided else values)
        return made[-1]

    def each(lengths=(count,) * size):
        return [new(length) for length in lengths]

    uneven = [count + peer for peer in range(size)]
    pairs = [count + rank + peer for peer in range(size)]
    one, whole = count + 1, count * size
    calls = [
        ("all_reduce", (new(), MAX), lambda t, op: group.all_reduce(t, op)),
        ("all_reduce", (new(dtype=torch.int64), SUM), lambda t, op: group.all_reduce(t, op)),
        ("all_reduce", (new(), SUM), lambda t, op: group.all_reduce(t, op)),
        ("all_reduce", (made[-1], SUM), lambda t, op: group.all_reduce(t, op)),
        ("all_reduce_coalesced", (each(uneven), SUM), group.all_reduce_coalesced),
        ("reduce", (new(), SUM, 1, None), lambda t, *_: group.reduce(t, 1)),
        ("broadcast", (new(), None, 0), lambda t, *_: group.broadcast(t, 0)),
        ("broadcast", (new(), None, 1), lambda t, *_: group.broadcast(t, 1)),
        ("broadcast", (new(one), 1, None), lambda t, *_: group.broadcast(t, 1)),
        ("gather", (new(), None if rank else each(), None, None), group.gather),
        ("scatter", (new(), () if rank else each(), None, None), group.scatter),
        ("all_gather", (each(uneven), new(uneven[rank])), group.all_gather),
        ("all_gather_single", (new(whole), new()), group.all_gather_single),
        (
            "all_gather_coalesced",
            (each([whole, one * size]), each([count, one])),
            group.all_gather_coalesced,
        ),
        ("reduce_scatter", (new(uneven[rank]), each(uneven), SUM), group.reduce_scatter),
        ("reduce_scatter_single", (new(), new(whole), SUM), group.reduce_scatter_single),
        (
            "reduce_scatter_coalesced",
            (each([count, one]), each([whole, one * size]), SUM),
            group.reduce_scatter_coalesced,
        ),
        ("all_to_all", (each(pairs), each(pairs)), group.all_to_all),
        ("all_to_all_single", (new(whole), new(whole), None, []), group.all_to_all_single),
        (
            "all_to_all_single",
            (new(sum(pairs)), new(sum(pairs)), pairs, pairs),
            group.all_to_all_single,
        ),
        ("barrier", (), group.barrier),
    ]
    return calls, made


def by_general_path(group, count, block=False):
    calls, tensors = every_op(group, count, strided=True)
    with group.coalescing_manager() if block else torch.no_grad():
        for _, arguments, method in calls:
            method(*arguments)
    return tensors


def by_entries(group, count, form):
    entries = Entries(group, off=form == "off")
    calls, tensors = every_op(group, count)
    if "block" in form:
        entries.open_block()
    handles = [getattr(entries, op)(*arguments, form == "async") for op, arguments, _ in calls]
    assert DECLINED not in handles
    if "block" in form:
        handles.append(entries.run_block(form == "async block"))
    assert all(handle.wait() for handle in handles if handle)
    return tensors


def same(first, second):
    return all(torch.equal(*pair) for pair in zip(first, second, strict=True))


@pytest.mark.parametrize("size", [2, 3])
def test_an_entry_and_the_general_path_are_one_call_to_each_other(ranks, size):
    def rank(world):
        wrong = []
        for count in (2, 700, 40_000):
            expected = by_general_path(world, count)
            for form in ("blocking", "async", "block", "async block"):
                for general_rank in (None, 1):
                    if world.rank == general_rank:
                        got = by_general_path(world, count, "block" in form)
                    else:
                        got = by_entries(world, count, form)
                    wrong += [] if same(got, expected) else [(count, form, general_rank)]
        return wrong

    assert ranks(rank, size, "shm") == [[]] * size


@pytest.mark.filterwarnings("ignore:.*switched off")
def test_a_switched_off_entry_leaves_what_the_general_path_leaves_and_is_counted(ranks):
    def rank(world):
        group = world.new_group()
        with group.comm_off():
            expected = by_general_path(group, 3)
        agrees = same(by_entries(group, 3, "off"), expected)
        off, received = Entries(group, off=True), torch.ones(3)
        assert off.recv(received, 0, 1 - group.rank, None, False) == 1 - group.rank
        if group.rank:
            off.barrier(False)
        with pytest.raises(cb.MismatchError, match="skipped 1 more"):
            group.barrier()
        return agrees, received.tolist()

    assert ranks(rank, 2, "shm") == [(True, [0, 0, 0])] * 2


def test_it_passes_on_what_the_checks_refuse_or_must_stage(ranks):
    def rank(world):
        t, u, whole, peer = torch.ones(2), torch.ones(2), torch.ones(4), 1 - world.rank
        wide, ints = torch.ones(2, 3), t.long()
        calls = [
            ("all_reduce", [1.0], SUM),
            ("all_reduce", whole[::2], SUM),
            ("all_reduce", t, cb.ReduceOp.BAND),
            ("all_reduce", t, "sum"),
            ("all_reduce", t),
            ("all_reduce_coalesced", [t, t], SUM),
            ("all_reduce_coalesced", [*torch.ones(9).split(1), t, t[1:]], SUM),
            ("all_reduce_coalesced", [t, ints], SUM),
            ("all_reduce_coalesced", [], SUM),
            ("reduce", t, SUM, None, None),
            ("reduce", t, SUM, 0, 0),
            ("broadcast", t, 2, None),
            ("broadcast", t, None, -1),
            ("broadcast", t, True, None),
            ("broadcast", t, 1 << 64, None),
            ("gather", t, None, world.rank, None),
            ("gather", t, [u, u.clone()], peer, None),
            ("gather", t, [u, u], world.rank, None),
            ("scatter", t, [u, whole], world.rank, None),
            ("all_gather", [u], t),
            ("all_gather", [ints, ints.clone()], t),
            ("all_gather", [wide.clone(), wide.clone()], torch.ones(3, 2)),
            ("all_gather_single", whole, whole[1:3]),
            ("all_gather_single", torch.ones(2, 6), wide),
            ("all_gather_coalesced", [whole, whole], [t, u]),
            ("all_gather_coalesced", [whole], [t, u]),
            ("reduce_scatter", t, [t, t], SUM),
            ("reduce_scatter_single", t, torch.ones(5), SUM),
            ("reduce_scatter_coalesced", [t, t], [whole, whole], SUM),
            ("all_to_all", [t, u], [u, t]),
            ("all_to_all", [t, u], [whole]),
            ("all_to_all_single", t, t, None, None),
            ("all_to_all_single", torch.ones(3, 2), torch.ones(3, 2), None, None),
            ("all_to_all_single", t, u, [1, 2], [1, 2]),
            ("all_to_all_single", t, u, [3, -1], [3, -1]),
            ("all_to_all_single", t, u, [2, 0], [0, 2]),
            ("send", t, 0, None, None),
            ("send", t, 0, world.rank, None),
            ("send", t, -1, peer, None),
            ("recv", t, 2**31 - 2, peer, None),
        ]
        entries = Entries(world)
        taken = [
            call
            for call in calls
            for async_op in (False, True)
            if getattr(entries, call[0])(*call[1:], async_op) != DECLINED
        ]
        return taken, entries.barrier(0), entries.all_gather_bytes("text", ""), entries.unknown

    assert ranks(rank, 2, "shm") == [([], DECLINED, DECLINED, None)] * 2


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_it_passes_on_under_a_tracer_in_anothers_block_and_after_a_failure(ranks):
    def rank(world):
        group = world.new_group()
        entries, answers = Entries(group), []

        def ask(tensor=None):
            answers.append(entries.barrier(False))
            return tensor

        with TorchDispatchMode():
            ask()
        if hasattr(torch.jit, "trace"):  # torch 2.16 has dropped it
            torch.jit.trace(ask, torch.ones(1), check_trace=False)
            assert answers.pop() == DECLINED
        entries.open_block()
        (thread := threading.Thread(target=ask)).start()
        thread.join()
        tensors = [torch.ones(1)]
        entries.all_reduce_coalesced(tensors, SUM, False)
        queued = [("all_reduce_coalesced", ((tensors.pop(),), SUM, False))]
        assert (entries.path.take_block(), entries.path.take_block()) == (queued, [])
        ask()
        entries.blocks.clear()
        ask()
        group.abort()
        ask()
        return answers

    assert ranks(rank, 1, "shm") == [[DECLINED] * 3 + [None, DECLINED]]


def test_a_batch_starts_whole_or_not_at_all(ranks):
    def rank(world):
        entries, peer = Entries(world), 1 - world.rank
        stray, sent, got = torch.zeros(2), torch.full([2], world.rank + 1.0), torch.zeros(3)
        strided = torch.zeros(4)[::2]
        declined = entries.start_transfers([("send", x, 0, peer, None) for x in (stray, strided)])
        batch = [("recv_at_most", got, 0, None, peer), ("send", sent, 0, peer, None)]
        assert [handle.wait() for handle in entries.start_transfers(batch)] == [True, True]
        return declined, got.tolist()

    assert ranks(rank, 2, "shm") == [(DECLINED, [2, 2, 0]), (DECLINED, [1, 1, 0])]


def test_a_batch_of_p2p_ops_is_taken_only_if_each_is_plain_and_on_the_group(ranks):
    class Derived(cb.P2POp):
        pass

    def rank(world):
        entries, peer, other = Entries(world), 1 - world.rank, world.new_group()
        stray, sent, got = torch.zeros(2), torch.full([2], world.rank + 1.0), torch.zeros(2)
        lacking = cb.P2POp(cb.isend, stray, peer)
        del lacking.tensor
        unplain = [
            cb.P2POp(cb.isend, torch.zeros(4)[::2], peer),
            cb.P2POp(cb.isend, stray, peer, other),
            cb.P2POp(cb.isend, stray, peer, group_peer=peer),
            cb.P2POp(cb.isend, stray, peer, tag=-1),
            cb.P2POp(cb.isend, stray, world.rank),
            cb.P2POp(cb.isend, stray),
            Derived(cb.isend, stray, peer),
            ("send", stray, 0, peer, None),
            lacking,
        ]
        plain = cb.P2POp(cb.isend, stray, peer)
        declined = {entries.batch_isend_irecv([plain, each], world) for each in unplain}
        batch = [
            cb.P2POp(world.irecv, got),
            cb.P2POp(torch.distributed.isend, sent, group=world, group_peer=peer),
        ]
        handles = entries.batch_isend_irecv(batch, world)
        assert [handle.wait() for handle in handles] == [True, True]
        other.destroy_process_group()
        return declined, got.tolist(), handles[0].source

    assert ranks(rank, 2, "shm") == [({DECLINED}, [2, 2], 1), ({DECLINED}, [1, 1], 0)]


def test_bytes_are_gathered_as_a_tensor_of_them_would_be(ranks):
    def rank(world):
        if world.rank:
            return Entries(world).all_gather_bytes(bytes([world.rank] * 2), "")
        whole = torch.empty(6, dtype=torch.uint8)
        world.all_gather_single(whole, torch.zeros(2, dtype=torch.uint8))
        return [bytes(part.tolist()) for part in whole.chunk(3)]

    assert ranks(rank, 3, "shm") == [[b"\0\0", b"\1\1", b"\2\2"]] * 3


@pytest.mark.parametrize("count", [1, LARGE])
def test_a_call_that_nobody_waits_for_ends_and_lets_go_of_its_tensor(ranks, count):
    def rank(world):
        entries, peer = Entries(world), 1 - world.rank
        for pause in (0, 0.15):  # the second time, the threads have gone to sleep
            memory = torch.ones(3, count)
            views = [*memory]
            alive = [*map(weakref.ref, views)]
            entries.recv(views[2].zero_(), 0, peer, None, True)
            time.sleep(pause)
            entries.all_reduce(views[0], SUM, True)
            entries.send(views[1], 0, peer, None, True)
            del views
            eventually(lambda: memory[:, -1].tolist() == [2, 1, 1])  # noqa: B023
            eventually(lambda: not any(ref() is not None for ref in alive))  # noqa: B023
        return True

    assert ranks(rank, 2, "shm") == [True] * 2


@pytest.mark.parametrize("count", [1, 1 << 24])  # memory of this size goes back to the kernel
def test_a_storage_can_be_resized_to_nothing_while_a_call_is_pending(ranks, count):
    def rank(world):
        entries, peer = Entries(world.new_group()), 1 - world.rank
        tensors = [torch.ones(count) for _ in range(3)]
        if world.rank:
            world.barrier()
        handles = [
            entries.all_reduce(tensors[0], SUM, True),
            entries.recv(tensors[1].zero_(), 0, peer, None, True),
            entries.send(tensors[2], 0, peer, None, True),
        ]
        if not world.rank:
            for tensor in tensors:
                tensor.untyped_storage().resize_(0)
            tensors = [torch.full([count], 7.0) for _ in range(3)]  # may take the freed memory
            world.barrier()
        assert all(handle.wait() for handle in handles)
        return [(tensor.min().item(), tensor.max().item()) for tensor in tensors]

    assert ranks(rank, 2, "shm") == [[(7, 7)] * 3, [(2, 2), (1, 1), (1, 1)]]


def test_a_pending_call_leaves_a_shared_tensor_shared(ranks):
    def rank(world):
        tensor = torch.ones(LARGE).share_memory_()
        Entries(world).all_reduce(tensor, SUM, True).wait()
        return tensor.is_shared()

    assert ranks(rank, 2, "shm") == [True] * 2


def test_a_wait_can_run_out_of_time_and_be_repeated_from_any_thread(ranks):
    def rank(world):
        group = world.new_group()
        entries, tensors = Entries(group), [torch.ones(n) for n in (1, LARGE, 1)]
        if world.rank:
            world.barrier()
        handles = [entries.all_reduce(tensor, SUM, True) for tensor in tensors[:2]]
        transfer = entries.send if world.rank else entries.recv
        handles.append(transfer(tensors[2], 0, 0 if world.rank else None, None, True))
        if not world.rank:
            assert [(h.wait(0.01), h.done(), h.source) for h in handles] == [
                (False, False, None)
            ] * 3
            world.barrier()
        threads = [threading.Thread(target=handle.wait) for handle in handles * 2]
        [thread.start() for thread in threads]
        assert all(handle.wait(30) and handle.done() for handle in handles)
        [thread.join() for thread in threads]
        return [(h.name, h.result()[0][-1].item(), h.source) for h in handles]

    sums = [("all_reduce", 2, None)] * 2
    assert ranks(rank, 2, "shm") == [[*sums, ("irecv", 1, 1)], [*sums, ("isend", 1, None)]]


def test_a_transfer_waits_only_for_the_async_calls_on_its_memory(ranks):
    def rank(world):
        entries, total, other = Entries(world), torch.ones(2), torch.zeros(2)
        if world.rank:
            entries.recv(other, 0, 0, None, False)
            entries.all_reduce(total, SUM, False)
            entries.recv(other, 0, 0, None, False)
            return other.tolist()
        entries.all_reduce(total, SUM, True)
        entries.send(other, 0, 1, None, False)
        return entries.send(total, 0, 1, None, False)

    assert ranks(rank, 2, "shm") == [None, [2, 2]]


@pytest.mark.parametrize("count", [0, 3, 5000, LARGE])
def test_a_lenient_receive_takes_less_but_not_more(ranks, count):
    def rank(world):
        group = world.new_group()
        entries, room = Entries(group), torch.full([4 * count + 2], 9, dtype=torch.uint8)
        if world.rank:
            entries.send(torch.zeros(count), 0, 0, None, False)
            world.barrier()
            return entries.send(torch.zeros(count + 1), 0, 0, None, True).name
        entries.recv_at_most(room, 0, 1, None, False)
        world.barrier()
        with pytest.raises(cb.MismatchError):  # noqa: PT012
            # If the message has come already, the group fails at once and the entry declines.
            work = entries.recv_at_most(room, 0, 1, None, True)
            group.barrier() if work == DECLINED else work.wait()
        return room.tolist() == [0] * 4 * count + [9, 9]

    assert ranks(rank, 2, "shm") == [True, "isend"]


def test_a_handle_raises_the_groups_failure_and_is_refused_in_a_forked_child(ranks):
    def rank(world):
        group = world.new_group()
        entries, errors = Entries(group), []
        if world.rank == 0:
            handles = [entries.barrier(True), entries.recv(torch.ones(1), 0, 1, None, True)]
            if (child := os.fork()) == 0:
                try:
                    for use in (handles[0].wait, handles[1].wait, handles[0].done):
                        with pytest.raises(cb.CommError, match="forked child"):
                            use()
                    del handles, use
                    gc.collect()
                    os._exit(entries.barrier(False) != DECLINED)
                finally:
                    os._exit(2)
            errors.append(os.waitpid(child, 0)[1])
            group._native.set_timeout(0.05)
            for handle in handles:
                with pytest.raises(cb.CommTimeoutError, match=r"after 0\.05 s") as caught:
                    handle.wait()
                errors.append((caught.value.ranks, handle.done()))
        world.barrier()
        return errors

    assert ranks(rank, 2, "shm")[0] == [0, ((1,), True), ((1,), True)]


def test_ctrl_c_ends_a_wait_for_a_handle(ranks):
    def rank(world):
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for count, seconds in ((1, None), (LARGE, None), (1, 30)):
            entries = Entries(world.new_group())
            if world.rank == 0:
                handle = entries.all_reduce(torch.ones(count), SUM, True)
                signal.setitimer(signal.ITIMER_REAL, 0.1)
                with pytest.raises(KeyboardInterrupt):
                    handle.wait(seconds)
            world.barrier()
        return True

    assert ranks(rank, 2, "shm") == [True] * 2
