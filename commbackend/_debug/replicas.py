"""Compares what ought to be the same on every rank, by digests."""

import hashlib
import numbers
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.agreement import mismatch
from .._base.arithmetic import dtype_name
from .._base.buffers import as_tensor, is_buffer
from .._base.dense import Staging, bytes_of
from .._base.errors import PeerError
from .._base.tree import Tree, show_path
from .._group.backend import Backend
from .._group.objects import from_each_rank


class _Fingerprint(NamedTuple):
    #: Of a DTensor, this rank's place on the mesh dims that it is not replicated on.
    shard: tuple[int, ...]
    text: str


_NOTHING = _Fingerprint((), "nothing")


def compare_replicas(group: Backend, subject: Any) -> None:
    failure, own = None, {}
    try:
        own = {name: _fingerprint(leaf) for name, leaf in _named_leaves(subject)}
    except Exception as error:  # the peers must not wait for this rank
        failure = error
    digest = hashlib.sha256(repr(own).encode()).digest()
    answers = from_each_rank(group, (digest, failure and repr(failure)))
    if failure:
        raise failure
    for rank, (_, cause) in zip(group.ranks, answers, strict=True):
        if cause:
            raise PeerError(f"check_replicas failed on rank {rank}: {cause}", [rank])
    if len(set(answers)) == 1:
        return
    lists = dict(zip(group.ranks, from_each_rank(group, own), strict=True))
    names = dict.fromkeys(name for listed in lists.values() for name in listed)
    differing = [(name, texts) for name in names if (texts := _differences(lists, name))]
    if differing:
        name, texts = differing[0]
        more = f" and {len(differing) - 1} more of {len(names)}" if differing[1:] else ""
        raise mismatch(f"the replicas differ at {name}{more}", [*texts], texts.values())


def _differences(lists: dict[int, dict[str, _Fingerprint]], name: str) -> dict[int, str] | None:
    """Each rank's text, among the first ranks that hold the same shard and differ."""
    prints = {rank: listed.get(name, _NOTHING) for rank, listed in lists.items()}
    by_shard: dict[tuple[int, ...], dict[int, str]] = {}
    for rank, (shard, text) in prints.items():
        by_shard.setdefault(() if _NOTHING in prints.values() else shard, {})[rank] = text
    return next((texts for texts in by_shard.values() if len(set(texts.values())) > 1), None)


def _named_leaves(subject: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(subject, torch.nn.parallel.DistributedDataParallel):
        subject = subject.module
    if isinstance(subject, torch.nn.Module):
        return ((f"parameter {name}", value) for name, value in subject.named_parameters())
    tree = Tree(subject)
    return zip(map(show_path, tree.paths()), tree.leaves, strict=True)


def _fingerprint(leaf: Any) -> _Fingerprint:
    shard: tuple[int, ...] = ()
    if isinstance(leaf, Tensor) and hasattr(leaf, "device_mesh"):
        sharded: Any = leaf
        places = zip(sharded.device_mesh.get_coordinate() or (), sharded.placements, strict=False)
        shard = tuple(place for place, placement in places if not placement.is_replicate())
        leaf = sharded.to_local()
    elif is_buffer(leaf):
        leaf = as_tensor(leaf)
    if not isinstance(leaf, Tensor):
        is_value = isinstance(leaf, numbers.Number | str | bytes | None)
        return _Fingerprint((), repr(leaf) if is_value else f"a {type(leaf).__name__}")
    digest = hashlib.sha256(bytes_of(Staging().input(leaf.detach().cpu()))).hexdigest()[:16]
    text = f"{dtype_name(leaf.dtype)} of shape {tuple(leaf.shape)}, digest {digest}"
    return _Fingerprint(shard, text)
