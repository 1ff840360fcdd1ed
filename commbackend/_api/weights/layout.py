"""Which part of each tensor a rank holds, and the buckets in which the parts travel.

Every rank works out the same buckets from the same descriptions, so only their contents are sent.
"""

import collections
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._base.arithmetic import dtype_name
from ..._base.errors import MismatchError, name_ranks

# Large enough that the two calls for each cost little beside comparing it, and small enough that
# preparing the first and applying the last add little to a transfer's time.
BUCKET_BYTES = 16 << 20

#: A block of a tensor: the start and stop in each dim.
Box = tuple[tuple[int, int], ...]


class Shard(NamedTuple):
    """The block of a tensor that one rank holds. For a plain tensor it is all of it."""

    shape: tuple[int, ...]
    dtype: str
    box: Box
    #: The first name that the same memory has in the state dict. Tied weights travel once.
    first_name: str


class Manifest(NamedTuple):
    sends: bool
    shards: dict[str, Shard]

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> "Manifest":
        shards = {
            name: Shard(tuple(shape), dtype, tuple(map(tuple, box)), first_name)
            for name, (shape, dtype, box, first_name) in fields[1].items()
        }
        return cls(fields[0], shards)


class Bucket(NamedTuple):
    sender: int
    receivers: tuple[int, ...]
    dtype: torch.dtype
    #: Each a tensor's name and a block of it.
    pieces: list[tuple[str, Box]]
    numel: int


