"""Sends and receives. They stand outside the order of collectives, so that none blocks another."""

import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ._calls import Call, Tensors, fill
from ._checks import Checks
from ._dense import Staging
from ._primitives import Message, Transfer
from ._store import poll
from ._work import Callback, HostWork


@dataclass
class P2POp:
    """One entry for `batch_isend_irecv`. `op` is `isend` or `irecv`, ours or torch's."""

    op: Callable[..., Any]
    tensor: Tensor
    peer: int | None = None
    group: Any = None
    tag: int = 0
    group_peer: int | None = None

    def __post_init__(self) -> None:
        if getattr(self.op, "__name__", None) not in ("isend", "irecv"):
            raise ValueError(f"a P2POp's op is isend or irecv, not {self.op!r}")


class PointToPoint(Call):
    family = "p2p"

    def __init__(
        self, checks: Checks, is_send: bool, tensor: Any, peer: Any, group_peer: Any, tag: Any
    ) -> None:
        tensors = [checks.tensor(tensor, "tensor")]
        super().__init__(checks, [] if is_send else tensors, tensors if is_send else [])
        self.is_send, self.tag = is_send, checks.tag(tag)
        checks.supported(self.engine, "p2p")
        if self.tag:
            checks.supported(self.engine, "tags")
        if is_send or peer is not None or group_peer is not None:
            self.root = checks.peer("dst" if is_send else "src", peer, group_peer)
        else:
            checks.supported(self.engine, "any_source")
            if self.engine.size == 1:
                raise ValueError(checks.problem("no other rank is there to receive from"))
        self._staging = Staging()

    @classmethod
    def from_op(cls, checks: Checks, op: Any) -> "PointToPoint":
        if not all(hasattr(op, field) for field in ("op", "tensor", "peer", "tag")):
            raise TypeError(checks.problem(f"each entry must be a P2POp, not {type(op).__name__}"))
        # torch's P2POp fills in both forms of the peer.
        group_peer = op.group_peer if op.peer is None or isinstance(op, P2POp) else None
        return cls(checks, op.op.__name__ == "isend", op.tensor, op.peer, group_peer, op.tag)

    def message(self) -> Message:
        """Stages the tensor. The stand-in lives as long as this call does."""
        with self._writing():
            stage = self._staging.input if self.is_send else self._staging.output
            self._flat = self.engine._movable(stage(self.tensors[0]))
        return Message(self.is_send, self._flat, self.root, self.tag)

    def may_overtake(self, other: "PointToPoint") -> bool:
        """Whether both could match the same call of a peer, so that their order matters."""
        same_peer = self.root == other.root or None in (self.root, other.root)
        return same_peer and (self.is_send, self.tag) == (other.is_send, other.tag)

    def finish(self) -> None:
        with self._writing():
            self._staging.write_back()

    def exchange(self, outputs: Tensors, inputs: Tensors) -> None:
        raise AssertionError("a transfer is started, not run")

    def skip(self, outputs: Tensors, inputs: Tensors) -> None:
        for output in outputs:
            fill(output, output[:0])

    def _writing(self) -> Any:
        return torch.inference_mode() if self.tensors[0].is_inference() else nullcontext()


def pair_with_self(
    checks: Checks, calls: Sequence[PointToPoint]
) -> list[tuple[PointToPoint, PointToPoint]]:
    """Each receive from this rank with the send that it matches. A batch can hold such pairs."""
    own = [call for call in calls if call.root == checks.group.rank]
    receives = sorted((call for call in own if not call.is_send), key=lambda call: call.tag)
    sends = sorted((call for call in own if call.is_send), key=lambda call: call.tag)

    def form(call: PointToPoint) -> tuple[object, ...]:
        return call.tag, call.tensors[0].dtype, call.tensors[0].numel()

    if [*map(form, receives)] != [*map(form, sends)]:
        text = "a rank sends to itself only in a batch that also holds the matching receive"
        raise ValueError(checks.problem(text))
    return list(zip(receives, sends, strict=True))


class LocalCopy(Transfer):
    """A transfer from a rank to itself, which is done as it starts."""

    def wait(self) -> None:
        return None

    def poll(self) -> bool:
        return True


class TransferWork(HostWork):
    """Ended by the first thread that waits for it, or by one of its own where none can."""

    def __init__(
        self, call: PointToPoint, transfer: Transfer, finish: Callable[["TransferWork"], None]
    ) -> None:
        super().__init__(call.name, call.result)
        self.call, self.transfer, self.sender = call, transfer, call.root
        self._finish = finish
        self._claim = threading.Lock()

    def is_completed(self) -> bool:
        if not self._ended and not self._claim.locked():
            ready = self.transfer.poll()
            if ready:
                self._end_here()
            elif ready is None and (thread := self._end_in_background()):
                thread.join(0.005)  # long enough to learn that the data has arrived already
        return self._ended

    def source_rank(self) -> int | None:
        if self.call.is_send or self.sender is None:
            return None
        return self.call.engine.ranks[self.sender]

    def _wait(self, seconds: float | None) -> bool:
        if seconds is None:
            self._end_here()
        elif not self._claim.locked() and self.transfer.poll() is not None:
            # The transport's own wait would fail the group once the group's timeout has passed.
            return poll(self.is_completed, seconds) and super()._wait(None)
        else:
            self._end_in_background()
        return super()._wait(seconds)

    def _when_done(self, callback: Callback) -> None:
        super()._when_done(callback)
        if self.call.engine.async_mode == "thread":
            self._end_in_background()
        else:
            self._end_here()

    def _end_here(self) -> None:
        if self._claim.acquire(blocking=False):
            self._run(lambda: self._finish(self))

    def _end_in_background(self) -> threading.Thread | None:
        if not self._claim.acquire(blocking=False):
            return None
        thread = threading.Thread(
            target=self._run,
            args=(lambda: self._finish(self),),
            name="commbackend-p2p",
            daemon=True,
        )
        thread.start()
        return thread
