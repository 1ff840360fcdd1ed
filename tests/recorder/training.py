"""An unchanged training script: STRATEGY MEETING_FILE FOLDER [faulty]. It saves its weights."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

strategy, meeting, folder = sys.argv[1:4]
dist.init_process_group("gloo", f"file://{meeting}", rank=int(os.environ["RANK"]), world_size=4)
rank = dist.get_rank()
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 4))
if strategy == "ddp":
    model = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.001)
else:
    for module in (*model[::2], model):
        fully_shard(module)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
torch.manual_seed(rank)
for step in range(1, 41):
    batch = torch.randn(4, 8)
    if "faulty" in sys.argv and (rank, step) == (1, 37):
        batch.view(torch.int32)[0, 0] ^= 1 << 8
    optimizer.zero_grad()
    model(batch).square().mean().backward()  # the backward pass
    optimizer.step()
shards = [each.to_local() if strategy == "fsdp2" else each for each in model.parameters()]
torch.save(torch.cat([each.detach().flatten() for each in shards]), f"{folder}/weights{rank}.pt")
dist.destroy_process_group()
