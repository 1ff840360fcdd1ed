"""Sends and receives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from .._base.buffers import Buffer
from .._base.dense import Staging, fill, writing
from .call import Call, Op, Tensors
from .checks import Checks
from .primitives import movable
from .transport import Message


@dataclass
class P2POp:
    """One entry for `batch_isend_irecv`. `op` is `isend` or `irecv`, ours or torch's."""

    op: Callable[..., Any]
    tensor: Buffer
    peer: int | None = None
    group: Any = None
    tag: int = 0
    group_peer: int | None = None

    def __post_init__(self) -> None:
        if getattr(self.op, "__name__", None) not in ("isend", "irecv"):
            raise ValueError(f"a P2POp's op is isend or irecv, not {self.op!r}")


class PointToPoint(Call):
    """A send or receive. Unlike a collective it is not `run`, but started and later finished."""

    def __init__(
        self, op: Op, check: Checks, tensor: Any, tag: Any, peer: Any, group_peer: Any
    ) -> None:
        self.is_send = is_send = op is SEND
        tensors = [check.tensor(tensor, "tensor", written=not is_send)]
        super().__init__(op, check, [] if is_send else tensors, tensors if is_send else [])
        self.tag = check.tag(tag)
        check.supported(self.transport, "p2p")
        if self.tag:
            check.supported(self.transport, "tags")
        if is_send or peer is not None or group_peer is not None:
            self.root = check.peer("dst" if is_send else "src", peer, group_peer)
        else:
            check.supported(self.transport, "any_source")
            if self.transport.size == 1:
                raise ValueError(check.problem("no other rank is there to receive from"))

    def message(self) -> Message:
        """Stages the tensor. The stand-in lives as long as this call does."""
        self._staging, tensor, at_most = Staging(), self.tensors[0], self.op is RECV_AT_MOST
        with writing(self.tensors):
            staged = (
                self._staging.input(tensor)
                if self.is_send
                else self._staging.output(tensor, at_most)
            )
            self.flat = movable(self.transport, staged)
        return Message(self.is_send, self.flat, self.root, self.tag, at_most)

    def finish(self) -> None:
        with writing(self.tensors):
            self._staging.write_back()

    def may_overtake(self, other: "PointToPoint") -> bool:
        """Whether both could match the same call of a peer, so that their order matters."""
        same_peer = self.root == other.root or None in (self.root, other.root)
        return same_peer and (self.is_send, self.tag) == (other.is_send, other.tag)


def read_batch(check: Checks, p2p_op_list: Any) -> list[tuple[Any, ...]]:
    """The op and the arguments that each P2POp, ours or torch's, stands for."""
    entries = []
    for each in check.sequence(p2p_op_list, "p2p_op_list"):
        try:
            op, tensor, tag, peer = each.op.__name__, each.tensor, each.tag, each.peer
        except AttributeError:
            text = f"each entry must be a P2POp, not {type(each).__name__}"
            raise TypeError(check.problem(text)) from None
        # torch's P2POp fills in both forms of the peer.
        group_peer = each.group_peer if peer is None or isinstance(each, P2POp) else None
        entries.append(("send" if op == "isend" else "recv", tensor, tag, peer, group_peer))
    return entries


def pair_with_self(
    check: Checks, calls: Sequence[PointToPoint]
) -> list[tuple[PointToPoint, PointToPoint]]:
    """Each receive from this rank with the send that it matches. A batch can hold such pairs."""
    own = [call for call in calls if call.root == check.group.rank]
    if not own:
        return []
    receives = sorted((call for call in own if not call.is_send), key=lambda call: call.tag)
    sends = sorted((call for call in own if call.is_send), key=lambda call: call.tag)

    def form(call: PointToPoint) -> tuple[object, ...]:
        return call.tag, call.tensors[0].dtype, call.tensors[0].numel()

    if [*map(form, receives)] != [*map(form, sends)]:
        text = "a rank sends to itself only in a batch that also holds the matching receive"
        raise ValueError(check.problem(text))
    return list(zip(receives, sends, strict=True))


def _never_run(call: Call, outputs: Tensors, inputs: Tensors) -> None:
    raise AssertionError("a transfer is started, not run")


def _leave_zeros(call: Call, outputs: Tensors, inputs: Tensors) -> None:
    fill(outputs[0], outputs[0][:0])


SEND = Op("send", "p2p", PointToPoint, _never_run)
RECV = Op("recv", "p2p", PointToPoint, _never_run, _leave_zeros)
#: torch.distributed's receive, which as on Gloo takes a shorter message too.
RECV_AT_MOST = Op("recv_at_most", "p2p", PointToPoint, _never_run, _leave_zeros)
