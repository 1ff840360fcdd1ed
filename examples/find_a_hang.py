"""A job that hangs, and how the recorder and debug mode show why.

commbackend run -n 2 examples/find_a_hang.py
commbackend run -n 2 --debug examples/find_a_hang.py
"""

import time

import torch

import commbackend as cb

cb.init(timeout="2s")
cb.recorder.start()
rank = cb.get_rank()
gradient, loss = torch.ones(1024), torch.ones(1024)

try:
    cb.broadcast(gradient, src=0)
    # The first bug: the ranks sum different things. The sizes agree, so only debug mode sees it.
    if rank == 0:
        cb.all_reduce(loss)
    else:
        cb.all_reduce(gradient)
    # The second bug: rank 1 waits for a batch that never comes.
    if rank == 1:
        time.sleep(4)
    cb.all_reduce(gradient)
except cb.CommError as error:
    if rank == 0:
        print(f"{type(error).__name__}: {error}")
