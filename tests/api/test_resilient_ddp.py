"""`ResilientDDP` ends with the weights of an undisturbed run, wherever its ranks die.

The ranks are forked from a process that has loaded DDP, and that keeps the roster as a launcher
does. So a replacement takes milliseconds. tests/cli has the real launcher.
"""

import collections
import multiprocessing
import multiprocessing.connection
import os
import random
import signal
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import commbackend as cb
from commbackend._setup import replacement, tcp_store

SIZE = 3


def train(backend, steps, kills, save_every):
    """A process dies at the moment that `kills` has under its (rank, restart count)."""
    cb.init(backend, timeout=60)
    rank, seen = cb.get_rank(), collections.Counter()
    fatal = kills.get((rank, int(os.environ["TORCHELASTIC_RESTART_COUNT"])))

    def reach(moment):
        seen[moment] += 1
        if fatal == (moment, seen[moment]):
            os.kill(os.getpid(), signal.SIGKILL)

    def wrap(module):
        reach("wrap")
        return DistributedDataParallel(module, bucket_cap_mb=1e-4)

    reach("joined")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1)).double()
    torch.manual_seed(rank)
    random.seed(rank)
    model[0].weight.register_hook(lambda gradient: reach("backward"))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler, own = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.9), {"draws": []}
    ddp = cb.ResilientDDP(model, optimizer, scheduler, own, wrap=wrap, save_every=save_every)
    for step in ddp.steps(steps):
        with ddp.attempt():
            own["draws"].append((step, random.random()))
            with ddp.no_sync():
                ddp(torch.randn(5, 4).double()).square().mean().backward()
            (loss := ddp(torch.randn(5, 4).double()).square().mean()).backward()
            optimizer.step()
            reach("applied")
            dist.all_reduce(loss.detach())  # the others fail here, with the step half done
            optimizer.zero_grad()
            scheduler.step()
            reach("done")
            time.sleep(kills.get("pause", 0))
    return model.state_dict(), own, scheduler.get_last_lr()


def run_job(folder, backend, steps, kills, save_every=1, random_kills=0):
    """Each rank's result, and how many processes were replaced."""
    listener = tcp_store.listen_on_loopback()
    os.environ.update(MASTER_PORT=str(listener.getsockname()[1]), WORLD_SIZE=str(SIZE))
    os.environ[replacement.VARIABLE] = "1"
    roster = replacement.Roster(tcp_store.serve_on(listener))
    running, starts, dice = {}, collections.Counter(), random.Random(0)

    def rank_process(rank):
        os.environ.update(RANK=str(rank), TORCHELASTIC_RESTART_COUNT=str(starts[rank]))
        torch.save(train(backend, steps, kills, save_every), folder / f"{rank}.pt")

    def start(rank, state):
        roster.set_state(rank, state)
        running[rank] = multiprocessing.get_context("fork").Process(
            target=rank_process, args=[rank]
        )
        running[rank].start()
        starts[rank] += 1

    for rank in range(SIZE):
        start(rank, replacement.RUNNING)
    while running:
        sentinels = [process.sentinel for process in running.values()]
        ended = multiprocessing.connection.wait(sentinels, dice.uniform(0.01, 0.4))
        if not ended and random_kills and roster.has_world():
            random_kills -= 1
            running[dice.choice([0, 2])].kill()  # rank 1 keeps the state
        for rank in [rank for rank, process in running.items() if process.sentinel in ended]:
            (process := running.pop(rank)).join()
            assert process.exitcode in (0, -signal.SIGKILL), f"rank {rank} failed"
            if process.exitcode:
                start(rank, "vacant")
    return [torch.load(folder / f"{rank}.pt") for rank in range(SIZE)], starts.total() - SIZE


def compare(processes, folder, backend, steps, jobs):
    def supervise():
        import torch._dynamo  # noqa: F401

        expected, _ = run_job(folder, backend, steps, {})
        return expected, [run_job(folder, backend, steps, **job) for job in jobs]

    (outcome,) = processes(supervise, 1, timeout=280, env={"TORCH_CPP_LOG_LEVEL": "ERROR"})
    assert outcome.returned, outcome.traceback or outcome.stacks
    expected, results = outcome.value
    for result, _ in results:
        # Gloo's order of addition depends on DDP's buckets, which a new DDP lays out anew.
        torch.testing.assert_close(result, expected, rtol=0, atol=0 if backend == "shm" else 1e-12)
    return [replaced for _, replaced in results]


KILLS = {
    (0, 0): ("joined", 1),  # before anything has been saved
    (1, 0): ("backward", 4),
    (1, 1): ("joined", 1),  # its replacement too, before it has the state
    (2, 0): ("wrap", 2),  # and then a survivor, in that same recovery
    (0, 1): ("applied", 5),
    (1, 2): ("done", 6),
}


@pytest.mark.programs
def test_deaths_in_each_part_of_a_step_and_of_a_recovery(processes, tmp_path):
    jobs = [{"kills": KILLS}, {"kills": {(0, 0): ("done", 10)}, "save_every": 4}]
    assert compare(processes, tmp_path, "shm", 10, jobs) == [len(KILLS), 1]


@pytest.mark.slow
def test_the_same_on_gloo(processes, tmp_path):
    assert compare(processes, tmp_path, "gloo", 10, [{"kills": KILLS}]) == [len(KILLS)]


@pytest.mark.slow
def test_kills_at_random_moments(processes, tmp_path):
    jobs = [{"kills": {"pause": 0.05}, "random_kills": 30}]
    assert compare(processes, tmp_path, "shm", 300, jobs)[0] >= 25


def test_mistakes_are_named():
    model = nn.Linear(1, 1)
    with pytest.raises(TypeError, match="unlike int"):
        cb.ResilientDDP(model, {}, 3)
    with pytest.raises(ValueError, match="at least 1"):
        cb.ResilientDDP(model, {}, save_every=0)
    ddp = cb.ResilientDDP(model, {}, wrap=lambda module: module)
    with pytest.raises(RuntimeError, match="only inside"):
        ddp(torch.ones(1))
    assert [*ddp.steps(4, start=2)] == [2, 3]
    with pytest.raises(RuntimeError, match="runs once"):
        ddp.steps(4)
    with pytest.raises(cb.PeerError), ddp.attempt():  # with no launcher, no replacement would come
        raise cb.PeerError("rank 1 died", [1])
