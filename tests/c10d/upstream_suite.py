"""Runs the CPU collective tests that ship with torch on the bridge, and prints their fates as JSON.

It is a program of its own, as the suite reads the environment when it is imported. An argument is
a pattern for the tests' names.
"""

import json
import multiprocessing
import os
import re
import sys
import time
from pathlib import Path

WORLD_SIZE, SECONDS_PER_TEST = 3, 60
CHOSEN = re.compile(
    "test_(all_?gather|all_reduce|all_to_all|barrier|batch_isend|broadcast|coalescing|destroy_"
    "|gather|get_|irecv|isend|new_subgroups|reduce|scatter|send_recv|sparse_all_reduce)"
)
NEEDS_GPU = re.compile("cuda|nccl|gpu", re.IGNORECASE)
# Skips that only say which of torch's own backends can do a thing. The bridge can, so these run.
FOR_ANOTHER_BACKEND = re.compile(
    r"only mpi supports|one of \{[^}]*'gloo'|only gloo backend supports? (timeouts|sparse)"
    "|gloo batch send recv|get_future is only supported",
    re.IGNORECASE,
)

os.environ.update(
    BACKEND="commbackend",
    WORLD_SIZE=str(WORLD_SIZE),
    MASTER_ADDR="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    OMP_NUM_THREADS="1",
    CUDA_VISIBLE_DEVICES="",
)
pattern, sys.argv[1:] = "".join(sys.argv[1:]), []


def load():
    from torch.testing._internal import common_distributed, common_utils

    import commbackend._c10d.creation  # noqa: F401  # once, and not in each rank

    for feature in ("ddp", "subgroup", "plugin"):
        common_distributed.DistTestCases.backend_feature[feature].add("commbackend")
    common_distributed.skip_if_small_worldsize = lambda test: test  # their subgroup is ranks 1, 2
    common_utils.SEED = 1234
    from torch.testing._internal.distributed import distributed_test

    return common_distributed, distributed_test


harness, upstream = load()


class Suite(upstream.TestDistBackend, upstream.DistributedTest._DistTestBase):
    pass


def rank_main(rank, name, folder, pipe):
    with open(folder / "log", "a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    Suite._run(rank, name, str(folder / "store"), pipe)


def exit_codes(name, folder):
    fork = multiprocessing.get_context("fork")
    pipes = [fork.Pipe() for _ in range(WORLD_SIZE)]
    ranks = [
        fork.Process(target=rank_main, args=(rank, name, folder, theirs))
        for rank, (_, theirs) in enumerate(pipes)
    ]
    for rank in ranks:
        rank.start()
    deadline = time.monotonic() + SECONDS_PER_TEST
    for rank in ranks:
        rank.join(max(deadline - time.monotonic(), 0))
        rank.kill()
        rank.join()
    return [rank.exitcode for rank in ranks]


def fate(name):
    reason = getattr(getattr(Suite, name), "__unittest_skip_why__", "")
    if reason and not FOR_ANOTHER_BACKEND.search(reason):
        return "skipped", reason
    harness.initialize_temp_directories()
    try:
        upstream.INIT_METHOD = os.environ["INIT_METHOD"]
        upstream.Barrier.init()
        folder = Path(os.environ["TEMP_DIR"])
        codes = set(exit_codes(name, folder)) - {0}
        skips = {skip.exit_code: skip.message for skip in harness.TEST_SKIPS.values()}
        if not codes:
            return "passed", ""
        if codes <= skips.keys():
            return "skipped", skips[codes.pop()]
        return "failed", f"exit codes {codes}\n{(folder / 'log').read_text()[-2000:]}"
    finally:
        harness.cleanup_temp_dir()


if __name__ == "__main__":
    names = [name for name in dir(Suite) if CHOSEN.match(name) and not NEEDS_GPU.search(name)]
    print(json.dumps({name: fate(name) for name in names if re.search(pattern, name)}))
