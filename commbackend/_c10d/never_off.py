"""Tells the calls of torch's object collectives, which the switches must not reach, from others.

Switched off, they would hand the unpickler zeros. torch marks them in no way, and a user's call can
have the very same arguments. So while a switch is off, and only then, this looks for their code
among the callers.
"""

import inspect
from types import FrameType

import torch.distributed as dist

_OBJECT_COLLECTIVES = {
    inspect.unwrap(function).__code__
    for function in (
        dist.all_gather_object,
        dist.gather_object,
        dist.broadcast_object_list,
        dist.scatter_object_list,
        dist.send_object_list,
        dist.recv_object_list,
    )
}
# From an op up to the object collective lie a few of our functions, and a few of torch's.
_DEEPEST_CALLER = 16


def in_object_collective() -> bool:
    frame: FrameType | None = inspect.currentframe()
    for _ in range(_DEEPEST_CALLER):
        if frame is None or frame.f_code in _OBJECT_COLLECTIVES:
            return frame is not None
        frame = frame.f_back
    return False
