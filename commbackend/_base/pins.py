"""Keeps a tensor's memory allocated while a call in the background uses it.

Holding the tensor is not enough: `untyped_storage().resize_(0)`, which FSDP calls, frees its memory
all the same. Only native code can share the allocation, so that comes from an entry point.
"""

import functools
from collections.abc import Callable
from importlib.metadata import distribution

from torch import Tensor

from .dense import plain, writing
from .torch_internals import storage_at


def pinned(tensor: Tensor) -> Tensor:
    """A stand-in over the same memory, which no resize reaches."""
    storage, pin = tensor.untyped_storage(), _find_pin()
    if not (pin and tensor.numel() and storage.resizable()):
        return tensor
    held = pin(tensor)
    memory = storage_at(storage.data_ptr(), storage.device, storage.nbytes())
    memory.pin = held
    with writing([tensor]):
        return plain(tensor).set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


@functools.cache
def _find_pin() -> Callable[[Tensor], object] | None:
    try:
        return distribution("commbackend").entry_points["pin"].load()  # type: ignore[no-any-return]
    except (KeyError, ImportError):  # the package was built without its extension
        return None
