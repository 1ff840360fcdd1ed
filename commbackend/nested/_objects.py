"""Collectives on Python objects. They unpickle what the peers send."""

import numbers
from typing import Any

from .._api.world import GroupLike
from ._peers import Peers, collective


@collective
def broadcast_object_list(
    object_list: list[Any],
    from_process: int = 0,
    *,
    group: GroupLike = None,
    weights_only: bool = False,
) -> list[Any]:
    """Replaces the list's entries with those of rank `from_process`, and returns it."""
    peers = Peers("broadcast_object_list", group, weights_only)
    peers.broadcast_objects(object_list, peers.root("from_process", from_process))
    return object_list


@collective
def gather_object(object: Any, *, group: GroupLike = None, weights_only: bool = False) -> list[Any]:
    """The ranks' lists, joined. Anything other than a list gives one entry per rank."""
    peers = Peers("gather_object", group, weights_only)
    values = peers.share(object)
    lists = [isinstance(value, list) for value in values]
    if all(lists):
        return [entry for value in values for entry in value]
    if any(lists):
        kinds = [type(value).__name__ for value in values]
        raise peers.mismatch("either every rank passes a list, or none does", kinds)
    return values


@collective
def gather_scalar(
    value: Any, dst: int = 0, *, group: GroupLike = None, weights_only: bool = False
) -> list[Any] | None:
    """Every rank's number, exact and in its own type, on rank `dst`; None on the others.

    A tensor of one element counts as its Python number.
    """
    peers = Peers("gather_scalar", group, weights_only)
    root = peers.root("dst", dst)

    def number() -> Any:
        if isinstance(value, numbers.Number):
            return value
        shape = getattr(value, "shape", None)
        if shape is None or any(size != 1 for size in shape):
            given = type(value).__name__ + ("" if shape is None else f" of shape {tuple(shape)}")
            raise TypeError(f"gather_scalar takes one number, not a {given}")
        return value.item()

    values = peers.share(peers.together(f"dst={peers.ranks[root]}", number))
    return values if peers.rank == root else None
