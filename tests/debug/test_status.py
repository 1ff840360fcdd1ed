"""`commbackend status`, run by one rank of a job whose other ranks are stuck."""

import contextlib
import io
import json
import logging
import os
import pdb
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import commbackend as cb
from commbackend._cli import main
from commbackend._debug import reporter
from commbackend._group import liveness
from commbackend._status import sources
from commbackend._status.display import as_text
from commbackend._status.finding import Job
from commbackend._status.report import Group, Report, Wait, ranks_in, spans

COMMAND = Path(sys.executable).with_name("commbackend")
ODD_NAME = "a\x1b[2J\nb"


def status(*flags):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        main(["status", str(os.getppid()), *flags])
    return output.getvalue()


def once(is_ready, *flags):
    """The job, as soon as it looks like this."""
    deadline = time.monotonic() + 30
    while not any(map(is_ready, jobs := json.loads(status("--json", *flags))["jobs"])):
        assert time.monotonic() < deadline, jobs
        time.sleep(0.1)
    return jobs[0]


def waits(job):
    return [[(w["call"], w["group"], w["waits_for"]) for w in r["waits"]] for r in job["ranks"]]


def on_a_thread(function):
    thread = threading.Thread(target=function, daemon=True)
    thread.start()
    return thread


def ddp_with_a_sleeper(spec):
    os.environ["COMMBACKEND"] = spec
    dist.init_process_group("commbackend")
    model, seen = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2)), []

    def look():
        once(lambda job: sum(map(len, waits(job))) == 3 and "holding up ranks" in job["finding"])
        seen.append(once(lambda job: "0-1,3" in job["finding"]))
        profiled = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
        command = [COMMAND, "status", str(os.getpid())]
        seen.append(subprocess.run(command, env=profiled, capture_output=True, text=True))

    if dist.get_rank() == 2:
        on_a_thread(look).join()  # the line of the sleeper
    model(torch.ones(2)).sum().backward()
    return seen


@pytest.mark.programs
def test_it_names_a_sleeping_rank_and_its_line(processes, backend):
    outcomes = processes(ddp_with_a_sleeper, 4, backend)
    assert all(outcome.returned for outcome in outcomes), [o.traceback for o in outcomes]
    job, printed = outcomes[2].value
    lines = Path(__file__).read_text().splitlines()
    line = next(number for number, text in enumerate(lines, 1) if text.endswith("the sleeper"))
    sentence = f"Rank 2 is holding up ranks 0-1,3: it is at {__file__}:{line}."
    assert (job["culprits"], job["finding"]) == ([2], sentence)
    held = [("all_reduce(SUM, float32, 6 elements)", "world", [2])]
    assert waits(job) == [held, held, [], held]
    assert job["ranks"][0]["groups"] == [{"name": "world", "backend": backend, "size": 4}]
    assert printed.stdout.splitlines()[-1] == sentence
    assert "torch" not in printed.stderr


def wait_in_other_ways(world):
    pair, seen = world.new_group(group_desc=ODD_NAME), {}

    def look_at(name, is_ready, then=lambda: None):
        def look():
            try:
                seen[name] = once(is_ready), status()
            finally:
                then()

        return on_a_thread(look)

    if world.rank == 0:
        world.recv(torch.ones(1), 1)
        world.new_group([1, 0], sort_ranks=False)
        with pytest.raises(cb.PeerError):
            pair.barrier()
        world.barrier()
    else:
        look_at("recv", lambda job: job["culprits"]).join()
        world.send(torch.ones(1), 0)
        look_at("set-up", lambda job: "set-up" in str(waits(job)) and job["culprits"]).join()
        world.new_group([1, 0], sort_ranks=False)
        look_at("circle", lambda job: len(job["culprits"]) == 2, pair.abort)
        world.barrier()
        look_at("failed", lambda job: "has failed" in job["finding"]).join()
    world.store.wait(["done"]) if world.rank == 0 else world.store.set("done", "")
    return seen


def test_receives_set_up_deadlocks_and_failures(ranks, backend):
    seen = ranks(wait_in_other_ways, 2, backend)[1]
    (((call, *rest),), nothing) = waits(seen["recv"][0])
    assert (call.startswith("recv(float32, 1 elements"), rest, nothing) == (
        True,
        ["world", [1]],
        [],
    )
    assert waits(seen["set-up"][0])[0] == [("set-up of group '[1, 0]'", None, [1])]
    job, text = seen["circle"]
    assert waits(job) == [[("barrier()", ODD_NAME, [1])], [("barrier()", "world", [0])]]
    assert job["finding"].startswith("Ranks 0-1 wait for each other: rank 0 in barrier() on group")
    assert "\x1b" not in text
    assert seen["failed"][0]["culprits"] == [1]


