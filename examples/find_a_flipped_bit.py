"""Plants a one-bit fault in one rank's batch, finds it with `diff`, and looks at it with `replay`.

    python examples/find_a_flipped_bit.py

That runs the commands in `main`, each of which runs this file again with `train`.
"""

import subprocess
import sys
import tempfile

import torch
import torch.distributed as dist


def train(is_faulty: bool) -> None:
    """An ordinary DDP job, which knows nothing of commbackend."""
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(rank)
    layers = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
    model = torch.nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(1, 51):
        batch = torch.randn(4, 8)
        if is_faulty and rank == 1 and step == 37:
            batch.view(torch.int32)[0, 0] ^= 1 << 10
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    dist.destroy_process_group()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:

        def commbackend(*words: str) -> int:
            print("\n$ commbackend", *words, flush=True)
            command = [sys.executable, "-m", "commbackend", *words]
            return subprocess.run(command, cwd=folder).returncode

        script = [__file__, "train"]
        commbackend("run", "-n", "2", "--record", "good", "--record-data", "1", *script)
        commbackend("run", "-n", "2", "--record", "bad", *script, "faulty")
        differs = commbackend("diff", "good", "bad")
        # Rank 1 alone, against the good run: it stops at the call. Add --pdb to look around there.
        stops = commbackend("replay", "good", "--rank", "1", *script, "faulty")
        passes = commbackend("replay", "good", "--rank", "1", *script)
    if (differs, stops, passes) != (1, 1, 0):
        sys.exit("The fault was not found.")
    print("\nThe fault was found, and rank 1 replays to its end without it.")


if __name__ == "__main__":
    train("faulty" in sys.argv) if "train" in sys.argv else main()
