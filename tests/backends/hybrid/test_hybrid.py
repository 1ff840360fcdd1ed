"""hybrid with ranks that are told that they are on several hosts. See also test_hosts.py."""

import contextlib
import io
import itertools
import json
import os
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
from waiting import once_blocked

import commbackend as cb
from commbackend import ReduceOp
from commbackend._base.store import poll
from commbackend._cli import main
from commbackend.testing import check_group

sys.path.append(str(Path(__file__).parents[1] / "gloo"))
from mismatch_cases import (
    a_rank_that_flushes_denormals_gets_the_same_bits,
    calls_that_differ_raise_everywhere,
)
from transfer_cases import a_sender_far_ahead_loses_nothing, thousands_of_transfers_need_few_threads

ON_GLOO = "hybrid(inter=gloo)"
INTERLEAVED, TWO_AND_TWO = [[0, 2], [1]], [[0, 1], [2, 3]]
LARGE = 100_000  # elements: too many to ride along with the comparison of the calls
on_both_engines = pytest.mark.parametrize("spec", ["hybrid", ON_GLOO])


def pretend(hosts):
    """Later groups take these global ranks for their hosts."""
    from commbackend_hybrid import _backend

    def find_hosts(group):
        members = [[i for i, rank in enumerate(group.ranks) if rank in host] for host in hosts]
        return sorted(filter(None, members))

    _backend.find_hosts = find_hosts


def join(hosts, spec="hybrid", timeout=20):
    pretend(hosts)
    return cb.init(spec, timeout=timeout)


def values(outcomes):
    assert all(outcome.returned for outcome in outcomes), [
        each.traceback or each.stacks for each in outcomes
    ]
    return [outcome.value for outcome in outcomes]


def test_conformance(processes):
    def check():
        return check_group(join(INTERLEAVED), dtypes=["float32"], rounds=1, max_bytes="256K")

    report = values(processes(check, 3))[0]
    assert report.passed, report


@pytest.mark.parametrize("hosts", [INTERLEAVED, [[0], [1]], [[0, 1]]], ids=str)
def test_conformance_of_the_leaders_across_piece_boundaries(processes, hosts):
    ops = [
        "all_reduce",
        "reduce_scatter",
        "all_gather",
        "all_to_all_uneven",
        "broadcast",
        "aliasing",
    ]

    def check():
        from commbackend_hybrid import _leaders

        _leaders._PIECE_BYTES = 3000
        world = join(hosts, ON_GLOO)
        return check_group(world, ops=ops, dtypes=["float32"], rounds=2, max_bytes="64K")

    report = values(processes(check, sum(map(len, hosts))))[0]
    assert report.passed, report


def test_only_the_leaders_run_in_python(processes):
    def python_calls(group):
        calls, x = [], torch.ones(4)
        sys.setprofile(lambda frame, event, _: calls.append(frame.f_code.co_name))
        group.all_reduce(x)
        sys.setprofile(None)
        assert x.tolist() == [3] * 4
        return "do_all_reduce" in calls

    def rank():
        from commbackend_ucx import UcxBackend

        world, answers = join(INTERLEAVED), []
        for hosts in (INTERLEAVED, [[0, 1, 2]], [[0], [1], [2]]):
            pretend(hosts)
            answers.append(python_calls(world.new_group()))
        answers.append(python_calls(world.new_group(backend=ON_GLOO)))
        if world.rank == 1:  # as in a build without UCX
            UcxBackend.unavailable_reason = lambda: "it is missing"
        return [*answers, python_calls(world.new_group())]

    assert values(processes(rank, 3)) == [[False, False, False, True, True]] * 3


