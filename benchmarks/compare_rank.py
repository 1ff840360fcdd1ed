"""One rank of one contender. compare.py starts it, with a folder that holds job.json.

Every contender is called from Python on float32 memory, through its lightest entry point.
The MPI environments have no torch, so nothing here imports it until it is needed.
"""

import functools
import json
import os
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

timing = runpy.run_path(str(Path(__file__).parents[1] / "commbackend/_cli/bench/timing.py"))

Calls = dict[str, tuple[Callable[..., object], tuple[Any, ...]]]


class Mpi:
    def __init__(self) -> None:
        from mpi4py import MPI

        self.mpi, self.world = MPI, MPI.COMM_WORLD
        self.rank, self.size, self.barrier = self.world.rank, self.world.size, self.world.Barrier

    def empty(self, count: int) -> Any:
        """Aligned to a cache line, as torch's tensors are."""
        memory = np.empty(count + 16, np.float32)
        return memory[-memory.ctypes.data % 64 // 4 :][:count]

    def gather(self, value: Any) -> list[Any]:
        return list(self.world.allgather(value))

    def calls(self, output: Any, input: Any) -> Calls:
        return {
            "all_reduce": (self.world.Allreduce, (self.mpi.IN_PLACE, input)),
            "broadcast": (self.world.Bcast, (input, 0)),
            "all_gather": (self.world.Allgather, (input, output)),
            "reduce_scatter": (self.world.Reduce_scatter_block, (input, output)),
            "all_to_all": (self.world.Alltoall, (input, output)),
        }


class Distributed:
    """torch.distributed or commbackend, which share their function names."""

    def __init__(self, module: Any, empty: Callable[[int], Any] | None = None) -> None:
        import torch

        self.module, self.barrier = module, module.barrier
        self.empty: Callable[[int], Any] = empty or torch.empty
        self.rank, self.size = module.get_rank(), module.get_world_size()

    def gather(self, value: Any) -> list[Any]:
        values = [None] * self.size
        self.module.all_gather_object(values, value)
        return values

    def calls(self, output: Any, input: Any) -> Calls:
        module = self.module
        # Newer releases of torch keep the old names as wrappers that warn, which costs time.
        gather = getattr(module, "all_gather_single", module.all_gather_into_tensor)
        scatter = getattr(module, "reduce_scatter_single", module.reduce_scatter_tensor)
        return {
            "all_reduce": (module.all_reduce, (input,)),
            "broadcast": (module.broadcast, (input, 0)),
            "all_gather": (gather, (output, input)),
            "reduce_scatter": (scatter, (output, input)),
            "all_to_all": (module.all_to_all_single, (output, input)),
        }


class DeepSpeed(Distributed):
    """Its shared-memory kernel, without the Python layers above it. It has only all-reduce."""

    def __init__(self, module: Any) -> None:
        import torch
        from deepspeed.ops.op_builder import ShareMemCommBuilder  # type: ignore[import-not-found]

        super().__init__(module)
        ShareMemCommBuilder().load(verbose=False).initialize(self.size, self.rank)
        self.kernel = torch.ops.deepspeed.inference_all_reduce_.default

    def calls(self, output: Any, input: Any) -> Calls:
        return {"all_reduce": (self.kernel, (input,))}


def connect(library: str, spec: str, store: Path) -> Mpi | Distributed:
    if library == "mpi":
        return Mpi()
    place: dict[str, Any] = {
        "init_method": f"file://{store}",
        "rank": int(os.environ["RANK"]),
        "world_size": int(os.environ["WORLD_SIZE"]),
    }
    if library in ("commbackend", "symmetric"):
        import commbackend

        group = commbackend.init(spec, **place)
        return Distributed(commbackend, group.symmetric_empty if library == "symmetric" else None)
    import torch.distributed as dist

    dist.init_process_group("gloo", **place)
    return DeepSpeed(dist) if library == "deepspeed" else Distributed(dist)


def right_result(collective: str, rank: int, size: int, count: int) -> Any:
    inputs = [values(peer, count) for peer in range(size)]
    if collective == "broadcast":
        return inputs[0]
    if collective == "all_gather":
        return np.concatenate(inputs)
    if collective == "all_reduce":
        return sum(inputs)
    parts = [np.split(input, size)[rank] for input in inputs]
    return sum(parts) if collective == "reduce_scatter" else np.concatenate(parts)


def values(rank: int, count: int) -> Any:
    """Small whole numbers, whose sum is exact in any order."""
    return np.resize(np.arange(1021, dtype=np.float32) + 3 * rank + 1, count)


def measure(world: Mpi | Distributed, timer: Any, case: dict[str, Any]) -> Any:
    """Seconds per call and wrong elements, or None where the contender lacks the collective."""
    collective, whole = case["collective"], case["bytes"] // 4
    in_place = collective in ("all_reduce", "broadcast")
    input = world.empty(case["count"] if collective == "all_gather" else whole)
    output_count = case["count"] if collective == "reduce_scatter" else whole
    output = input if in_place else world.empty(output_count)
    calls = world.calls(output, input)
    if collective not in calls:
        return None
    function, arguments = calls[collective]
    source, result = np.asarray(input), np.asarray(output)
    result.fill(np.nan)
    source[:] = values(world.rank, len(source))
    function(*arguments)
    wrong = int((result != right_result(collective, world.rank, world.size, len(source))).sum())
    rewrite = functools.partial(source.fill, 1)
    seconds = timer.seconds_per_call(function, arguments, case["bytes"], rewrite)
    return seconds, sum(world.gather(wrong))


def main() -> None:
    folder = Path(sys.argv[1])
    job = json.loads((folder / "job.json").read_text())
    world = connect(job["library"], job["spec"], folder / "store")
    timer = timing["Timer"](timing["Method"](), world.barrier, lambda own: max(world.gather(own)))
    with timing["pinned"](job["spec"].lower(), world.rank, world.size):
        measured = [measure(world, timer, case) for case in job["cases"]]
    if world.rank == 0:
        (folder / "measured.json").write_text(json.dumps(measured))
    world.barrier()
    if isinstance(world, Distributed):
        world.module.destroy_process_group()


if __name__ == "__main__":
    main()
