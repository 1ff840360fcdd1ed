"""A program for three ranks. It saves all that it receives in the folder that it is given."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist

import commbackend as cb

folder, faults = Path(sys.argv[1]), sys.argv[2:]
if "torch" in faults:
    dist.init_process_group("gloo")
else:
    cb.init("shm")
rank, got = dist.get_rank(), []
pair = dist.new_group([1, 2])
noise = torch.rand(5)  # from a seed that the program does not set
x = noise if "noise" in faults else torch.arange(5.0) + rank


def note(tensor, work=None):
    if work:
        work.wait()
    got.append(tensor.tolist())


note(y := x.clone(), dist.all_reduce(y, async_op=True))
note(y := torch.full((5,), float("nan")) if rank else x, dist.broadcast(y, 0))
if "path" in faults:
    dist.barrier()  # the extra call
if rank:
    y = x * 2
    if rank == 2 and "bit" in faults:
        y.view(torch.int32)[1] ^= 1
    note(y, dist.all_reduce(y, group=pair))  # the pair's call
note(y := torch.empty(15), dist.all_gather_into_tensor(y, x))
note(y := torch.empty(5), dist.reduce_scatter_tensor(y, x.repeat(3), async_op=True))
dist.gather(x, parts := [torch.empty(5) for _ in range(3)] if rank == 1 else None, 1)
note(torch.cat(parts or [x]))
note(y := torch.empty(3), dist.all_to_all_single(y, x[:3]))
works = dist.isend(x, (rank + 1) % 3, tag=7), dist.irecv(y := torch.empty(5), (rank - 1) % 3, tag=7)
note(y, works[1])
works[0].wait()
if rank == 1:
    got.append(dist.recv(y := torch.empty(5)))
    note(y)
elif rank == 2:
    dist.send(x, 1)
dist.all_gather_object(objects := [None] * 3, {"rank": rank, "name": "x" * 600})
got.append(objects)
if "torch" not in faults:
    cb.all_gather_object(objects := [None] * 3, (rank, "name" in faults))  # the objects
    got.append(objects)
    note(y := x.repeat(2)[::2], cb.all_reduce(y))
    with cb.coalescing_manager():
        cb.all_reduce(y := x.clone())
        cb.all_reduce(z := x * 3)
    note(y + z)
    cb.monitored_barrier(timeout=30)
    cb.recorder.statistics(across_ranks=True)
(folder / f"got{rank}").write_text(repr(got))
dist.destroy_process_group()
