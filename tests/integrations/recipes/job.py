"""What the recipes share: a small problem, and a report of what each rank ended with."""

import hashlib
import json
from pathlib import Path

import torch
import torch.distributed as dist


def make_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.Tanh(), torch.nn.Linear(64, 4))


def make_data():
    values = torch.randn(64, 20, generator=torch.Generator().manual_seed(1))
    return torch.utils.data.TensorDataset(values[:, :16], values[:, 16:])


def loss_of(model, batch):
    return torch.nn.functional.mse_loss(model(batch[0]), batch[1])


def digest(model):
    weights = torch.cat([weight.detach().flatten() for weight in model.parameters()])
    assert weights.isfinite().all()
    return hashlib.sha256(weights.numpy().tobytes()).hexdigest()


def report(name, before, after, folder="."):
    result = {"backend": str(dist.get_backend()), "before": before, "after": after}
    Path(folder, f"{name}-{dist.get_rank()}.json").write_text(json.dumps(result))
