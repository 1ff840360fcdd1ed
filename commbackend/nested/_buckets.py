"""Packs small tensors together and cuts large ones up, so that each exchange has a bounded size.

The plan follows from shapes alone, never from strides, so every rank makes the same one.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._base import torch_internals as internals
from ._pairing import Shape
from ._peers import Peers

BUCKET_BYTES = 8 << 20

Window = tuple[int | slice, ...]

# Allows writing to parameters and inference tensors, without bumping their version counters.
# `.data` would do the same, for one more torch call per leaf.
outside_autograd = internals.below_autograd


class Lane(NamedTuple):
    """The leaves that can share an exchange: one dtype, and one device (`wire`) to send from."""

    dtype: torch.dtype
    wire: torch.device
    leaves: Sequence[int]
    #: Whether some of them are on another device than the wire.
    moves: bool

    def pack(self, parts: list[Tensor]) -> Tensor:
        """The parts' values in one flat tensor on the wire. It can be a view of a lone part."""
        if not parts:
            return torch.empty(0, dtype=self.dtype, device=self.wire)
        with outside_autograd():
            flat: Tensor = internals.flatten_tensors(
                [part.to(self.wire) for part in parts] if self.moves else parts
            )
        return flat


class Bucket(NamedTuple):
    """Whole leaves, or one window of one leaf."""

    leaves: Sequence[int]
    numel: int
    window: Window | None = None

    def parts(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        if self.window is not None:
            return [tensors[self.leaves[0]][self.window]]
        return [tensors[leaf] for leaf in self.leaves]


def lanes(peers: Peers, tensors: Sequence[Tensor]) -> list[Lane]:
    devices = [tensor.device for tensor in tensors]
    dtypes = [tensor.dtype for tensor in tensors]
    wires = {device: peers.wire(device) for device in set(devices)}
    moves = any(device != wire for device, wire in wires.items())
    if len(wires) == 1 and len(set(dtypes)) == 1:
        return [Lane(dtypes[0], wires[devices[0]], range(len(tensors)), moves)]
    members: dict[tuple[torch.dtype, torch.device], list[int]] = {}
    for leaf, (dtype, device) in enumerate(zip(dtypes, devices, strict=True)):
        members.setdefault((dtype, wires[device]), []).append(leaf)
    return [Lane(dtype, wire, leaves, moves) for (dtype, wire), leaves in members.items()]


def plan(lane: Lane, shapes: Sequence[Shape], limit_bytes: int) -> list[Bucket]:
    """Buckets that cover the lane's elements. Each holds at least one, whatever the limit."""
    limit = max(1, limit_bytes // lane.dtype.itemsize)
    buckets: list[Bucket] = []
    waiting: list[int] = []
    filled = 0
    for leaf in lane.leaves:
        numel = math.prod(shapes[leaf])
        if numel > limit:
            buckets += (Bucket([leaf], n, window) for window, n in _windows(shapes[leaf], limit))
        elif numel:
            if filled + numel > limit:
                buckets.append(Bucket(waiting, filled))
                waiting, filled = [], 0
            waiting.append(leaf)
            filled += numel
    return [*buckets, Bucket(waiting, filled)] if waiting else buckets


def unpack(flat: Tensor, parts: list[Tensor]) -> None:
    """Fills the parts from the start of `flat`."""
    if parts:
        with outside_autograd():
            flat = flat.to(parts[0].device)  # one transfer for the bucket, not one for each part
            internals.copy_each(parts, internals.unflatten_tensors(flat, parts))


def _windows(shape: Shape, limit: int) -> Iterator[tuple[Window, int]]:
    """Runs of rows, on the first dim whose rows fit the limit."""
    dim = next(dim for dim in range(len(shape)) if math.prod(shape[dim + 1 :]) <= limit)
    width = math.prod(shape[dim + 1 :])
    step = limit // width
    for outer in itertools.product(*map(range, shape[:dim])):
        for start in range(0, shape[dim], step):
            yield (*outer, slice(start, start + step)), min(step, shape[dim] - start) * width
