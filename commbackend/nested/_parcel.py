"""Separates data into a pickle without tensors, and the blocks of memory that its tensors view."""

import io
import pickle
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.dense import without_subclass
from .._base.pickling import WEIGHTS_ONLY
from .._base.tree import Tree, show_path
from ._pairing import Shape, why_unsendable
from ._peers import Peers


class _Block(NamedTuple):
    shape: Shape
    dtype: torch.dtype
    device_type: str


class _View(NamedTuple):
    block: int
    #: Shape, strides and offset within the block, or None for the block as it is.
    geometry: tuple[Shape, Shape, int] | None
    is_parameter: bool
    requires_grad: bool


class _Slot:
    """Stands for a tensor among the leaves. It is no container, so that a `Tree` keeps it whole."""

    def __init__(self, number: int) -> None:
        self.number = number


class Parcel(NamedTuple):
    """All that a receiver needs to rebuild the data, except the contents of the blocks."""

    pickled: bytes
    blocks: list[_Block]
    views: list[_View]

    def make_room(self, peers: Peers) -> list[Tensor]:
        """Zeros, which is what a receiver is left with if broadcast is switched off."""
        devices = {kind: peers.own_device(kind) for kind in {b.device_type for b in self.blocks}}
        return [
            torch.zeros(shape, dtype=dtype, device=devices[kind])
            for shape, dtype, kind in self.blocks
        ]

    def unwrap(self, blocks: Sequence[Tensor], weights_only: bool) -> Any:
        tensors = []
        for block, geometry, is_parameter, requires_grad in self.views:
            tensor = (blocks[block].as_strided(*geometry) if geometry else blocks[block]).detach()
            tensor = torch.nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor
            tensors.append(tensor.requires_grad_(requires_grad))
        if weights_only:
            tree = Tree(WEIGHTS_ONLY.loads(self.pickled))
            return tree.map(lambda leaf: tensors[leaf.number] if type(leaf) is _Slot else leaf)
        return _Unpickler(self.pickled, tensors).load()


torch.serialization.add_safe_globals([Parcel, _Block, _Slot, _View])


def wrap(data: Any, weights_only: bool) -> tuple[Parcel, list[Tensor]]:
    """The parcel, and the blocks to send after it."""
    tree, pickler = Tree(data), _Pickler()  # the tree refuses what is cyclic or too deep
    try:
        pickled = pickler.save_restricted(tree) if weights_only else pickler.save(data)
    except Exception as error:
        raise TypeError(f"{_first_unpicklable(tree)} cannot be sent: {error}") from error
    tensors = [tensor for _, tensor in pickler.tensors.values()]
    values = [without_subclass(tensor).detach() for tensor in tensors]
    blocks: list[Tensor] = []
    views: dict[int, _View] = {}
    for block, members in _share_blocks(values):
        for index in members:
            value, tensor = values[index], tensors[index]
            geometry = None
            if _geometry(value) != _geometry(block):
                offset = int(value.storage_offset() - block.storage_offset())
                geometry = tuple(value.shape), value.stride(), offset
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            views[index] = _View(len(blocks), geometry, is_parameter, tensor.requires_grad)
        blocks.append(block)
    described = [_Block(tuple(block.shape), block.dtype, block.device.type) for block in blocks]
    ordered = [views[index] for index in range(len(tensors))]
    return Parcel(pickled, described, ordered), blocks


def _share_blocks(tensors: Sequence[Tensor]) -> Iterator[tuple[Tensor, list[int]]]:
    """Blocks, each with the tensors that view it. Tensors that overlap get one between them."""
    for cluster in _overlapping(tensors):
        by_geometry: dict[Hashable, list[int]] = {}
        for index in cluster:
            by_geometry.setdefault(_geometry(tensors[index]), []).append(index)
        distinct = [tensors[indices[0]] for indices in by_geometry.values()]
        if len(distinct) > 1:
            start = int(distinct[0].storage_offset())
            span = max(map(_end, distinct)) - start
            # A longer span is mostly other data, as it is between two columns of a matrix.
            if span <= sum(tensor.numel() for tensor in distinct):
                yield distinct[0].as_strided((span,), (1,), start), cluster
                continue
        yield from zip(distinct, by_geometry.values(), strict=True)


def _overlapping(tensors: Sequence[Tensor]) -> Iterator[list[int]]:
    """Groups the tensors whose extents chain together, each group in order of its offsets."""
    by_storage: dict[Hashable, list[int]] = {}
    for index, tensor in enumerate(tensors):
        key: Hashable = index
        if tensor.numel() and tensor.data_ptr():  # a lazy tensor has no address
            storage = tensor.untyped_storage().data_ptr()
            key = storage, tensor.device, tensor.dtype, tensor.is_conj(), tensor.is_neg()
        by_storage.setdefault(key, []).append(index)
    for indices in by_storage.values():
        cluster: list[int] = []
        end = 0
        for index in sorted(indices, key=lambda index: tensors[index].storage_offset()):
            if cluster and tensors[index].storage_offset() >= end:
                yield cluster
                cluster = []
            cluster.append(index)
            end = max(end, _end(tensors[index]))
        yield cluster


def _geometry(tensor: Tensor) -> Hashable:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def _end(tensor: Tensor) -> int:
    reach = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return int(tensor.storage_offset()) + reach + 1


def _first_unpicklable(tree: Tree) -> str:
    for path, leaf in zip(tree.paths(), tree.leaves, strict=True):
        try:
            _Pickler().dump(leaf)
        except Exception:
            return show_path(path)
    return "a container or a key of the data"


class _Pickler(pickle.Pickler):
    """Leaves a number for each tensor, even for one inside an object that is a leaf."""

    def __init__(self) -> None:
        self.file = io.BytesIO()
        self.tensors: dict[int, tuple[int, Tensor]] = {}
        super().__init__(self.file, protocol=5)

    def save(self, data: Any) -> bytes:
        self.dump(data)
        return self.file.getvalue()

    def save_restricted(self, tree: Tree) -> bytes:
        """For `weights_only`. A tensor inside a leaf stays there, and torch saves it."""

        def slot_or_leaf(leaf: Any) -> Any:
            number = self.persistent_id(leaf)
            return leaf if number is None else _Slot(number)

        return WEIGHTS_ONLY.dumps(tree.map(slot_or_leaf), pickle.DEFAULT_PROTOCOL)

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, Tensor):
            return None
        if problem := why_unsendable(value):
            raise TypeError(f"it is or holds {problem}")
        return self.tensors.setdefault(id(value), (len(self.tensors), value))[0]


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, tensors: Sequence[Tensor]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._tensors = tensors

    def persistent_load(self, number: int) -> Tensor:
        return self._tensors[number]
