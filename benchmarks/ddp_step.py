"""Times a DDP step on eight linear layers, beside the same step with no communication."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from model_timing import main
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import commbackend as cb

LAYERS, WIDTH, BATCH = 8, 1024, 32


def make_step(width: int, group: dist.ProcessGroup, communicates: bool) -> Callable[[], None]:
    layers = nn.Sequential(*(nn.Linear(width, width) for _ in range(LAYERS)))
    model = DistributedDataParallel(layers, process_group=group, gradient_as_bucket_view=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    inputs = torch.randn(BATCH, width)

    def step() -> None:
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()

    return step if communicates else cb.comm_off()(step)


if __name__ == "__main__":
    main(__doc__, make_step, WIDTH)
