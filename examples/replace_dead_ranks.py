"""Three workers train a model. They are killed again and again, rank 0 too, and are replaced.

Run it with `python examples/replace_dead_ranks.py`. The survivors never restart, and the weights
end as those of an undisturbed run, bit for bit.
"""

import multiprocessing
import multiprocessing.connection
import os
import signal
import tempfile
from pathlib import Path

import torch

import commbackend as cb

WORKERS, STEPS = 3, 40
VICTIMS = {5: [2], 12: [0], 20: [0, 1], 31: [1]}  # the ranks that are killed, by step


def gradient(weights: torch.Tensor, step: int) -> torch.Tensor:
    """This rank's share of the step's gradient."""
    batch = torch.randn(60, 8, generator=torch.Generator().manual_seed(step))
    inputs = batch[cb.get_rank() :: WORKERS]
    return inputs.T @ (inputs @ (weights - torch.arange(8.0))) / 60


def regroup(step: int, weights: torch.Tensor) -> tuple[int, torch.Tensor]:
    """Waits for replacements. They know nothing, and the survivors can be a step apart."""
    while cb.get_world_size() < WORKERS:
        cb.grow(WORKERS)
    states = [(step, weights)] * WORKERS
    cb.all_gather_object(states, (step, weights))
    return max(states, key=lambda state: state[0])


def train(folder: Path, rank: int | None, victims: dict[int, list[int]]) -> None:
    # A store in a file outlives any worker.
    if rank is None:
        cb.join(f"file://{folder}/store")
    else:
        cb.init("shm", rank=rank, world_size=WORKERS, init_method=f"file://{folder}/store")
    step, weights, in_step = 0, torch.zeros(8), False
    while step < STEPS:
        try:
            if not in_step:
                step, weights = regroup(step, weights)
            elif cb.get_rank() in victims.get(step, ()):
                os.kill(os.getpid(), signal.SIGKILL)
            update = gradient(weights, step)
            cb.all_reduce(update)
            step, weights, in_step = step + 1, weights - 0.1 * update, True
        except cb.PeerError as error:
            in_step = False
            if cb.shrink().rank == 0:
                print(f"step {step}: {error}", flush=True)
    if cb.get_rank() == 0:
        torch.save(weights, folder / "weights.pt")


def run(victims: dict[int, list[int]]) -> tuple[torch.Tensor, int]:
    """The final weights, and the number of workers that had to be replaced."""
    with tempfile.TemporaryDirectory() as folder:

        def start(rank: int | None) -> multiprocessing.process.BaseProcess:
            context = multiprocessing.get_context("fork")
            worker = context.Process(target=train, args=(Path(folder), rank, victims), daemon=True)
            worker.start()
            return worker

        workers, replaced = [start(rank) for rank in range(WORKERS)], 0
        while workers:
            ended = multiprocessing.connection.wait([worker.sentinel for worker in workers])
            for worker in [worker for worker in workers if worker.sentinel in ended]:
                workers.remove(worker)
                worker.join()
                if worker.exitcode == -signal.SIGKILL:
                    workers.append(start(None))
                    replaced += 1
                elif worker.exitcode:
                    raise SystemExit(worker.exitcode)
        return torch.load(Path(folder, "weights.pt")), replaced


if __name__ == "__main__":
    (weights, replaced), (undisturbed, _) = run(VICTIMS), run({})
    assert torch.equal(weights, undisturbed)
    print(f"replaced {replaced} workers; the weights are those of an undisturbed run")
