"""A script that ends a job of two ranks in each way, on each backend, and saves what came of it.

Usage: endings.py FOLDER WAY:CONFIG...  An empty config is torch's own Gloo. The ranks are forks
that go through the interpreter's whole shutdown, so that all of them share one import of torch.
"""

import functools
import gc
import json
import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing

from commbackend._base.store import poll

OWN_ERROR = "the batch is corrupt"
#: How long the ranks may take to exit once rank 1 begins to end. The group's timeout is far longer.
PATIENCE_SECONDS = 40
#: Longer than a failing rank may wait for its pending calls.
LATE_SECONDS = 7
START_SECONDS = 60


def fail():
    raise ValueError(OWN_ERROR)


# Each of these is rank 1's program. `train(end)` calls `end` while an all-reduce is pending.


def plainly(train, end):
    train(end)


def through_finally(train, end):
    try:
        train(end)
    finally:
        dist.destroy_process_group()


def work(_index, train, end):
    train(end)


def in_a_spawned_worker(train, end):
    torch.multiprocessing.spawn(work, (train, end))


def in_a_forked_worker(train, end):
    torch.multiprocessing.start_processes(work, (train, end), start_method="fork")


def raising(number):
    return functools.partial(signal.raise_signal, number)


def succeed():
    pass


#: By name: rank 1's program, how it ends, its exit status, and what it should write to stderr.
FAILURES = {
    "an exception": (plainly, fail, 1, OWN_ERROR),
    "an exception through finally": (through_finally, fail, 1, OWN_ERROR),
    "an exception in a spawned worker": (in_a_spawned_worker, fail, 1, OWN_ERROR),
    "an exception in a forked worker": (in_a_forked_worker, fail, 1, OWN_ERROR),
    "sys.exit with a text": (plainly, functools.partial(sys.exit, OWN_ERROR), 1, OWN_ERROR),
    "SIGINT": (plainly, raising(signal.SIGINT), -signal.SIGINT, "KeyboardInterrupt"),
    "SIGTERM": (plainly, raising(signal.SIGTERM), -signal.SIGTERM, ""),
    "SIGKILL": (plainly, raising(signal.SIGKILL), -signal.SIGKILL, ""),
}
#: In these, rank 1 is healthy, and rank 0 only comes late to the all-reduce.
SUCCESSES = {
    "a return": (plainly, succeed),
    "a return through finally": (through_finally, succeed),
    "a return from a forked worker": (in_a_forked_worker, succeed),
    "sys.exit with status 0": (plainly, functools.partial(sys.exit, 0)),
}


def join(folder, config, rank):
    os.environ["COMMBACKEND"] = config
    store = dist.FileStore(str(folder / "store"), 2)
    backend = "commbackend" if config else "gloo"
    dist.init_process_group(backend, None, timedelta(minutes=5), 2, rank, store)
    dist.all_reduce(torch.ones(4))


def train_until(folder, config, end):
    join(folder, config, rank=1)
    _pending = dist.all_reduce(torch.ones(4), async_op=True)
    (folder / "ending").touch()
    end()


def become_rank(folder, way, config, rank):
    os.setpgid(0, 0)  # so that its workers can be killed with it
    os.dup2(os.open(folder / f"stderr of {rank}", os.O_WRONLY | os.O_CREAT), 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if rank == 1:
        program, end, *_ = (FAILURES | SUCCESSES)[way]
        program(functools.partial(train_until, folder, config), end)
    elif way in FAILURES:
        join(folder, config, rank)
        dist.recv(torch.zeros(4), 1)
    else:
        join(folder, config, rank)
        time.sleep(LATE_SECONDS)
        dist.all_reduce(total := torch.ones(4))
        assert total.tolist() == [2] * 4
    sys.exit()


def run_job(folder, way, config):
    """Saves each rank's exit status, or null if it had to be killed."""
    pids = [os.fork() or become_rank(folder, way, config, rank) for rank in range(2)]
    statuses = {}

    def all_ended():
        for pid in set(pids) - set(statuses):
            if (waited := os.waitpid(pid, os.WNOHANG))[0]:
                statuses[pid] = os.waitstatus_to_exitcode(waited[1])
        return len(statuses) == len(pids)

    poll(lambda: all_ended() or (folder / "ending").exists(), START_SECONDS)
    poll(all_ended, PATIENCE_SECONDS)
    for pid in set(pids) - set(statuses):
        os.killpg(pid, signal.SIGKILL)
    (folder / "statuses").write_text(json.dumps([statuses.get(pid) for pid in pids]))


def main(root, *cases):
    gc.freeze()  # or each rank's last collection would copy all of torch's objects
    for case in cases:
        (folder := Path(root, case)).mkdir()
        if not os.fork():
            run_job(folder, *case.split(":"))
            os._exit(0)
        # From here on a job mostly waits, so the next one may start beside it.
        poll((folder / "ending").exists, START_SECONDS)
    for _ in cases:
        os.wait()


if __name__ == "__main__":
    main(*sys.argv[1:])
