"""One rank of one contender. turns.py starts it, with a folder that holds job.json.

Every contender is called from Python on float32 memory, through its lightest entry point.
The MPI environments have no torch, so nothing here imports it until it is needed.
"""

import functools
import json
import os
import runpy
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

timing = runpy.run_path(str(Path(__file__).parents[1] / "commbackend/_cli/bench/timing.py"))

Calls = dict[str, tuple[Callable[..., object], tuple[Any, ...]]]

BLOCK_CALLS = 16
METRICS = {"loss": 0.25, "step": 1000}


def cut(buffer: Any, count: int) -> list[Any]:
    width = max(1, -(-len(buffer) // count))
    return [buffer[start : start + width] for start in range(0, len(buffer), width)]


def uneven_splits(rank: int, size: int, length: int) -> tuple[list[int], list[int]]:
    """What a rank receives and sends, when each gives its own part to the next as well."""
    shifts = [(peer == (rank + 1) % size) - (peer == rank) for peer in range(size)]
    sends = [(1 + shift) * (length // size) for shift in shifts]
    return [sends[(2 * rank - peer) % size] for peer in range(size)], sends


def ping_pong(world: Any, send: Any, receive: Any, output: Any, input: Any) -> None:
    peer = world.rank ^ 1
    if peer < world.rank:
        receive(output, peer)
        send(input, peer)
    elif peer < world.size:
        send(input, peer)
        receive(output, peer)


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
        world, in_place, is_root = self.world, self.mpi.IN_PLACE, self.rank == 0
        following, previous = (self.rank + 1) % self.size, (self.rank - 1) % self.size
        receives, sends = uneven_splits(self.rank, self.size, len(input))

        def ring() -> None:
            self.mpi.Request.Waitall([world.Isend(input, following), world.Irecv(output, previous)])

        def block(parts: Sequence[Any]) -> None:
            for part in parts:
                world.Allreduce(in_place, part)

        return {
            "all_reduce": (world.Allreduce, (in_place, input)),
            "broadcast": (world.Bcast, (input, 0)),
            "all_gather": (world.Allgather, (input, output)),
            "reduce_scatter": (world.Reduce_scatter_block, (input, output)),
            "all_to_all": (world.Alltoall, (input, output)),
            "reduce": (world.Reduce, (in_place, input) if is_root else (input, None)),
            "gather": (world.Gather, (input, output if is_root else None)),
            "scatter": (world.Scatter, (input if is_root else None, output)),
            "sendrecv": (ring, ()),
            "barrier": (world.Barrier, ()),
            "all_reduce_async": (lambda: world.Iallreduce(in_place, input).Wait(), ()),
            "all_reduce_block": (block, (cut(input, BLOCK_CALLS),)),
            "all_gather_list": (world.Allgather, (input, output)),
            "reduce_scatter_list": (world.Reduce_scatter_block, (input, output)),
            "all_to_all_uneven": (world.Alltoallv, ([input, sends], [output, receives])),
            "ping_pong": (ping_pong, (self, world.Send, world.Recv, output, input)),
            "all_gather_object": (world.allgather, (METRICS,)),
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
        manager = getattr(module, "coalescing_manager", None) or module._coalescing_manager
        outputs, inputs, is_root = cut(output, self.size), cut(input, self.size), self.rank == 0
        splits = uneven_splits(self.rank, self.size, len(input))
        batch = [
            module.P2POp(module.isend, input, (self.rank + 1) % self.size),
            module.P2POp(module.irecv, output, (self.rank - 1) % self.size),
        ]

        def ring() -> None:
            for work in module.batch_isend_irecv(batch):
                work.wait()

        def block(parts: Sequence[Any]) -> None:
            with manager():
                for part in parts:
                    module.all_reduce(part)

        return {
            "all_reduce": (module.all_reduce, (input,)),
            "broadcast": (module.broadcast, (input, 0)),
            "all_gather": (gather, (output, input)),
            "reduce_scatter": (scatter, (output, input)),
            "all_to_all": (module.all_to_all_single, (output, input)),
            "reduce": (module.reduce, (input, 0)),
            "gather": (module.gather, (input, outputs if is_root else None, 0)),
            "scatter": (module.scatter, (output, inputs if is_root else None, 0)),
            "sendrecv": (ring, ()),
            "barrier": (module.barrier, ()),
            "all_reduce_async": (lambda: module.all_reduce(input, async_op=True).wait(), ()),
            "all_reduce_block": (block, (cut(input, BLOCK_CALLS),)),
            "all_gather_list": (module.all_gather, (outputs, input)),
            "reduce_scatter_list": (module.reduce_scatter, (output, inputs)),
            "all_to_all_uneven": (module.all_to_all_single, (output, input, *splits)),
            "ping_pong": (ping_pong, (self, module.send, module.recv, output, input)),
            "all_gather_object": (module.all_gather_object, ([None] * self.size, METRICS)),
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

    os.environ["COMMBACKEND"] = spec
    dist.init_process_group("commbackend" if library == "c10d" else "gloo", **place)
    return DeepSpeed(dist) if library == "deepspeed" else Distributed(dist)


def right_result(form: str, rank: int, size: int, count: int) -> Any:
    """None where this rank gets no data."""
    inputs, peer = [values(peer, count) for peer in range(size)], rank ^ 1
    if not count or (rank and form in ("reduce", "gather")):
        return None
    if form in ("broadcast", "sendrecv", "ping_pong"):
        sender = {"broadcast": 0, "sendrecv": rank - 1, "ping_pong": peer}[form]
        return inputs[sender] if sender < size else None
    if "gather" in form:
        return np.concatenate(inputs)
    if form == "reduce" or form.startswith("all_reduce"):
        return sum(inputs)
    uneven = form == "all_to_all_uneven"
    parts = [
        np.split(input, np.cumsum(uneven_splits(sender, size, count)[1]) if uneven else size)[rank]
        for sender, input in enumerate(inputs)
    ]
    if form == "scatter":
        return parts[0]
    return sum(parts) if "reduce" in form else np.concatenate(parts)


def values(rank: int, count: int) -> Any:
    """Small whole numbers, whose sum is exact in any order."""
    return np.resize(np.arange(1021, dtype=np.float32) + 3 * rank + 1, count)


def measure(world: Mpi | Distributed, timer: Any, case: dict[str, Any]) -> Any:
    """Seconds per call and wrong elements, or None where the contender lacks the collective."""
    collective, whole = case["collective"], case["bytes"] // 4
    in_place = collective.startswith("all_reduce") or collective in ("broadcast", "reduce")
    input = world.empty(case["count"] if "gather" in collective else whole)
    output_count = case["count"] if "scatter" in collective else whole
    output = input if in_place else world.empty(output_count)
    calls = world.calls(output, input)
    if collective not in calls:
        return None
    function, arguments = calls[collective]
    source, result = np.asarray(input), np.asarray(output)
    result.fill(np.nan)
    source[:] = values(world.rank, len(source))
    function(*arguments)
    right = right_result(collective, world.rank, world.size, len(source))
    wrong = 0 if right is None else int((result != right).sum())
    rewrite = functools.partial(source.fill, 1)
    seconds = timer.seconds_per_call(function, arguments, case["bytes"], rewrite)
    return seconds, sum(world.gather(wrong))


def main() -> None:
    folder = Path(sys.argv[1])
    job = json.loads((folder / "job.json").read_text())
    world = connect(job["library"], job["spec"], folder / "store")
    method = timing["Method"](**job["method"])
    timer = timing["Timer"](method, world.barrier, lambda own: max(world.gather(own)))
    with timing["pinned"](job["spec"].lower(), world.rank, world.size):
        measured = [measure(world, timer, case) for case in job["cases"]]
    if world.rank == 0:
        (folder / "measured.json").write_text(json.dumps(measured))
    world.barrier()
    if isinstance(world, Distributed):
        world.module.destroy_process_group()


if __name__ == "__main__":
    main()
