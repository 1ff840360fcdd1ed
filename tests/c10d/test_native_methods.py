"""On shm, a plain call through torch.distributed runs none of the framework's Python."""

import gc
import sys
import warnings
import weakref
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from scenarios import Scenarios, check

import commbackend as cb

scenario = Scenarios()


def our_functions_in(call):
    names, package = [], str(Path(cb.__file__).parent)

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(package):
            names.append(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        call()
    finally:
        sys.setprofile(None)
    return set(names) - {"wait", "pin"}


@scenario
def every_form():
    rank, whole, other, part = dist.get_rank(), torch.ones(4), torch.ones(4), torch.ones(2)
    rows, at_root = [*whole.chunk(2)], [*whole.chunk(2)] if dist.get_rank() == 1 else None
    calls = {
        dist.all_reduce: [whole[0]],
        dist.reduce: [whole, 1],
        dist.broadcast: [whole, 1],
        dist.all_gather: [rows, part],
        dist.all_gather_into_tensor: [whole, part],
        dist.reduce_scatter: [part, rows],
        dist.reduce_scatter_tensor: [part, whole],
        dist.gather: [part, at_root, 1],
        dist.scatter: [part, at_root, 1],
        dist.all_to_all: [[*other.chunk(2)], rows],
        dist.all_to_all_single: [other, whole, [2, 2], [2, 2]],
        dist.barrier: [],
    }
    for function, arguments in calls.items():

        def both_ways(function=function, arguments=arguments):
            function(*arguments)
            function(*arguments, async_op=True).wait()

        assert not our_functions_in(both_ways), function
    assert not our_functions_in(lambda: (dist.send if rank else dist.recv)(whole, 1 - rank))


@scenario
def each_reduce_op_is_read():
    results = {"SUM": 16, "AVG": 8, "PRODUCT": 60, "MIN": 6, "MAX": 10}
    for name, result in (results | {"BAND": 2, "BOR": 14, "BXOR": 12}).items():
        x = torch.tensor([6 + 4 * dist.get_rank()])
        assert not our_functions_in(
            lambda x=x, n=name: dist.all_reduce(x, getattr(dist.ReduceOp, n))
        )
        assert x == result, name


@scenario
def what_asks_for_more_is_passed_on():
    x, options = torch.ones(2), dist.AllreduceOptions()
    options.timeout = timedelta(seconds=30)
    assert our_functions_in(lambda: dist.group.WORLD.allreduce([x], options).wait())
    with torch.profiler.profile():
        assert our_functions_in(lambda: dist.all_reduce(x))
    assert x.tolist() == [4, 4]


@scenario
def a_switch_spares_objects_and_skips_the_rest_natively():
    x, objects = torch.ones(2), [dist.get_rank()]
    with warnings.catch_warnings(record=True), cb.comm_off("broadcast"):
        dist.broadcast(x, 0)
        assert not our_functions_in(lambda: dist.broadcast(x.add_(dist.get_rank()), 0))
        dist.broadcast_object_list(objects, 1)
    assert (x[0], objects) == (1 + dist.get_rank(), [1])


@scenario
def an_async_call_that_is_off_ends_at_once_unless_a_live_one_is_ahead():
    rank, works = dist.get_rank(), []
    own, gathered = torch.full((2,), rank + 1.0), torch.zeros(4)

    def gather():
        works.append(dist.all_gather_into_tensor(gathered, own, async_op=True))

    with warnings.catch_warnings(record=True), cb.comm_off("all_gather"):
        dist.all_gather_into_tensor(gathered.clone(), own)
        assert not our_functions_in(gather)
        assert works[0].is_completed()
        assert works[0].get_future().wait()[0].tolist() == [rank + 1] * 4

        if rank:  # it comes to the live call only once its peer is past the skipped one
            dist.recv(torch.ones(1), 0)
        dist.all_reduce(own, async_op=True)
        gather()
        if not rank:
            dist.send(torch.ones(1), 1)
        works[1].wait()
    assert gathered.tolist() == [3] * 4


@scenario
def a_handle_has_all_of_works_methods():
    work = dist.all_reduce(x := torch.ones(3), async_op=True)
    assert work.wait(timedelta(seconds=30))
    assert (work.is_completed(), work.exception()) == (True, None)
    assert work.get_future().wait()[0] is work.result()[0] is x


@scenario
def a_handle_that_has_gone_keeps_nothing():
    work = dist.all_reduce(x := torch.ones(3), async_op=True)
    work.note = work.result()
    references = [weakref.ref(work), weakref.ref(x)]
    del work, x
    assert [each() for each in references] == [None, None]
    work = dist.all_reduce(y := torch.ones(5), async_op=True)
    assert work.result()[0] is y
    work.circle, reference = work, weakref.ref(y)
    del work, y
    gc.collect()
    assert reference() is None


@scenario
def each_blocking_call_has_a_handle_of_its_own():
    options = dist.AllreduceOptions()
    options.asyncOp = False
    works = {dist.group.WORLD.allreduce([torch.ones(2)], options) for _ in range(3)}
    assert [work.wait() and work.is_completed() for work in works] == [True] * 3


@scenario
def a_group_goes_with_its_last_reference():
    gc.disable()
    group = weakref.ref(dist.new_group())
    dist.destroy_process_group(group())
    gc.enable()
    assert group() is None


@pytest.fixture(scope="module")
def tracebacks(processes):
    return scenario.run(processes, 2, COMMBACKEND="shm")


@pytest.mark.parametrize("name", scenario.functions)
def test_scenario(tracebacks, name):
    check(tracebacks[name])