class LocalWeights:
    """This rank's tensors."""

    def __init__(self, weights: Mapping[str, Tensor] | torch.nn.Module, call: str) -> None:
        weights = weights.state_dict() if isinstance(weights, torch.nn.Module) else weights
        if not isinstance(weights, Mapping):
            raise TypeError(f"{call} takes a module or a state dict, not {type(weights).__name__}")
        self.shards: dict[str, Shard] = {}
        self._tensors: dict[str, Tensor] = {}
        self._scratch = torch.empty(BUCKET_BYTES, dtype=torch.uint8, device="cpu")
        first_names: dict[object, str] = {}
        for name, tensor in weights.items():
            local, box = _local_part(name, tensor, call)
            memory = (local.device, local.data_ptr(), local.dtype, local.stride())
            first_name = first_names.setdefault((*memory, tensor.shape, box), name)
            self.shards[name] = Shard(tuple(tensor.shape), dtype_name(local.dtype), box, first_name)
            self._tensors[name] = local

    def pack(self, bucket: Bucket) -> Tensor:
        """The bucket's bytes on the CPU, padded with zeros to whole words of 8.

        They are the tensor's own where that has this form. Otherwise the next call reuses them.
        """
        own = self._block(*bucket.pieces[0])
        is_packed = own.is_cpu and own.is_contiguous() and own.dtype == bucket.dtype
        if is_packed and own.nbytes == padded_size(bucket) and own.data_ptr() % 8 == 0:
            return own.resolve_conj().as_strided([own.numel()], [1]).view(torch.uint8)
        packed = self._scratch[: padded_size(bucket)]
        packed[bucket.numel * bucket.dtype.itemsize :] = 0
        for own, part in self._pairs(bucket, packed):
            part.copy_(own)
        return packed

    def unpack(self, bucket: Bucket, packed: Tensor) -> None:
        for own, part in self._pairs(bucket, packed):
            if not (own.is_cpu and own.data_ptr() == part.data_ptr()):
                own.copy_(part)

    def _pairs(self, bucket: Bucket, packed: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        elements, offset = packed.view(bucket.dtype), 0
        for name, box in bucket.pieces:
            own = self._block(name, box)
            yield own, elements[offset : offset + own.numel()].view(own.shape)
            offset += own.numel()

    def _block(self, name: str, box: Box) -> Tensor:
        spans = zip(box, self.shards[name].box, strict=True)
        index = tuple(slice(start - base, stop - base) for (start, stop), (base, _) in spans)
        return self._tensors[name][index]


def padded_size(bucket: Bucket) -> int:
    return -(-bucket.numel * bucket.dtype.itemsize // 8) * 8


def plan_buckets(manifests: Mapping[int, Manifest]) -> list[Bucket]:
    """`manifests` are by global rank. It raises if the two sides' tensors do not match."""
    senders = {rank: each.shards for rank, each in manifests.items() if each.sends}
    receivers = {rank: each.shards for rank, each in manifests.items() if not each.sends}
    _check_names(senders, receivers)
    routes = collections.defaultdict(list)
    planned = set()
    for name in dict.fromkeys(name for shards in senders.values() for name in shards):
        sources: dict[Box, int] = {}  # of the ranks that hold a block, the first sends it
        targets = collections.defaultdict(list)
        for rank, shard in _holders(name, senders):
            sources.setdefault(shard.box, rank)
        for rank, shard in _holders(name, receivers):
            targets[shard.box, shard.dtype].append(rank)
        _check_forms(name, _holders(name, senders), _holders(name, receivers))
        for (wanted, dtype), ranks in targets.items():
            overlaps = {sender: _overlap(box, wanted) for box, sender in sources.items()}
            if sum(map(_numel, overlaps.values())) != _numel(wanted):
                raise MismatchError(
                    f"the senders' shards of {name!r} do not make up what {name_ranks(ranks)} "
                    "holds; every rank that has a shard must call send_weights"
                )
            for sender, box in overlaps.items():
                memory = [manifests[rank].shards[name].first_name for rank in (sender, *ranks)]
                if _numel(box) and (piece := (sender, *ranks, *memory, box)) not in planned:
                    planned.add(piece)
                    routes[sender, tuple(ranks), getattr(torch, dtype)].append((name, box))
    return [bucket for route, pieces in routes.items() for bucket in _fill(*route, pieces)]


def _local_part(name: str, tensor: Any, call: str) -> tuple[Tensor, Box]:
    if not isinstance(name, str) or not isinstance(tensor, Tensor):
        kind = type(tensor).__name__
        raise TypeError(f"{call} takes tensors under names, but {name!r} holds a {kind}")
    local, starts = tensor.detach(), [0] * tensor.dim()
    if hasattr(local, "to_local"):  # a DTensor, which tells this to torch's checkpoints too
        chunks = local.__create_chunk_list__()  # type: ignore[attr-defined]
        local, starts = local.to_local(), chunks[0].offsets
        if not local.numel():
            return local, ((0, 0),) * tensor.dim()
        if [chunk.sizes for chunk in chunks] != [local.shape]:
            raise ValueError(f"{call}: this rank's shard of {name!r} is not one block")
    if local.is_meta or local.is_quantized or local.layout != torch.strided:
        raise ValueError(f"{call}: {name!r} is a meta, quantized or sparse tensor")
    return local, tuple((start, start + n) for start, n in zip(starts, local.shape, strict=True))


def _holders(name: str, sides: Mapping[int, Mapping[str, Shard]]) -> list[tuple[int, Shard]]:
    return [(rank, shards[name]) for rank, shards in sides.items() if name in shards]


def _check_names(
    senders: Mapping[int, Mapping[str, Shard]], receivers: Mapping[int, Mapping[str, Shard]]
) -> None:
    if not senders or not receivers:
        raise MismatchError(f"no rank has called {'recv' if senders else 'send'}_weights")
    sent, wanted = set().union(*senders.values()), set().union(*receivers.values())
    problems = [
        f"no {side} has {', '.join(map(repr, sorted(names)[:3]))}"
        + (f" and {len(names) - 3} more" if len(names) > 3 else "")
        for side, names in (("sender", wanted - sent), ("receiver", sent - wanted))
        if names
    ]
    if problems:
        raise MismatchError("; ".join(problems))


def _check_forms(
    name: str, senders: Sequence[tuple[int, Shard]], receivers: Sequence[tuple[int, Shard]]
) -> None:
    sender, sent = senders[0]
    for rank, shard in (*senders, *receivers):
        are_floats = all(getattr(torch, each.dtype).is_floating_point for each in (sent, shard))
        if shard.shape != sent.shape or not (shard.dtype == sent.dtype or are_floats):
            raise MismatchError(
                f"{name!r} is {sent.dtype} {list(sent.shape)} on rank {sender}, "
                f"but {shard.dtype} {list(shard.shape)} on rank {rank}"
            )


def _fill(
    sender: int, receivers: tuple[int, ...], dtype: torch.dtype, pieces: Sequence[tuple[str, Box]]
) -> Iterator[Bucket]:
    room, used = BUCKET_BYTES // dtype.itemsize, 0
    filling: list[tuple[str, Box]] = []
    for name, whole in pieces:
        for box in _split(whole, room):
            if _numel(box) >= room // 4:  # alone in a bucket, it needs no packing
                yield Bucket(sender, receivers, dtype, [(name, box)], _numel(box))
                continue
            if used + _numel(box) > room:
                yield Bucket(sender, receivers, dtype, filling, used)
                filling, used = [], 0
            filling.append((name, box))
            used += _numel(box)
    if filling:
        yield Bucket(sender, receivers, dtype, filling, used)


def _split(box: Box, room: int) -> Iterator[Box]:
    """Blocks of at most `room` elements: runs of whole rows, or parts of a row that is longer."""
    if _numel(box) <= room:
        yield box
        return
    (start, stop), row = box[0], box[1:]
    step = max(room // _numel(row), 1)
    for first in range(start, stop, step):
        for part in _split(row, room):
            yield ((first, min(first + step, stop)), *part)


def _overlap(one: Box, other: Box) -> Box:
    return tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(one, other, strict=True))


def _numel(box: Box) -> int:
    return math.prod(max(stop - start, 0) for start, stop in box)
