"""What communication adds to a training step, and where the time goes.

commbackend run -n 2 examples/comm_cost.py
"""

import torch

import commbackend as cb

cb.init()
model = torch.nn.Sequential(torch.nn.Linear(1024, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 8))
batch = torch.randn(8 + 24 * cb.get_rank(), 1024)  # the higher ranks have more to do
outputs = torch.empty(cb.get_world_size(), 8)


def step() -> None:
    model.zero_grad()
    output = model(batch)
    output.square().mean().backward()
    for parameter in model.parameters():
        cb.all_reduce(parameter.grad, cb.ReduceOp.AVG)
    cb.all_gather_single(outputs, output.detach().mean(0))


cb.comm_cost(step, repeats=21)

cb.recorder.start()
for _ in range(100):
    step()
statistics = cb.recorder.statistics(across_ranks=True)
if cb.get_rank() == 0:
    print(f"\n{statistics}")
