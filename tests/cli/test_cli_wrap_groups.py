"""Which groups `--wrap` reaches, and what `status` says of them. The ranks start in that mode."""

import contextlib
import io
import json
import logging.handlers
import os
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from bound_device import DEVICE, as_with_a_gpu

import commbackend as cb
from commbackend._cli import main
from commbackend._hook import takeover


@pytest.fixture
def wrapped(processes):
    def run(body, size):
        def rank():
            takeover.install()
            return body()

        outcomes = processes(rank, size, env={"COMMBACKEND_RUN": "wrap"}, stop_on_failure=True)
        assert all(o.returned for o in outcomes), "".join(o.traceback for o in outcomes)
        return [outcome.value for outcome in outcomes]

    return run


def sums(group):
    """Of ones, with the switch off and then on."""
    off, on = torch.ones(1), torch.ones(1)
    with cb.comm_off("all_reduce"):
        work = dist.all_reduce(off, group=group, async_op=True)
        assert work.is_completed()
        work.wait()
    dist.all_reduce(on, group=group)
    return off.item(), on.item()


def test_a_switch_reaches_a_group_however_it_was_made(wrapped):
    def rank():
        from torch.distributed import split_group  # by name, as DeviceMesh imports it

        with as_with_a_gpu():
            dist.init_process_group("gloo", device_id=DEVICE)
            groups = {"world": dist.group.WORLD, "new": dist.new_group()}
            groups["split"] = split_group(split_ranks=[[0, 1], [2, 3]])
            mesh = dist.init_device_mesh("cpu", (2, 2))
        groups |= {f"mesh {dim}": mesh.get_group(dim) for dim in (0, 1)}
        # Before torch 2.14, `batch_isend_irecv` groups its calls only on this very class.
        assert {type(group) for group in groups.values()} == {dist.ProcessGroup}
        seen = {name: sums(group) for name, group in groups.items()}
        dist.destroy_process_group()
        return seen

    expected = {"world": (1, 4), "new": (1, 4), "split": (1, 2), "mesh 0": (1, 2), "mesh 1": (1, 2)}
    assert wrapped(rank, 4) == [expected] * 4


@pytest.mark.skipif(not hasattr(dist, "shrink_group"), reason="this torch cannot shrink a group")
def test_a_switch_reaches_a_shrunk_world_and_its_subgroups(wrapped):
    def shrink(gloo, excluded, *flags_and_options):  # of torch's backends, only NCCL has its own
        store = dist.PrefixStore("shrunk", dist.group.WORLD.get_group_store())
        return dist.ProcessGroupGloo(store, gloo.rank(), gloo.size() - len(excluded))

    def rank():
        dist.init_process_group("gloo")
        dist.barrier()
        if dist.get_rank() == 2:
            return None
        gloo = dist.ProcessGroupGloo
        with mock.patch.multiple(gloo, create=True, supports_shrinking=True, shrink=shrink):
            world = dist.shrink_group([2])
        return sums(world), sums(dist.new_group([0, 1]))

    assert wrapped(rank, 3)[:2] == [((1, 2), (1, 2))] * 2


def test_a_group_that_was_built_by_hand_is_named_as_missed(wrapped):
    def rank():
        logging.getLogger("commbackend").addHandler(log := logging.handlers.BufferingHandler(9))
        dist.init_process_group("gloo")
        store, kind = dist.HashStore(), dist.ProcessGroup.BackendType.GLOO
        group = dist.ProcessGroup(store, 0, 1)
        group._set_default_backend(kind)
        group._register_backend(torch.device("cpu"), kind, dist.ProcessGroupGloo(store, 0, 1))
        with cb.comm_off("all_reduce"):
            for _ in range(2):
                group.allreduce([torch.ones(1)]).wait()
        return [record.getMessage() for record in log.buffer]

    ((message,),) = wrapped(rank, 1)
    assert "--wrap cannot reach a group of 1 on gloo" in message


def status_once(words):
    """The job, as soon as its finding has these words."""
    deadline = time.monotonic() + 30
    while True:
        with contextlib.redirect_stdout(io.StringIO()) as output:
            main(["status", str(os.getppid()), "--json"])
        for job in json.loads(output.getvalue())["jobs"]:
            assert job["finding"] != "No rank is held up."
            if words in job["finding"] and all(rank["groups"] for rank in job["ranks"]):
                return job
        assert time.monotonic() < deadline, output.getvalue()
        time.sleep(0.1)


def test_status_names_the_late_rank_and_the_jobs_own_backend(wrapped):
    def rank():
        dist.init_process_group("gloo")
        tensor, is_late, jobs = torch.ones(1), dist.get_rank() == 1, []

        def look(words):
            if is_late:
                thread = threading.Thread(target=lambda: jobs.append(status_once(words)))
                thread.start()
                thread.join()

        look("Rank 1 is holding up rank 0")
        dist.all_reduce(tensor)
        look("Rank 1 has yet to make call")
        dist.all_reduce(tensor, async_op=True).wait()
        look("cannot always be seen")
        dist.send(tensor, 0) if is_late else dist.irecv(tensor, 1).wait()
        look("Rank 1 is holding up rank 0")
        dist.send(tensor, 0) if is_late else dist.recv(tensor, 1)
        dist.barrier()
        return jobs

    jobs = wrapped(rank, 2)[1]
    assert [job["culprits"] for job in jobs] == [[1], [1], [], [1]]
    calls = [[wait["call"] for wait in job["ranks"][0]["waits"]] for job in jobs]
    assert calls == [["all_reduce"], [], [], ["recv"]]
    assert {group["backend"] for group in jobs[0]["ranks"][0]["groups"]} == {"gloo"}
