"""Turns users' tensors, whatever their strides, flags and overlaps, into what primitives take."""

import ctypes
import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from .torch_internals import storage_identity

PLAIN_TENSORS = frozenset({Tensor, torch.nn.Parameter})
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
#: A freed view's `data_ptr` is just its offset. A tensor whose address is above this is not freed.
ABOVE_OFFSETS = 1 << 38

#: Whether a tensor is a node in a graph, with no address or strides to show.
is_lazy: Callable[[Tensor], bool] = operator.attrgetter("is_xla")


class Staging:
    """Flat stand-ins for tensors: the tensor's own memory where possible, else a copy."""

    __slots__ = ("_copies",)

    def __init__(self) -> None:
        self._copies: list[tuple[Tensor, Tensor]] = []

    def input(self, tensor: Tensor, private: bool = False) -> Tensor:
        tensor = plain(tensor)
        if private or not is_dense(tensor):
            tensor = copy_values(_empty_like(tensor), tensor)
        return _flat(tensor)

    def output(self, tensor: Tensor, keep_values: bool = False) -> Tensor:
        tensor = plain(tensor)
        if is_dense(tensor):
            return _flat(tensor)
        copy = _empty_like(tensor)
        self._copies.append((tensor, copy))
        return _flat(copy_values(copy, tensor) if keep_values else copy)

    def write_back(self) -> None:
        for tensor, copy in self._copies:
            copy_values(tensor, copy)


class LazyStaging(Staging):
    """Always copies, which for lazy tensors is only an edge in a graph."""

    __slots__ = ()

    def input(self, tensor: Tensor, private: bool = False) -> Tensor:
        return plain(tensor).clone().reshape(-1)

    def output(self, tensor: Tensor, keep_values: bool = False) -> Tensor:
        copy = self.input(tensor)
        self._copies.append((plain(tensor), copy))
        return copy

    def write_back(self) -> None:
        for tensor, copy in self._copies:
            if copy.numel():
                tensor.copy_(copy.view(tensor.shape))


def flat_views(tensors: Sequence[Tensor]) -> list[Tensor] | None:
    """The usual case of staging, in which nothing is copied. None if some tensor needs more."""
    views = []
    for tensor in tensors:
        if type(tensor) is not Tensor or tensor.is_neg() or tensor.is_conj():
            return None
        if tensor.is_inference() and not torch.is_inference_mode_enabled():
            return None
        if tensor.stride() == (1,):
            views.append(tensor.data)
        elif tensor.is_contiguous():
            views.append(_flat(tensor.data))
        else:
            return None
    return views


def writing(tensors: Sequence[Tensor]) -> AbstractContextManager[object]:
    """A context in which these tensors, and views of them, may be written."""
    inference = any(tensor.is_inference() for tensor in tensors)
    return torch.inference_mode() if inference else nullcontext()


def plain(tensor: Tensor) -> Tensor:
    """The same memory outside autograd. Writing to it does not bump the version counter."""
    return without_subclass(tensor).data


def without_subclass(tensor: Tensor) -> Tensor:
    return tensor if type(tensor) in PLAIN_TENSORS else tensor.as_subclass(Tensor)


def copy_values(target: Tensor, source: Tensor) -> Tensor:
    """`copy_`, also for the storage-only dtypes (bits8, uint4, ...) that it has no kernel for."""
    dtype = target.dtype
    if dtype.is_complex or (dtype.itemsize > 1 and dtype.is_floating_point):
        return target.copy_(source)
    stand_in = _INTEGERS[dtype.itemsize]
    if dtype == stand_in or is_lazy(target) or target.is_neg() or source.is_neg():
        return target.copy_(source)
    target.view(stand_in).copy_(source.view(stand_in))
    return target


def fill(output: Tensor, input: Tensor) -> None:
    """Copies what fits of a flat input, and zeroes the rest."""
    count = min(output.numel(), input.numel())
    copy_values(output[:count], input[:count])
    if count < output.numel():
        rest = output[count:]
        (rest if is_lazy(rest) else rest.view(torch.uint8)).zero_()


def view_as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`view`, which refuses an empty tensor."""
    return tensor.view(dtype) if tensor.numel() else tensor.new_empty(0, dtype=dtype)


def bytes_of(tensor: Tensor) -> memoryview:
    """A dense tensor's contents without a copy, and without NumPy, which torch does not require."""
    tensor = tensor.cpu()
    array = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    array.owner = tensor  # type: ignore[attr-defined]
    return memoryview(array)


