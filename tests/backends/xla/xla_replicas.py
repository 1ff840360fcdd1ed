"""Runs a function on real CPU replicas, under torch_xla.launch, away from the test's process."""

import os
import pickle
import tempfile
import traceback
from pathlib import Path

import commbackend as cb
from commbackend.testing._launch import launch

# The only crash that earns a second try: XLA's runtime has it now and then, whatever it runs.
KNOWN_CRASH = "pure virtual method called"
# Nearly all of a test's time goes into compiling tiny graphs.
QUICK_COMPILER = (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1 --xla_cpu_use_fusion_emitters=false"
)
NO_LAUNCHER = dict.fromkeys(
    ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "TORCHELASTIC_USE_AGENT_STORE"), ""
)

_task = None


def environment(size):
    return {
        "PJRT_DEVICE": "CPU",
        "TPU_SKIP_MDS_QUERY": "1",
        "CPU_NUM_DEVICES": str(size),
        "XLA_THREAD_POOL_SIZE": str(size),
        "XLA_FLAGS": QUICK_COMPILER,
        "GLOO_SOCKET_IFNAME": "lo",
    }


def outcomes(fn, size, timeout=280, **env):
    """What `fn(rank)` returned or raised on each replica. Nothing has called `init`."""
    env = NO_LAUNCHER | environment(size) | env
    for _ in range(3):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (job,) = launch(_launch, 1, (fn, folder), env=env, timeout=timeout)
            log, files = (folder / "log").read_text(), sorted(folder.glob("rank*"))
            results = [pickle.loads(file.read_bytes()) for file in files]
        if KNOWN_CRASH not in log:
            break
    print(log)
    assert job.returned, job.traceback or job.stacks
    assert len(results) == size
    return results


def on_replicas(fn, size, spec="xla"):
    """Each replica's `fn(world)`."""
    results = outcomes(lambda rank: fn(cb.init(spec, timeout=15)), size)
    errors = [result for result in results if isinstance(result, Exception)]
    assert not errors, errors
    return results


def _launch(fn, folder):
    global _task
    _task = fn, folder
    os.dup2(os.open(folder / "log", os.O_WRONLY | os.O_CREAT), 2)
    import torch_xla

    try:
        torch_xla.launch(_replica, start_method="fork")
    except _ReplicaError:
        return


class _ReplicaError(Exception):
    pass


def _replica(rank):
    fn, folder = _task
    file = folder / f"rank{rank}"
    try:
        file.write_bytes(pickle.dumps(fn(rank)))
    except Exception as error:
        traceback.print_exc()
        file.write_bytes(pickle.dumps(error))
        raise _ReplicaError(str(error)) from None
