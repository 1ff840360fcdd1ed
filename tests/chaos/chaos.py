"""Random calls on groups from two threads, while a rank is killed, stopped or interrupted.

Each call must end with the right value or the right error, and the survivors must keep nothing of
the lost world. They go on to the next fault, each of which has a newly forked victim.
"""

import argparse
import collections
import ctypes
import faulthandler
import functools
import gc
import json
import logging
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist
from faults import BACKENDS, LONG_SECONDS, MOST_RANKS, Plan, live
from tqdm import tqdm

import commbackend as cb
from commbackend._base.store import poll
from commbackend.testing._launch import launch

HANG_SECONDS = 60
FAULTS_PER_JOB = 100
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def connect():
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    return dist.TCPStore(*address, timeout=timedelta(seconds=LONG_SECONDS))


def be_the_victim(plan, await_the_others):
    """In a child, whose exit status it returns."""
    if (child := os.fork()) == 0:
        try:
            signal.alarm(HANG_SECONDS - 1)
            live(plan, plan.victim, dist.PrefixStore(str(plan.seed), connect()))
            os._exit(0)
        finally:
            traceback.print_exc()
            os._exit(1)
    if plan.fault == "stop":
        await_the_others()
        os.kill(child, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def leftovers():
    """The threads, and the shared memory that is mapped or open."""
    gc.collect()
    names = [thread.name for thread in threading.enumerate()]
    for entry in (*Path("/proc/self/fd").iterdir(), *Path("/proc/self/task").iterdir()):
        try:
            names.append(os.readlink(entry) if entry.is_symlink() else (entry / "comm").read_text())
        except OSError:
            continue
    names += [line for line in Path("/proc/self/maps").read_text().splitlines() if "memfd" in line]
    return [name for name in names if "commbackend" in name or name.startswith(("shm-", "ucx-"))]


def run_seat(plans):
    """One of a job's processes: the first forks the victims. It returns its part of each fault."""
    prepare()
    seat, store, parts = int(os.environ["RANK"]), connect(), []
    for plan in plans:
        keys, part = [f"done/{plan.seed}/{each}" for each in range(MOST_RANKS)], None
        signal.alarm(HANG_SECONDS)
        try:
            if seat == 0:
                part = be_the_victim(plan, functools.partial(store.wait, keys[1:]))
            elif seat < plan.size:
                rank = (plan.victim + seat) % plan.size
                part = live(plan, rank, dist.PrefixStore(str(plan.seed), store))
                assert poll(lambda: not leftovers(), 10), leftovers()
        except BaseException as error:
            raise RuntimeError(f"seat {seat} in {plan}") from error
        signal.alarm(0)
        store.set(keys[seat], "")
        store.wait(keys)
        parts.append(part)
    return parts


def prepare():
    from commbackend_hybrid import _backend as hybrid

    hybrid.find_hosts = lambda g: [[*range(host, g.size, 2)] for host in range(min(g.size, 2))]
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    sys.unraisablehook = lambda _: None
    faulthandler.register(signal.SIGALRM, chain=True)
    # What each victim would load again, and the page faults of a heap that shrinks and grows.
    cb.init("hybrid", rank=0, world_size=1, store=dist.HashStore()).destroy_process_group()
    for threshold in (M_TRIM_THRESHOLD, M_MMAP_THRESHOLD):
        ctypes.CDLL(None).mallopt(threshold, 32 << 20)
    gc.freeze()


def judge(plan, parts):
    """What went wrong, or None."""
    if plan.fault == "interrupt" and parts[0] != 0:
        return "the victim hung or crashed"
    survivors = parts[1 : plan.size]
    if any(len(endings) != 2 for endings in survivors):
        return "a survivor's thread got a wrong value, or a foreign error"
    _, kinds, blamed, _ = zip(*(each for endings in survivors for each in endings), strict=True)
    allowed = {"PeerError", "CommTimeoutError"} if plan.may_time_out else {"PeerError"}
    if not allowed.issuperset(kinds) or not all(blamed):
        return "an error is of the wrong kind, or names no rank"
    # The others may name a rank that the victim held up, or one that gave up because of it.
    is_named = any(plan.victim in ranks for ranks in blamed)
    return None if is_named or plan.may_time_out else "the victim was not named"


def run_job(plans):
    """Prints each failure. It counts those, and by backend the results that were checked."""
    counts, files = collections.Counter(), set(Path("/dev/shm").iterdir())
    seeds = range(plans[0].seed, plans[-1].seed + 1)
    with tempfile.TemporaryDirectory() as folder:
        how = {"env": {"TMPDIR": folder}, "stop_on_failure": True, "finalize": seeds[0] % 7 == 0}
        outcomes = launch(run_seat, MOST_RANKS, (plans,), timeout="1h", **how)
        left = [*os.listdir(folder), *set(Path("/dev/shm").iterdir()) - files]
    if left or any(outcome.exit_code != 0 for outcome in outcomes):
        story = [f"rank {o.rank}: {o.exit_code}\n{o.traceback}{o.stacks}" for o in outcomes]
        print(f"seeds {seeds}: a survivor was lost, or left {left}", *story, sep="\n", flush=True)
        return collections.Counter(failures=len(seeds))
    for plan, *parts in zip(plans, *(outcome.value for outcome in outcomes), strict=True):
        if problem := judge(plan, parts):
            print(f"{problem}: {plan}", *map(json.dumps, parts), sep="\n  ", flush=True)
            counts["failures"] += 1
        counts[plan.backend] += sum(e[0] for part in parts if isinstance(part, list) for e in part)
    return counts


def run_faults(seeds, jobs, backend=None):
    plans = [Plan.draw(seed, backend) for seed in seeds]
    step = min(FAULTS_PER_JOB, -(-len(plans) // jobs))
    batches = [plans[start : start + step] for start in range(0, len(plans), step)]
    with ThreadPoolExecutor(jobs) as pool:
        counts = tqdm(pool.map(run_job, batches), total=len(batches), disable=None)
        return sum(counts, collections.Counter())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("faults", type=int)
    parser.add_argument("first_seed", type=int, nargs="?", default=0)
    parser.add_argument("--jobs", type=int, default=10, help="at once, since they mostly wait")
    parser.add_argument("--backend", choices=sorted(set(BACKENDS)), help="(default: each in turn)")
    options = parser.parse_args()
    start, seeds = time.monotonic(), range(options.first_seed, options.first_seed + options.faults)
    counts = run_faults(seeds, options.jobs, options.backend)
    failures, minutes = counts.pop("failures", 0), (time.monotonic() - start) / 60
    print(f"{len(seeds)} faults in {minutes:.1f} min, {failures} failed. Checked: {dict(counts)}")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
