"""Collectives that spread one rank's tensors."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._api.world import GroupLike
from ._buckets import BUCKET_BYTES, lanes, outside_autograd, plan, unpack
from ._pairing import Pairing, Rule
from ._parcel import Parcel, wrap
from ._peers import Peers, collective


@collective
def broadcast(
    tensor: Any, from_process: int = 0, *, group: GroupLike = None, weights_only: bool = False
) -> Any:
    """Overwrites each tensor with that of rank `from_process`, and returns the structure.

    Its other leaves are the source's too.
    """
    peers = Peers("broadcast", group, weights_only)
    root = peers.root("from_process", from_process)
    pairing = Pairing(peers, f"from_process={peers.ranks[root]}", tensor, Rule(in_place=True))
    _broadcast_tensors(peers, pairing.tensors, root)
    others = _send(peers, pairing.others, root) if pairing.others else {}
    return pairing.rebuild(pairing.tensors, others)


@collective
def broadcast_from(
    data: Any = None, src: int = 0, *, group: GroupLike = None, weights_only: bool = False
) -> Any:
    """Rank `src`'s data, of which the others need know nothing: what they pass is ignored.

    Tensors travel as they are, and tied ones stay tied. Everything else is pickled.
    """
    peers = Peers("broadcast_from", group, weights_only)
    return _send(peers, data, peers.root("src", src))


@collective
def copy_tensor_to_devices(
    tensor: Tensor | None = None, *, group: GroupLike = None, weights_only: bool = False
) -> Tensor:
    """The tensor that exactly one rank passes, on every rank."""
    peers = Peers("copy_tensor_to_devices", group, weights_only)

    def check() -> None:
        if not isinstance(tensor, Tensor | None):
            raise TypeError(f"{peers.name} takes a tensor or None, not {type(tensor).__name__}")

    peers.together("", check)
    owns = peers.share(tensor is not None)
    if sum(owns) != 1:
        values = ["a tensor" if owner else "None" for owner in owns]
        raise peers.mismatch("exactly one rank must pass a tensor", values)
    result: Tensor = _send(peers, tensor, owns.index(True))
    return result


def _send(peers: Peers, data: Any, root: int) -> Any:
    if peers.size == 1:
        return data
    is_root, arguments = peers.rank == root, f"src={peers.ranks[root]}"
    wrapped = peers.together(arguments, lambda: wrap(data, peers.weights_only) if is_root else None)
    box: list[Any] = [wrapped and wrapped[0]]
    peers.broadcast_objects(box, root)
    parcel: Parcel = box[0]
    # A receiver can run out of memory here, and lack a class below. All ranks hear of either.
    blocks = peers.together(arguments, lambda: wrapped[1] if wrapped else parcel.make_room(peers))
    routes = [peers.wire(block.device).type for block in blocks]
    if not peers.all_agree(routes):
        described = peers.compare(arguments, None, f"on {' and '.join(sorted(set(routes)))}")
        if len(set(described)) > 1:
            raise peers.mismatch("a rank lacks a device that the tensors are on", described)
    _broadcast_tensors(peers, blocks, root)
    return peers.together(
        arguments, lambda: data if is_root else parcel.unwrap(blocks, peers.weights_only)
    )


def _broadcast_tensors(peers: Peers, tensors: Sequence[Tensor], root: int) -> None:
    shapes = [tensor.shape for tensor in tensors]
    for lane in lanes(peers, tensors) if peers.size > 1 else ():
        for bucket in plan(lane, shapes, BUCKET_BYTES):
            with outside_autograd():
                parts = bucket.parts(tensors)
                direct = len(parts) == 1 and parts[0].device == lane.wire
                # Receivers pack too, so that they keep their values if broadcast is switched off.
                packed = parts[0] if direct else lane.pack(parts)
            peers.broadcast(packed, root)
            if not direct and peers.rank != root:
                unpack(packed, parts)
