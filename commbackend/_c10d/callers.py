"""Recognises some of torch's own calls, by looking for their code among the callers.

torch marks them in no way, and a user's call can have the very same arguments.
"""

import inspect
import sys
from collections.abc import Container
from types import CodeType, FrameType

import torch
import torch.distributed as dist

from .._base.torch_internals import new_group_helper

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
# From an op up to the caller in question lie a few of our functions, and a few of torch's.
_DEEPEST_CALLER = 16


def in_object_collective() -> bool:
    """The switches must not reach those: switched off, they would hand the unpickler zeros."""
    return _is_called_from(_OBJECT_COLLECTIVES)


def is_counting_for_join() -> bool:
    """Whether this is the all-reduce by which `Join` counts the ranks that are still training."""
    module = sys.modules.get("torch.distributed.algorithms.join")
    return module is not None and _is_called_from([module.Join.notify_join_context.__code__], 8)


def given_device_id() -> torch.device | None:
    """That of the group being made. Before 2.14, torch tells a backend only once it is built."""
    code = inspect.unwrap(new_group_helper).__code__ if new_group_helper else None
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code is not code:
        frame = frame.f_back
    return frame.f_locals.get("device_id") if frame else None


def _is_called_from(functions: Container[CodeType], depth: int = _DEEPEST_CALLER) -> bool:
    frame: FrameType | None = sys._getframe(2)
    for _ in range(depth):
        if frame is None or frame.f_code in functions:
            return frame is not None
        frame = frame.f_back
    return False