def equal_parts(tensor: Tensor, count: int) -> Sequence[Tensor]:
    return tensor.view(count, tensor.numel() // count).unbind()


def _empty_like(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)


def is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and not tensor.is_neg() and not tensor.is_conj()


def _flat(tensor: Tensor) -> Tensor:
    if tensor.stride() == (1,):
        return tensor
    # A lone element counts as contiguous with any stride, which `view(dtype)` then refuses.
    return tensor.view(-1) if tensor.numel() > 1 else tensor.as_strided((tensor.numel(),), (1,))


def extent(tensor: Tensor) -> tuple[int, int]:
    """The addresses from its first byte to just past its last."""
    if is_lazy(tensor):  # no address: all views of a storage get one place, beyond real memory
        place = storage_identity(tensor.untyped_storage()) << 64
        return place, place + bool(tensor.numel())
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    reach = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (reach + 1) * tensor.element_size()


def may_overlap(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    """Whether a tensor of `first` reaches into the extent of one of `second`."""
    if len(first) == 1 == len(second):
        (start, end), (other_start, other_end) = extent(first[0]), extent(second[0])
        return start < other_end and other_start < end and start < end and other_start < other_end
    ends = [0, 0]
    sides = [(*extent(t), side) for side, tensors in enumerate((first, second)) for t in tensors]
    for start, end, side in sorted(sides):
        if start < min(end, ends[1 - side]):
            return True
        ends[side] = max(ends[side], end)
    return False


def are_apart(views: Sequence[Tensor]) -> bool:
    """A quick answer for the usual call: whether these are two flat views that do not overlap."""
    if len(views) != 2:
        return False
    first, second = views
    distance = second.data_ptr() - first.data_ptr()
    return distance >= first.nbytes if distance > 0 else -distance >= second.nbytes


def is_freed(tensor: Tensor) -> bool:
    """Whether its storage was resized to nothing, as FSDP does. Its address is then its offset."""
    if not (tensor.is_cpu or tensor.is_cuda or tensor.is_xpu):  # a lazy tensor has no address
        return False
    return (
        tensor.data_ptr() in (0, tensor.storage_offset() * tensor.itemsize) and tensor.numel() > 0
    )


def share_elements(tensors: Sequence[Tensor]) -> bool:
    """Whether two elements, of one tensor or of two, are the same memory."""
    if len(tensors) == 1 and tensors[0].is_contiguous():
        return False
    if tensors and is_lazy(tensors[0]):  # views of one storage cannot be told apart
        written = [id(tensor) for tensor in tensors if tensor.numel()]
        return len(set(written)) < len(written)
    cluster: list[Tensor] = []
    cluster_end = 0
    for (start, end), index in sorted((extent(t), index) for index, t in enumerate(tensors)):
        if start == end:
            continue
        if start >= cluster_end:
            if _elements_overlap(cluster):
                return True
            cluster = []
        cluster.append(tensors[index])
        cluster_end = max(cluster_end, end)
    return _elements_overlap(cluster)


def _elements_overlap(tensors: Sequence[Tensor]) -> bool:
    """The exact test, for tensors whose address ranges interleave, as a matrix's columns do."""
    if not tensors or (len(tensors) == 1 and _has_no_self_overlap(tensors[0])):
        return False
    unit = min(tensor.element_size() for tensor in tensors)
    starts, ends = zip(*map(extent, tensors), strict=True)
    cells, wanted = (max(ends) - min(starts)) // unit, sum(t.nbytes for t in tensors) // unit
    if wanted > cells:
        return True
    touched = torch.zeros(cells, dtype=torch.bool, device="cpu")
    for tensor, start in zip(tensors, starts, strict=True):
        width = tensor.element_size() // unit
        strides = [*(step * width for step in tensor.stride()), 1]
        touched.as_strided((*tensor.shape, width), strides, (start - min(starts)) // unit).fill_(1)
    return int(touched.count_nonzero()) < wanted


def _has_no_self_overlap(tensor: Tensor) -> bool:
    reach = 0
    for step, count in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if count > 1 and step <= reach:
            return False
        reach += (count - 1) * step
    return True


def is_part_of(part: Tensor, whole: Tensor, index: int) -> bool:
    """Whether `part` is exactly the `index`-th equal part of `whole`: NCCL's in-place forms."""
    start = whole.data_ptr() + index * part.nbytes
    return part.data_ptr() == start and is_dense(part) and is_dense(whole)
