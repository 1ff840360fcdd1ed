"""Three workers train a model. One is killed half way, and the other two finish the job.

Run it with `python examples/survive_a_crash.py`. It starts its own workers, since torchrun would
end all of them when one dies.
"""

import multiprocessing
import os
import signal
import tempfile

import torch

import commbackend as cb

WORKERS, STEPS, CRASH_STEP = 3, 40, 20


def gradient(weights: torch.Tensor, step: int, rank: int, size: int) -> torch.Tensor:
    """This rank's share of the step's gradient. The whole batch is the same for any size."""
    inputs = torch.randn(60, 8, generator=torch.Generator().manual_seed(step))[rank::size]
    errors = inputs @ (weights - torch.arange(8.0))
    return inputs.T @ errors / 60


def agree_on_progress(step: int, weights: torch.Tensor) -> tuple[int, torch.Tensor]:
    """Some survivors may have finished the step that failed on the others: take the furthest."""
    states = [(step, weights)] * cb.get_world_size()
    cb.all_gather_object(states, (step, weights))
    return max(states, key=lambda state: state[0])


def train(worker: int, meeting_place: str) -> None:
    # A store in a file outlives any worker, rank 0 included.
    cb.init("shm", rank=worker, world_size=WORKERS, init_method=f"file://{meeting_place}")
    step, weights = 0, torch.zeros(8)
    while step < STEPS:
        if (worker, step) == (2, CRASH_STEP):
            os.kill(os.getpid(), signal.SIGKILL)
        update = gradient(weights, step, cb.get_rank(), cb.get_world_size())
        try:
            cb.all_reduce(update)
        except cb.PeerError as error:
            if cb.shrink().rank == 0:
                print(f"step {step}: {error}")
            step, weights = agree_on_progress(step, weights)
        else:
            step, weights = step + 1, weights - 0.1 * update

    if cb.get_rank() == 0:
        alone = torch.zeros(8)
        for step in range(STEPS):
            alone -= 0.1 * gradient(alone, step, 0, 1)
        torch.testing.assert_close(weights, alone)
        size = cb.get_world_size()
        print(f"finished {STEPS} steps on {size} ranks; the weights match a single process")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        context = multiprocessing.get_context("fork")
        workers = [
            context.Process(target=train, args=(r, f"{folder}/store")) for r in range(WORKERS)
        ]
        for process in workers:
            process.start()
        for process in workers:
            process.join()
    raise SystemExit(workers[0].exitcode)
