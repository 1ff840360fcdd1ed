"""`send_weights` and `recv_weights`.

A sender keeps each bucket as it last sent it, and broadcasts the difference with a checksum of the
result. Receivers keep nothing: one whose result has another checksum asks for that bucket whole. So
it does not matter why a receiver differs, be it new, behind, cut short or changed by its program.
"""

import dataclasses
import json
import weakref
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ..._base.errors import CommError, MismatchError
from ..._group.backend import Backend
from ..._group.state import state_of
from ..._runtime.work import Work
from ..world import GroupLike, resolve
from . import delta
from .layout import Bucket, LocalWeights, Manifest, padded_size, plan_buckets

# For whole buckets to one receiver. It keeps them apart from the program's own messages.
_TAG = 0x7765


def send_weights(weights: Mapping[str, Tensor] | torch.nn.Module, group: GroupLike = None) -> int:
    """Gives these weights to the group's ranks that call `recv_weights`. Returns the bytes sent.

    Every rank calls one of the two. The tensors can be DTensors, such as FSDP2's, if each rank
    with a shard sends. It keeps a copy on the CPU, so that next time only the changes travel.
    """
    return _transfer("send_weights", weights, resolve(group))


def recv_weights(weights: Mapping[str, Tensor] | torch.nn.Module, group: GroupLike = None) -> int:
    """Fills these tensors with those of `send_weights`, in place. Returns the bytes received.

    If it raises, they may be a mix of old and new until a later call returns.
    """
    return _transfer("recv_weights", weights, resolve(group))


@dataclasses.dataclass
class _History:
    """What is kept of a group's last transfer."""

    manifests: list[str]
    buckets: list[Bucket]
    #: On a sender, by index.
    sent: dict[int, Tensor] = dataclasses.field(default_factory=dict)


_histories: weakref.WeakKeyDictionary[Backend, _History] = weakref.WeakKeyDictionary()


def _transfer(call: str, weights: Mapping[str, Tensor] | torch.nn.Module, group: Backend) -> int:
    if group.rank < 0:
        raise ValueError(f"{call}: this rank is not in group {group.group_name!r}")
    for ended in [each for each in _histories if state_of(each).health.failure]:
        del _histories[ended]
    local, sends = LocalWeights(weights, call), call == "send_weights"
    history = _histories[group] = _agree(call, group, Manifest(sends, local.shards))
    try:
        return _Transfer(group, local, history).run()
    except BaseException as error:
        del _histories[group]
        state_of(group).health.abort_local(f"left {call} on {error!r}")
        if sends or not isinstance(error, CommError):
            raise
        text = f"{call} was cut short, so the tensors are a mix of old and new: {error}"
        raise type(error)(text, error.ranks) from error


def _agree(call: str, group: Backend, own: Manifest) -> _History:
    texts = [""] * group.size
    group.all_gather_object(texts, json.dumps(own), weights_only=True)
    if (history := _histories.get(group)) and history.manifests == texts:
        return history
    manifests = (Manifest.from_json(json.loads(text)) for text in texts)
    try:
        return _History(texts, plan_buckets(dict(zip(group.ranks, manifests, strict=True))))
    except MismatchError as error:
        raise MismatchError(f"{call} on group {group.group_name!r}: {error}") from None


class _Message(NamedTuple):
    bucket_index: int
    #: If the payload is as long as the bucket, it is the bucket itself, and needs no checksums.
    payload: Tensor
    checksums: list[int]
    pending: list[Work | None]


class _Transfer:
    def __init__(self, group: Backend, local: LocalWeights, history: _History) -> None:
        self._group, self._local = group, local
        self._buckets, self._sent = history.buckets, history.sent
        self._me = group.ranks[group.rank]
        self._device = torch.device("cpu") if "cpu" in group.device_types else group.device
        self._stale: list[int] = []
        self._bytes = 0

    def run(self) -> int:
        # While one bucket travels, its sender prepares the next and the receivers apply the last.
        earlier = None
        for index in range(len(self._buckets)):
            message = self._start(index)
            if earlier:
                self._finish(earlier)
            earlier = message
        if earlier:
            self._finish(earlier)
        self._resend_stale()
        return self._bytes

    def _start(self, index: int) -> _Message:
        """A header gives the payload's size, and its checksums."""
        group, sender = self._group, self._buckets[index].sender
        if sender == self._me:
            payload, checksums = self._encode(index)
            header = torch.tensor([len(payload), *checksums], device=self._device)
            pending = [group.broadcast(header, sender, async_op=True)]
            payload = payload.to(self._device)
        else:
            header = torch.full([1 + delta.CHECKSUMS], -1, device=self._device)
            pending = [group.broadcast(header, sender)]
            size, *checksums = header.tolist()
            if size < 0:
                raise CommError("weights cannot be sent while broadcast is switched off")
            payload = self._empty(size)
        if len(payload):
            pending.append(group.broadcast(payload, sender, async_op=True))
        return _Message(index, payload, checksums, pending)

    def _encode(self, index: int) -> tuple[Tensor, list[int]]:
        bucket, changes = self._buckets[index], None
        packed = self._local.pack(bucket)
        if index in self._sent:
            changes = delta.update(self._sent[index], packed, bucket.dtype.itemsize)
        else:
            with torch.inference_mode(False):  # or no later call outside it could update the copy
                self._sent[index] = packed.clone()
        if changes is None:
            return self._sent[index], [0] * delta.CHECKSUMS
        return changes, delta.checksums(packed)

    def _finish(self, message: _Message) -> None:
        bucket = self._buckets[message.bucket_index]
        for work in filter(None, message.pending):
            work.wait()
        if self._me == bucket.sender or self._me in bucket.receivers:
            self._bytes += len(message.payload)
        if self._me in bucket.receivers:
            with torch.inference_mode():  # which alone may write to a model that was loaded in it
                self._apply(bucket, message)

    def _apply(self, bucket: Bucket, message: _Message) -> None:
        packed = payload = message.payload.cpu()
        if len(payload) != padded_size(bucket):
            packed = self._local.pack(bucket)
            delta.apply(payload, packed, bucket.dtype.itemsize)
            if delta.checksums(packed) != message.checksums:
                self._stale.append(message.bucket_index)
                return
        if len(payload):
            self._local.unpack(bucket, packed)

    def _resend_stale(self) -> None:
        group, answers = self._group, [""] * self._group.size
        group.all_gather_object(answers, json.dumps(self._stale), weights_only=True)
        stale = zip(group.ranks, map(json.loads, answers), strict=True)
        requests = sorted((index, rank) for rank, indices in stale for index in indices)
        for index, receiver in requests:
            bucket = self._buckets[index]
            if self._me == bucket.sender:
                group.send(self._sent[index].to(self._device), receiver, _TAG)
            elif self._me == receiver:
                group.recv(packed := self._empty(padded_size(bucket)), bucket.sender, _TAG)
                with torch.inference_mode():
                    self._local.unpack(bucket, packed)
            self._bytes += padded_size(bucket) if self._me in (bucket.sender, receiver) else 0
        if requests:  # a sender that returns knows that every receiver has the weights
            group.barrier()

    def _empty(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self._device)
