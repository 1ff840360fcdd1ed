"""DDP with AdamW, whose ranks are killed five times, rank 0 among them, and are replaced.

    commbackend run -n 3 --replace 5 examples/replace_dead_ranks.py

The survivors never restart. Afterwards the job trains again with plain DDP and no kills, and checks
that the weights are the same bits.
"""

import os
import signal

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import commbackend as cb

STEPS = 40
# By rank, the steps at which its first process, and then its replacement, is killed.
KILLS = {0: [12, 20], 1: [20, 31], 2: [5]}


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    torch.manual_seed(1 + dist.get_rank())  # each rank draws its own batches and dropout masks
    return model, optimizer, scheduler


def train_step(ddp, optimizer, scheduler):
    inputs = torch.randn(32, 8)
    loss = nn.functional.mse_loss(ddp(inputs), inputs.sum(1, keepdim=True))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    scheduler.step()


def die_if_due(step):
    due = KILLS.get(dist.get_rank(), [])[int(os.environ["TORCHELASTIC_RESTART_COUNT"]) :]
    if due and step == due[0]:
        os.kill(os.getpid(), signal.SIGKILL)


def train_with_kills():
    model, optimizer, scheduler = build()
    ddp = cb.ResilientDDP(model, optimizer, scheduler)
    for step in ddp.steps(STEPS):
        with ddp.attempt():
            die_if_due(step)
            train_step(ddp, optimizer, scheduler)
    return model


def train_undisturbed():
    model, optimizer, scheduler = build()
    ddp = DistributedDataParallel(model)
    for _ in range(STEPS):
        train_step(ddp, optimizer, scheduler)
    return model


if __name__ == "__main__":
    dist.init_process_group("commbackend")  # in a replacement, this joins the running job
    weights, expected = train_with_kills().state_dict(), train_undisturbed().state_dict()
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)
    dist.all_reduce(replaced := torch.tensor(int(os.environ["TORCHELASTIC_RESTART_COUNT"])))
    if dist.get_rank() == 0:
        print(f"replaced {replaced} ranks; the weights are those of an undisturbed run")
    dist.destroy_process_group()