def test_reproducible_gives_the_bits_of_one_host(processes):
    def results(group):
        generator = torch.Generator().manual_seed(group.rank)
        dtypes, ops = (torch.float32, torch.bfloat16), (ReduceOp.SUM, ReduceOp.AVG)
        for dtype, op, count in itertools.product(dtypes, ops, (8, LARGE)):
            x = torch.randn(count, generator=generator).to(dtype)
            group.reduce_scatter_single(part := x.new_empty(count // 4), x, op)
            group.reduce(at_root := x.clone(), 1, op)
            group.all_reduce(x, op)
            yield from (x, part, at_root)

    def rank():
        world = cb.init("shm")
        expected = [*results(world)]

        def has_the_bits(hosts, spec):
            pretend(hosts)
            return all(map(torch.equal, expected, results(world.new_group(backend=spec))))

        layouts = [TWO_AND_TWO, [[0], [1, 2, 3]], [[0, 2], [1, 3]], [[0, 3], [1], [2]]]
        assert [has_the_bits(hosts, "hybrid(reproducible=true)") for hosts in layouts] == [True] * 4
        assert has_the_bits(TWO_AND_TWO, "hybrid(inter=gloo, reproducible=true)")

    values(processes(rank, 4))


@on_both_engines
def test_calls_that_differ_raise_everywhere(processes, spec):
    def rank():
        world = join(INTERLEAVED, spec)
        calls_that_differ_raise_everywhere(world, odd_rank=1)  # between hosts
        calls_that_differ_raise_everywhere(world, odd_rank=2)  # within a host

    values(processes(rank, 3))


@on_both_engines
def test_denormals(processes, spec):
    def rank():
        a_rank_that_flushes_denormals_gets_the_same_bits(join(INTERLEAVED, spec))

    values(processes(rank, 3))


def test_sends_and_receives(processes):
    def rank():
        world = join(INTERLEAVED)
        thousands_of_transfers_need_few_threads(world)
        a_sender_far_ahead_loses_nothing(world)
        # Receives from any source take each sender's messages in order, from both kinds of link.
        for count in (1, LARGE):
            if world.rank:
                for index in range(20):
                    world.send(torch.full((count,), 100 * world.rank + index), 0, tag=count)
                continue
            tensors = [torch.zeros(count, dtype=torch.int64) for _ in range(40)]
            works = [world.irecv(tensor, tag=count) for tensor in tensors[:20]]
            senders = [(work.wait(), work.source_rank())[1] for work in works]
            senders += [world.recv(tensor, tag=count) for tensor in tensors[20:]]
            for sender in (1, 2):
                taken = [
                    t.unique().item() for t, s in zip(tensors, senders, strict=True) if s == sender
                ]
                assert taken == [*range(100 * sender, 100 * sender + 20)]
        world.barrier()

    values(processes(rank, 3))


def test_a_message_that_differs_names_both_ranks(processes):
    def rank():
        world = join([[0], [1, 2]])
        for sender in (0, 2):
            group = world.new_group()
            if world.rank == sender:
                group.send(torch.ones(3), 1)
            with pytest.raises(cb.MismatchError, match=rf"rank {sender}: send.*\n  rank 1: recv"):
                group.recv(torch.ones(5)) if world.rank == 1 else group.barrier()

    values(processes(rank, 3))


def test_a_late_rank_is_named_with_the_users_call(processes):
    """The late rank leads its host in one group, and follows in the other."""

    def rank():
        world, errors = join(TWO_AND_TWO), []
        for late in (2, 3):
            group = world.new_group([1, 0, 2, 3], timeout=0.7, sort_ranks=False)
            world.barrier()
            if world.rank != late:
                with pytest.raises(cb.CommTimeoutError) as caught:
                    group.broadcast(torch.ones(LARGE), 1)
                assert f"call 1, broadcast(float32, {LARGE} elements, root 1)" in str(caught.value)
                errors.append(caught.value.ranks)
            world.barrier()
        return errors

    assert values(processes(rank, 4)) == [[(2,), (3,)]] * 2 + [[(3,)], [(2,)]]


@pytest.mark.parametrize("call", ["all_reduce", "recv"])
def test_an_interrupted_rank_is_named_on_both_hosts(processes, call):
    def rank():
        world = join(TWO_AND_TWO)
        group, x = world.new_group(), torch.ones(LARGE)
        if world.rank == 3:
            once_blocked(group, os.kill, os.getpid(), signal.SIGINT)
            with pytest.raises(KeyboardInterrupt):
                getattr(group, call)(x)
        else:
            with pytest.raises(cb.PeerError, match=rf"rank 3 .*{call}"):
                group.recv(x)
        world.barrier()

    values(processes(rank, 4))


def test_abort_wakes_a_blocked_thread_and_is_named_on_both_hosts(processes):
    calls = [
        lambda group: group.barrier(),
        lambda group: group.all_reduce(torch.ones(LARGE)),
        lambda group: group.recv(torch.ones(1), 0),
        lambda group: group.recv(torch.ones(1), 2),
        lambda group: group.recv(torch.ones(1)),
    ]

    def rank():
        world = join(TWO_AND_TWO)
        for call in calls:
            group = world.new_group()
            if world.rank == 3:
                once_blocked(group, group.abort)
            with pytest.raises(cb.CommError, match="rank 3 called abort"):
                call(group) if world.rank == 3 else group.recv(torch.ones(1), 3)

    values(processes(rank, 4))


def test_a_rank_that_left_fails_only_the_receives_that_need_it(processes):
    def rank():
        world = join(INTERLEAVED)
        group, x = world.new_group(), torch.tensor([world.rank])
        if world.rank == 2:
            group.destroy_process_group()
        world.barrier()
        if world.rank == 1:
            time.sleep(0.1)  # so that the receive finds its neighbour gone
            group.send(x, 0)
            group.destroy_process_group()
        elif world.rank == 0:
            assert (group.recv(x), x.item()) == (1, 1)
            with pytest.raises(cb.PeerError, match="rank 1, rank 2"):
                group.recv(x)
        world.barrier()

    values(processes(rank, 3))


@on_both_engines
def test_a_busy_rank_is_not_blamed_for_a_death(processes, spec):
    def lose_rank_1():
        world = join([[0, 1, 2], [3]], spec)
        world.barrier()
        if world.rank == 1:
            os._exit(1)
        if world.rank == 2:
            time.sleep(2)
        world.all_reduce(torch.ones(4))

    outcomes = processes(lose_rank_1, 4)
    for rank in (0, 2, 3):
        assert isinstance(outcomes[rank].error, cb.PeerError), outcomes[rank].traceback
        assert outcomes[rank].error.ranks == (1,)


@on_both_engines
def test_the_survivors_can_shrink(processes, spec):
    def survive():
        world = join(TWO_AND_TWO, spec)
        world.barrier()
        if world.rank == 2:
            os._exit(1)
        with pytest.raises(cb.PeerError, match="rank 2"):
            world.barrier()
        total = torch.tensor([world.rank])
        world.shrink().all_reduce(total)
        return total.item()

    outcomes = processes(survive, 4)
    assert values([*outcomes[:2], outcomes[3]]) == [4] * 3


def test_a_new_process_can_join(processes):
    def process():
        pretend(TWO_AND_TWO)
        if (rank := int(os.environ["RANK"])) == 3:
            world = cb.join(timeout=30)
        else:
            cb.init("hybrid", rank=rank, world_size=3)
            world = cb.grow(4)
        world.all_reduce(total := torch.ones(LARGE))
        return world.get_backend(), total.unique().item()

    assert values(processes(process, 4)) == [("hybrid", 4)] * 4


def test_status_shows_the_users_call_and_the_absent_rank(processes):
    def waits():
        with contextlib.redirect_stdout(io.StringIO()) as output:
            main(["status", str(os.getppid()), "--json"])
        ranks = [rank for job in json.loads(output.getvalue())["jobs"] for rank in job["ranks"]]
        return [[(wait["call"], wait["waits_for"]) for wait in rank["waits"]] for rank in ranks]

    def rank():
        world = join(TWO_AND_TWO, timeout=60)
        if world.rank == 3:
            waiting = [(f"all_reduce(SUM, float32, {LARGE} elements)", [3])]
            assert poll(lambda: waits() == [waiting] * 3 + [[]], 20), waits()
        world.all_reduce(torch.ones(LARGE))

    values(processes(rank, 4))


def test_a_forked_child_leaves_the_group_alone(processes):
    def rank():
        world, x = join(INTERLEAVED), torch.ones(LARGE)
        world.all_reduce(x)
        if not (child := os.fork()):
            with contextlib.suppress(cb.CommError):
                world.barrier()
                os._exit(1)
            os._exit(0)
        status = os.waitpid(child, 0)[1]
        world.all_reduce(x)
        return status, x.unique().item()

    assert values(processes(rank, 3)) == [(0, 9)] * 3


def test_options_that_make_no_sense_are_refused(processes):
    def rank():
        world = join([[0], [1]])
        with pytest.raises(cb.ConfigError, match="Did you mean 'gloo'"):
            world.new_group(backend="hybrid(inter=glooo)")
        with pytest.raises(cb.ConfigError, match=r"'reproducible' .* differs"):
            world.new_group(backend=f"hybrid(reproducible={world.rank == 0})")

    values(processes(rank, 2))
