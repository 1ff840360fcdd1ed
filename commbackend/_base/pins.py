"""Keeps a tensor's memory allocated while a call in the background uses it.

Holding the tensor is not enough: `untyped_storage().resize_(0)`, which FSDP calls, frees its memory
all the same. So while a call is pending, an attribute on the storage object shadows that method.
The replacement hands the old memory to the pending calls, and then resizes.
"""

import contextlib
import functools
import weakref
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .dense import plain, writing
from .torch_internals import lazy_clone, storage_at


class _Pin:
    """The pending calls on one storage hold it."""

    __slots__ = ("__weakref__", "old_memory", "storage")
    storage: UntypedStorage
    old_memory: Tensor


class _GuardedResize(weakref.ref[_Pin]):
    """The attribute. It refers weakly to the pin, and removes itself when that goes."""

    __slots__ = ("storage",)
    storage: UntypedStorage

    def __call__(self, size: int) -> Any:  # type: ignore[override]
        held, storage = _pin_of(self), self.storage
        storage.__dict__.pop("resize_", None)  # later calls use the new memory, and need a new pin
        if held and storage.resizable():
            # torch cannot clone what is page-locked or shared between processes in this way.
            with contextlib.suppress(RuntimeError):
                whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
                held.old_memory = lazy_clone(whole)
        return storage.resize_(size)


_pin_of = weakref.ref.__call__


def pin(tensor: Tensor) -> object:
    """While the result lives, the tensor's present memory stays allocated."""
    held = _Pin()
    held.storage = storage = tensor.untyped_storage()
    attributes = storage.__dict__
    # The callback runs no Python code, in which a Ctrl-C would be lost.
    guard = _GuardedResize(held, functools.partial(attributes.pop, "resize_"))
    guard.storage = storage
    if (existing := attributes.setdefault("resize_", guard)) is guard:
        return held
    del guard  # before the pin, or its callback would remove the attribute that is there
    if type(existing) is not _GuardedResize:
        return storage
    return _pin_of(existing) or pin(tensor)  # another thread's call may have just ended


def pinned(tensor: Tensor) -> Tensor:
    """A view of the same memory that stays valid if the original's storage is resized."""
    storage = tensor.untyped_storage()
    if not (tensor.numel() and storage.resizable()):
        return tensor
    memory = storage_at(storage.data_ptr(), storage.device, storage.nbytes())
    memory.pin = pin(tensor)
    with writing([tensor]):
        return plain(tensor).set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())