def stop_and_then_kill():
    world = cb.init("shm")
    world.all_gather_object(pids := [None] * 3, os.getpid())
    if world.rank == 0:
        world.barrier()
    elif world.rank == 1:
        if os.fork() == 0:  # as a data loader does
            time.sleep(60)
        time.sleep(60)
    once(lambda job: waits(job)[0])
    os.kill(pids[1], signal.SIGSTOP)
    world.barrier(async_op=True)
    stopped = once(lambda job: "holding up ranks 0,2" in job["finding"])
    os.kill(pids[1], signal.SIGKILL)
    return stopped, once(lambda job: job["ranks"][1]["state"] == "gone" and job["culprits"])


def test_a_stopped_rank_and_a_dead_one(processes):
    outcome = processes(stop_and_then_kill, 3, wait_for=[2])[2]
    assert outcome.returned, outcome.traceback
    stopped, dead = outcome.value
    assert f"it is stopped, and was last seen at {__file__}:" in stopped["finding"]
    assert 1 in dead["culprits"]


def on_two_hosts():
    rank = int(os.environ["RANK"])
    liveness._describe = lambda pid: (f"host {rank}", pid)
    on_this_host = sources.on_this_host
    sources.on_this_host = lambda pids: on_this_host({os.getpid()} & set(pids))
    reporter._LOG_SECONDS, logged = 3, []
    logging.getLogger("commbackend").addFilter(lambda record: logged.append(record.getMessage()))
    world = cb.init("gloo")
    if rank == 0:
        on_a_thread(lambda: until(lambda: logged, world.store))
        world.barrier()
        return logged
    store = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
    alone = once(bool)
    both = once(lambda job: job["culprits"], "--store", store)
    while not world.store.check(["logged"]):
        time.sleep(0.05)
    world.barrier()
    return alone, both, logged


def until(is_done, store):
    while not is_done():
        time.sleep(0.05)
    store.set("logged", "")


def test_other_hosts_are_seen_through_the_store_and_a_long_wait_is_logged(processes):
    first, second = processes(on_two_hosts, 2)
    assert first.returned, first.traceback
    assert second.returned, second.traceback
    alone, both, logged = second.value
    assert [rank["state"] for rank in alone["ranks"]] == ["unseen", "running"]
    assert (both["culprits"], waits(both)[0], logged) == ([1], [("barrier()", "world", [1])], [])
    (message,) = first.value
    assert f"s. Rank 1 is holding up rank 0: it is at {__file__}:" in message


def interrupt_a_hung_job():
    logged, world = [], cb.init("shm")
    logging.getLogger("commbackend").addFilter(lambda record: logged.append(record.getMessage()))
    world.all_gather_object(pids := [None] * 2, os.getpid())
    if world.rank == 1:
        once(lambda job: any(wait["seconds"] > 1.6 for wait in job["ranks"][0]["waits"]))
        return os.kill(pids[0], signal.SIGINT), world.store.wait(["done"])
    try:
        world.barrier()
    except KeyboardInterrupt:
        world.store.set("done", "")
        cb.destroy_process_group()
    return logged


def test_ctrl_c_logs_the_finding(processes):
    (message,) = processes(interrupt_a_hung_job, 2)[0].value
    assert message.startswith("rank 0 was interrupted in a wait. Rank 1 is holding up rank 0: it")


def train_with_a_slow_rank(world):
    """Sleeping stands for the work, so that the ranks need no cores of their own."""
    found = torch.zeros(1)
    if world.rank == 0:
        seen = []
        looker = on_a_thread(lambda: seen.append(once(lambda job: "Rank 2 is a" in job["finding"])))
    while not found:
        time.sleep(0.12 if world.rank == 2 else 0.1)
        found += world.rank == 0 and not looker.is_alive()
        world.all_reduce(found)
    return world.rank == 0 and seen


@pytest.mark.programs
def test_it_names_a_rank_that_is_a_fifth_slower(ranks, backend):
    (job,) = ranks(train_with_a_slow_rank, 4, backend)[0]
    sentence = r"Rank 2 is a straggler: the others wait for it for \d+% of the time\."
    assert (job["culprits"], bool(re.fullmatch(sentence, job["finding"]))) == ([2], True)


