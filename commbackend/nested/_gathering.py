"""Collectives that collect every rank's tensors."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from commbackend.plugin import parse_size

from .._api.world import GroupLike
from .._base.tree import Path
from ._buckets import BUCKET_BYTES, Bucket, Lane, lanes, plan, unpack
from ._leaves import is_column, is_empty, is_value, join_columns
from ._pairing import Pairing, Rule, Shape
from ._peers import Peers, collective

_JOINABLE = Rule(common=lambda shape: shape[1:], allows_blank=True)
_ANY_LENGTH = Rule(common=lambda shape: (len(shape), shape[1:]))
_SAME_DIMS = Rule(common=len)


@collective
@torch.no_grad()
def gather(tensor: Any, *, group: GroupLike = None, weights_only: bool = False) -> Any:
    """Joins the ranks' tensors on dim 0. They can differ in length; a 0-dim tensor is one row.

    Lists without tensors are joined too, and a number or a string becomes a list of each rank's.
    """
    peers = Peers("gather", group, weights_only)
    pairing = Pairing(peers, "", tensor, _JOINABLE)
    tensors, shapes = pairing.tensors, pairing.shapes
    even = shapes.count(shapes[0]) == peers.size
    limit = max(BUCKET_BYTES // peers.size, BUCKET_BYTES // 8)
    results: list[Any] = [None] * len(tensors)
    for lane in lanes(peers, tensors):
        if even:
            for bucket in plan(lane, shapes[0], limit):
                if bucket.window is None:
                    _join_evenly(peers, lane, bucket, pairing, results)
        rest = [leaf for leaf in lane.leaves if results[leaf] is None]
        slots: list[list[Any]] = [[None] * len(tensors) for _ in shapes] if rest else []
        for leaf in rest:
            rows = [math.prod(of_rank[leaf][:1]) for of_rank in shapes]
            results[leaf] = tensors[leaf].new_empty((sum(rows), *tensors[leaf].shape[1:]))
            for of_rank, slot in zip(slots, results[leaf].split_with_sizes(rows), strict=True):
                of_rank[leaf] = slot
        if rest:
            _collect(peers, lane._replace(leaves=rest), pairing, slots, None, limit)
    others = {
        path: join_columns(each) if all(map(is_column, each)) else each
        for path, each in _share_values(pairing).items()
    }
    return pairing.rebuild(results, others)


def _share_values(pairing: Pairing) -> dict[Path, list[Any]]:
    """Each rank's plain values, by path. Those that are empty on every rank are left out."""
    return {
        path: each
        for path, each in pairing.share_others(is_value).items()
        if not all(value is None for value in each) and not all(map(is_empty, each))
    }


def _join_evenly(
    peers: Peers, lane: Lane, bucket: Bucket, pairing: Pairing, results: list[Any]
) -> None:
    """For small leaves of one shape on all ranks: two torch calls each, whatever the ranks."""
    parts, shapes = bucket.parts(pairing.tensors), pairing.shapes[0]
    rows = peers.gather(lane.pack(parts), None)
    assert rows is not None
    widths = [part.numel() for part in parts]
    columns: Any = torch.split_with_sizes_copy(rows, widths, 1)  # type: ignore[func-returns-value]
    if lane.moves:
        columns = [column.to(part.device) for column, part in zip(columns, parts, strict=True)]
    for leaf, column in zip(bucket.leaves, columns, strict=True):
        results[leaf] = column.view(-1, *tuple(shapes[leaf])[1:])


@collective
def all_gather(
    data: Any,
    offload: bool = False,
    buffer_size: str | int = "32MiB",
    *,
    group: GroupLike = None,
    weights_only: bool = False,
) -> Any:
    """`data` with a list of every rank's tensor for each leaf. They can differ on dim 0.

    With `offload` the results are on the CPU, and the device holds `buffer_size` per rank at most.
    """
    return _gather_lists(Peers("all_gather", group, weights_only), data, None, offload, buffer_size)


@collective
def gather_to(
    data: Any,
    dst: int = 0,
    offload: bool = False,
    buffer_size: str | int = "32MiB",
    *,
    group: GroupLike = None,
    weights_only: bool = False,
) -> Any:
    """`all_gather`'s result on rank `dst`, and None on the others."""
    peers = Peers("gather_to", group, weights_only)
    return _gather_lists(peers, data, peers.root("dst", dst), offload, buffer_size)


@torch.no_grad()
def _gather_lists(
    peers: Peers, data: Any, root: int | None, offload: bool, buffer_size: str | int
) -> Any:
    size = parse_size(buffer_size)
    if size < 1:
        raise ValueError(f"{peers.name}: buffer_size must be at least 1 byte, not {buffer_size!r}")
    arguments = ("" if root is None else f"dst={peers.ranks[root]}, ") + f"buffer_size={size}"
    pairing = Pairing(peers, arguments, data, _ANY_LENGTH)
    receives = root in (None, peers.rank)

    def room(shapes: list[Shape]) -> list[Tensor]:
        # Not new_empty, which from an XLA tensor gives a CPU tensor without memory.
        return [
            torch.empty(shape, dtype=tensor.dtype, device="cpu" if offload else tensor.device)
            for tensor, shape in zip(pairing.tensors, shapes, strict=True)
        ]

    slots = [room(shapes) for shapes in pairing.shapes] if receives else []
    # Half for what arrives from each rank; the rest covers packing what this rank sends.
    limit = min(size // 2, BUCKET_BYTES)
    for lane in lanes(peers, pairing.tensors):
        _collect(peers, lane, pairing, slots, root, limit)
    results, others = [list(row) for row in zip(*slots, strict=True)], _share_values(pairing)
    return pairing.rebuild(results, others) if receives else None


def _collect(
    peers: Peers,
    lane: Lane,
    pairing: Pairing,
    slots: Sequence[Sequence[Tensor]],
    root: int | None,
    limit: int,
) -> None:
    """Fills `slots[rank][leaf]`. In each round every rank sends its next bucket, if it has one."""

    def exchange(buckets: Sequence[Bucket]) -> None:
        flat = lane.pack(buckets[peers.rank].parts(pairing.tensors))
        if padding := max(bucket.numel for bucket in buckets) - flat.numel():
            flat = torch.cat([flat, flat.new_zeros(padding)])
        rows = peers.gather(flat, root)
        if rows is not None:
            for row, bucket, of_rank in zip(rows, buckets, slots, strict=True):
                unpack(row, bucket.parts(of_rank))

    plans = [plan(lane, shapes, limit) for shapes in pairing.shapes]
    for buckets in itertools.zip_longest(*plans, fillvalue=Bucket((), 0)):
        exchange(buckets)  # a function, so that a round's buffers are freed before the next


@collective
def pad_across_processes(
    tensor: Any,
    dim: int = 0,
    pad_index: float = 0,
    pad_first: bool = False,
    *,
    group: GroupLike = None,
    weights_only: bool = False,
) -> Any:
    """Pads each tensor on `dim` to the longest of any rank. One without that dim stays as it is."""
    pairing = Pairing(
        Peers("pad_across_processes", group, weights_only), f"dim={dim}", tensor, _SAME_DIMS
    )
    results = list(pairing.tensors)
    for leaf, own in enumerate(pairing.tensors):
        if -own.dim() <= dim < own.dim():
            shape = list(own.shape)
            shape[dim] = max(shapes[leaf][dim] for shapes in pairing.shapes) - shape[dim]
            if shape[dim]:
                padding = own.new_full(shape, pad_index)
                results[leaf] = torch.cat([padding, own] if pad_first else [own, padding], dim)
    return pairing.rebuild(results)
