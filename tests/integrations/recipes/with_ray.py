import os

import ray
import torch
from job import digest, loss_of, make_data, make_model, report
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchConfig, TorchTrainer, prepare_data_loader, prepare_model

FOLDER = os.getcwd()


def train():
    model = prepare_model(make_model())
    before = digest(model)
    optimizer = torch.optim.AdamW(model.parameters())
    for batch in prepare_data_loader(torch.utils.data.DataLoader(make_data(), batch_size=4)):
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()
    report("ray", before, digest(model), FOLDER)


ray.init("local", num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1")
TorchTrainer(
    train,
    torch_config=TorchConfig(backend="commbackend"),
    scaling_config=ScalingConfig(num_workers=2),
    run_config=RunConfig(storage_path=FOLDER),
).fit()