def sit_in_pdb(world):
    if world.rank == 0:
        world.all_gather_object([None] * 2, None)
        return None

    class Keyboard:
        def readline(self):
            on_a_thread(lambda: seen.append(once(lambda job: job["culprits"]))).join()
            return "continue\n"

    seen = []
    debugger = pdb.Pdb(stdin=Keyboard(), stdout=io.StringIO(), nosigint=True, readrc=False)
    debugger.set_trace()  # the breakpoint
    world.all_gather_object([None] * 2, None)
    return seen[0]


def test_a_rank_that_sits_in_pdb(ranks):
    job = ranks(sit_in_pdb, 2, "shm")[1]
    assert (job["culprits"], job["ranks"][1]["debugger"]) == ([1], True)
    file, line = re.search(r"is held by a debugger at (.*):(\d+)\.$", job["finding"]).groups()
    nearby = Path(__file__).read_text().splitlines()[int(line) - 2 : int(line)]
    assert (file, any(text.endswith("# the breakpoint") for text in nearby)) == (__file__, True)


def sighting(rank, calls, waits=(), idle=5.0, in_library=True, waited=()):
    group = Group("id", "world", "nccl", "0-2", calls, None, [], waited=[*waited])
    place = "job", rank, "0-2", "0-2", "host", 1, "train.py", 0.0
    report = Report(*place, idle, f"train.py:{rank}", in_library, [group], [*waits])
    assert Report.decode(report.encode()) == report
    assert Report.decode(report.encode()[:-5]) is None
    return sources.Sighting("running", report)


def test_a_rank_that_lags_because_it_waits_in_another_group_is_not_named():
    def member(rank, **calls):
        groups = [Group(name, name, "nccl", "0-2", n, None, [], True) for name, n in calls.items()]
        return sources.Sighting("running", sighting(rank, 0).report._replace(groups=groups))

    job = Job([member(0, dp=5), member(1, dp=4, tp=3), member(2, tp=2)])
    assert job.finding().culprits == [2]


def waiting(awaited=None):
    return [Wait("barrier()", "id", 9.0, awaited)]


@pytest.mark.parametrize(
    ("sightings", "sentence"),
    [
        ([sighting(r, r, idle=0) for r in range(3)], "No rank is held up."),
        (
            [sighting(r, 8, waited=[0.02 if r == 1 else 0.19] * 3) for r in range(3)],
            "Rank 1 is a straggler: the others wait for it for 17% of the time.",
        ),
        (  # one checkpoint makes no straggler
            [sighting(r, 8, waited=[0, 0.9 * bool(r), 0]) for r in range(3)],
            "No rank is held up.",
        ),
        ([sighting(r, 8, waited=[0.5] * 3) for r in range(3)], "No rank is held up."),
        (
            [sighting(0, 8), sighting(1, 7), sighting(2, 8)],
            "Rank 1 has yet to make call 8 on group 'world': it is at train.py:1.",
        ),
        (
            [sighting(0, 8, waiting([1])), sighting(1, 8, waiting([2])), sighting(2, 8)],
            "Rank 2 is holding up ranks 0-1: it is at train.py:2.",
        ),
        (
            [sighting(0, 8, waiting()), sighting(1, 7), sighting(2, 9)],
            "Rank 1 is holding up rank 0: it is at train.py:1.",
        ),
        (
            [sighting(0, 8, waiting([1])), sighting(1, 8, waiting([0]), in_library=False)],
            "Rank 1 is holding up rank 0: it is at train.py:1.",
        ),
        (
            [sighting(r, 8, waiting()) for r in range(3)],
            "No rank is absent from barrier() on group 'world' at train.py:0, so the transport is "
            "slow or stuck.",
        ),
        ([sighting(0, 8), sighting(2, 8)], "No rank is waiting, but rank 1 has died or left."),
    ],
)
def test_findings(sightings, sentence):
    assert as_text(Job(sightings)).splitlines()[-1] == sentence


def test_spans():
    assert spans([8, 0, 1, 2, 3, 10, 11]) == "0-3,8,10-11"
    assert ranks_in("0-3,8,10-11") == [0, 1, 2, 3, 8, 10, 11]


def test_no_job_and_bad_stores(capsys, tmp_path):
    assert main(["status", "99999999", "--json"]) == 1
    empty = {"format": "commbackend-status", "version": 1, "jobs": []}
    assert json.loads(capsys.readouterr().out) == empty
    assert main(["status", "--store", "localhost"]) == 2
    assert "neither HOST:PORT nor file://PATH" in capsys.readouterr().err
    assert main(["status", "--store", f"file://{tmp_path}/none"]) == 1
    assert list(tmp_path.iterdir()) == []
