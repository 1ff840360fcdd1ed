"""NumPy arrays and other DLPack buffers as tensors over the same memory."""

import contextlib
import sys
from types import SimpleNamespace
from typing import Any, Protocol

import torch
from torch import Tensor

_DLPACK_CPU = 1


class Buffer(Protocol):
    """A tensor, a NumPy array, or anything else that exports DLPack."""

    def __dlpack__(self) -> Any: ...


def is_buffer(value: object) -> bool:
    """Whether it exports DLPack, and is not a tensor already."""
    return hasattr(type(value), "__dlpack__") and not isinstance(value, Tensor)


def is_array(value: object) -> bool:
    """Whether it is a NumPy array. NumPy is optional, and torch has imported it if it is there."""
    return isinstance(value, getattr(sys.modules.get("numpy"), "ndarray", ()))


def as_tensor(buffer: Any, writable: bool = False) -> Tensor:
    """A tensor that shares the buffer's memory, and keeps it alive.

    Unless `writable`, it must only be read, and is a copy if torch cannot view the memory. Raises
    TypeError for elements that torch lacks, and ValueError for a buffer that it cannot write to.
    The text says what the buffer is, as in "a read-only array, ...".
    """
    if writable and _is_read_only(buffer):
        raise ValueError("a read-only array, which cannot be written to; pass a copy")
    if is_array(buffer):
        return _from_numpy(buffer, writable)
    try:
        array = _as_array(buffer)
        if array is None:
            return torch.from_dlpack(buffer)
    except Exception as error:  # each library refuses in its own way
        raise TypeError(f"a {type(buffer).__name__} that torch cannot view: {error}") from error
    return _from_numpy(array, writable)


def like(original: Any, tensor: Tensor) -> Any:
    """A result for `original`: a NumPy array over the tensor's memory if that was one."""
    if not is_array(original):
        return tensor
    if tensor.dtype is not getattr(torch, original.dtype.name, None) or original.dtype.kind != "V":
        return tensor.numpy()
    return tensor.view(getattr(torch, f"uint{8 * tensor.itemsize}")).numpy().view(original.dtype)


def _is_read_only(buffer: Any) -> bool:
    if is_array(buffer):
        return not buffer.flags.writeable
    # JAX's DLPack export does not say that its memory is immutable, but its memoryview does.
    with contextlib.suppress(Exception), memoryview(buffer) as view:
        return view.readonly
    try:
        buffer.__dlpack__()  # the first version of DLPack has no flag, so exporters must refuse
    except Exception as error:
        return "readonly" in str(error).lower().replace("-", "").replace(" ", "")
    return False


def _as_array(buffer: Any) -> Any:
    """NumPy's view, or None. It shows negative strides, on which some versions of torch abort."""
    if (numpy := sys.modules.get("numpy")) and buffer.__dlpack_device__()[0] == _DLPACK_CPU:
        with contextlib.suppress(BufferError, RuntimeError):  # NumPy lacks bfloat16
            return numpy.from_dlpack(buffer)
    return None


def _from_numpy(array: Any, writable: bool) -> Tensor:
    numpy = sys.modules["numpy"]
    if type(array) is numpy.ndarray and array.flags.behaved:  # aligned and writable
        with contextlib.suppress(TypeError, ValueError):
            return torch.from_numpy(array)
    if type(array) is not numpy.ndarray and hasattr(array, "mask"):
        raise TypeError("a masked array, whose mask would be lost; pass its filled()")
    dtype = getattr(torch, array.dtype.name, None)
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"an array of {array.dtype}, for which torch has no dtype")
    if obstacle := _obstacle(array):
        if writable:
            raise ValueError(f"an array with {obstacle}, which torch cannot write to; pass a copy")
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    # An alias that torch takes as it is: not read-only, and of one of NumPy's own dtypes, where
    # the array's may be an extension such as bfloat16.
    interface = array.__array_interface__
    plain = array.dtype.str if dtype.is_complex else f"u{array.itemsize}"
    interface.update(data=(interface["data"][0], False), typestr=plain, descr=[("", plain)])
    alias = numpy.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    return torch.from_numpy(alias).view(dtype)


def _obstacle(array: Any) -> str | None:
    if not array.dtype.isnative:
        return "non-native byte order"
    if not array.flags.aligned or any(step % array.itemsize for step in array.strides):
        return "unaligned elements"
    if not array.flags.c_contiguous and min(array.strides) < 0:
        return "negative strides"
    return None
