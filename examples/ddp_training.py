"""Trains a classifier under DistributedDataParallel, on Gloo, on shm and with communication off.

It starts its own ranks, and checks the result against the same training in one process. The
training code is plain PyTorch: only the process group differs.
"""

import argparse
import time
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import commbackend as cb
from commbackend.testing import run_ranks

FEATURES, WIDTH, CLASSES, BATCH_PER_RANK = 32, 512, 10, 32
WARM_UP = 3


def make_batches(count, size):
    """Points that are scattered around one centre for each class."""
    random = torch.Generator().manual_seed(0)
    centres = torch.randn(CLASSES, FEATURES, generator=random)
    labels = torch.randint(CLASSES, (count, size), generator=random)
    points = centres[labels] + torch.randn(count, size, FEATURES, generator=random)
    return list(zip(points, labels, strict=True))


def make_model():
    torch.manual_seed(0)
    hidden = [layer for _ in range(4) for layer in (nn.Linear(WIDTH, WIDTH), nn.Tanh())]
    return nn.Sequential(nn.Linear(FEATURES, WIDTH), *hidden, nn.Linear(WIDTH, CLASSES))


def train(model, batches):
    """Returns the seconds per step."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for step, (points, labels) in enumerate(batches):
        if step == WARM_UP:
            start = time.perf_counter()
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(points), labels).backward()
        optimizer.step()
    return (time.perf_counter() - start) / (len(batches) - WARM_UP)


def train_in_parallel(batches, group):
    rank, size = dist.get_rank(), dist.get_world_size()
    model = make_model()
    ddp = DistributedDataParallel(model, process_group=group, gradient_as_bucket_view=True)
    return train(ddp, [[part.chunk(size)[rank] for part in batch] for batch in batches]), model


def on_each_rank(steps):
    """`run_ranks` has called `commbackend.init`, so torch's default group is on shm."""
    *batches, (points, labels) = make_batches(
        WARM_UP + steps + 1, BATCH_PER_RANK * dist.get_world_size()
    )
    runs = {
        "Gloo": train_in_parallel(batches, dist.new_group(backend="gloo")),
        "shm": train_in_parallel(batches, dist.group.WORLD),
    }
    warnings.filterwarnings("ignore", "communication is off")
    with cb.comm_off("all_reduce"):
        runs["communication off"] = train_in_parallel(batches, dist.group.WORLD)
    if dist.get_rank() != 0:
        return None

    train(alone := make_model(), batches)
    flat = nn.utils.parameters_to_vector
    return [
        (
            name,
            seconds,
            nn.functional.cross_entropy(model(points), labels).item(),
            (flat(model.parameters()) - flat(alone.parameters())).abs().max().item(),
        )
        for name, (seconds, model) in runs.items()
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=80)
    options = parser.parse_args()
    if min(options.ranks, options.steps) < 1:
        parser.error("--ranks and --steps must be at least 1")

    print(f"DDP training: {options.ranks} ranks, {options.steps} steps")
    rows = run_ranks(on_each_rank, options.ranks, "shm", args=(options.steps,))[0]
    print(f"{'':18}{'ms/step':>9}{'test loss':>11}   weights off one process's by")
    for name, seconds, loss, difference in rows:
        print(f"{name:18}{seconds * 1e3:9.2f}{loss:11.4f}   {difference:.1e}")
    if not all(difference < 1e-4 for *_, difference in rows[:2]):
        raise SystemExit("The weights differ from one process's.")
    print("Gloo and shm both match one process.")


if __name__ == "__main__":
    main()
