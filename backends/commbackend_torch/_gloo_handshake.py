"""The first step of a collective on Gloo, which compares the ranks' calls.

Gloo aborts the process on a message that is longer than its receive, but takes a shorter one. So
each rank keeps the same room for every peer, whatever the call, and sends each its term of the
tally. Data that fits in that room goes along, and needs no step of its own.
"""

import struct
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from commbackend import ReduceOp
from commbackend.plugin import CallTally, reduce_locally

from ._gloo_links import memory

_TERM = struct.Struct("<q8x")  # what follows is aligned for any dtype
# For all peers together: on 10 Gbit/s, about what another step would cost.
_ROOM_BYTES = 512 << 10

#: An all-to-all of bytes, given the output, the input and their split sizes.
Exchange = Callable[[Tensor, Tensor, list[int], list[int]], None]


class Handshake:
    """Each method raises if the calls differ, and then has written nothing."""

    def __init__(self, rank: int, size: int, exchange: Exchange) -> None:
        self.tally = CallTally(rank)
        self._rank, self._size, self._exchange = rank, size, exchange
        self._peers = [peer for peer in range(size) if peer != rank]
        self._room = _ROOM_BYTES // max(size - 1, 1) // _TERM.size * _TERM.size
        stride = _TERM.size + self._room
        self._strides = [stride * (peer != rank) for peer in range(size)]
        self._inbox = torch.empty(stride * len(self._peers), dtype=torch.uint8, device="cpu")
        inbox = memory(self._inbox)
        self._frames = {peer: inbox[index * stride :] for index, peer in enumerate(self._peers)}
        self._payloads = {peer: frame[_TERM.size :] for peer, frame in self._frames.items()}

    @property
    def is_due(self) -> bool:
        return self.tally.announced is not None

    def carries(self, tensor: Tensor) -> bool:
        """Whether a handshake is due that has room for it. One without room is made at once."""
        if self.is_due and tensor.nbytes > self._room:
            self.barrier()
        return self.is_due

    def barrier(self) -> None:
        self._run({})

    def broadcast(self, tensor: Tensor, root: int) -> None:
        data = memory(tensor)
        if root == self._rank:
            self._run(dict.fromkeys(self._peers, data))
        else:
            self._run({})
            data[:] = self._payloads[root][: len(data)]

    def all_gather(self, output: Tensor, input: Tensor) -> None:
        own, rows, width = memory(input), memory(output), input.nbytes
        self._run(dict.fromkeys(self._peers, own))
        for rank in range(self._size):
            rows[rank * width : (rank + 1) * width] = self._payloads.get(rank, own)[:width]

    def all_reduce(self, tensor: Tensor, op: ReduceOp) -> None:
        self._run(dict.fromkeys(self._peers, memory(tensor)))
        if count := tensor.numel():
            parts = [
                torch.frombuffer(payload, dtype=tensor.dtype, count=count)
                for payload in self._payloads.values()
            ]
            parts.insert(self._rank, tensor)
            tensor.copy_(reduce_locally(parts, op))

    def all_to_all(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[list[Tensor]]:
        """Moves the peers' parts that fit. It returns the outputs and the inputs, less those."""
        arriving, leaving = (
            {peer: memory(side[peer]) for peer in self._peers if side[peer].nbytes <= self._room}
            for side in (outputs, inputs)
        )
        self._run(leaving, outputs, inputs)
        for peer, output in arriving.items():
            output[:] = self._payloads[peer][: len(output)]
        nothing = inputs[0][:0]
        return [
            [nothing if peer in moved else part for peer, part in enumerate(side)]
            for side, moved in ((outputs, arriving), (inputs, leaving))
        ]

    def _run(self, payloads: Mapping[int, memoryview], *parts: Sequence[Tensor]) -> None:
        term = self.tally.enter(None, *parts)
        header, outbox, lengths = _TERM.pack(term), bytearray(), [0] * self._size
        for peer in self._peers:
            payload = payloads.get(peer, b"")
            outbox += header
            outbox += payload
            lengths[peer] = len(header) + len(payload)
        self._exchange(
            self._inbox, torch.frombuffer(outbox, dtype=torch.uint8), self._strides, lengths
        )
        total = term + sum(_TERM.unpack_from(frame)[0] for frame in self._frames.values())
        self.tally.check(total, self._size)
