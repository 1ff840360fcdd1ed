"""Times a token through 24 tensor-parallel MLP layers, beside the same with no communication."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from model_timing import main
from torch import nn

LAYERS, WIDTH = 24, 512


def make_step(width: int, group: dist.ProcessGroup, communicates: bool) -> Callable[[], None]:
    hidden = 4 * width // group.size()
    shards = [
        nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width, bias=False))
        for _ in range(LAYERS)
    ]

    @torch.inference_mode()
    def step() -> None:
        token = torch.ones(1, width)
        for shard in shards:
            partial = shard(token)
            if communicates:
                dist.all_reduce(partial, group=group)
            token = token + partial

    return step


if __name__ == "__main__":
    main(__doc__, make_step, WIDTH)
