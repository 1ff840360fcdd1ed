"""`hybrid` on an engine other than `ucx`: up to each host's leader, across, and down again.

It calls the `do_` methods of its inner backends, so that a failure at either level comes here raw
and gets one roll call for the whole group.

Every collective opens with a handshake, which compares the ranks' calls before any transport sees
a size: Gloo aborts the process on a message that is too long. Small payloads ride along with it.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from commbackend import Backend, CommError, CommTimeoutError, PeerError, ReduceOp
from commbackend.plugin import COLLECTIVE_TAG, CallTally, Message, Transfer, reduce_locally

from ._hosts import Hosts

# Bounds the staging, and how long the other ranks wait for their leader without a sign of life.
# Each piece pays the network's latency, so a bucket of DDP's (25 MiB) should be a single one.
_PIECE_BYTES = 32 << 20
# A host's part of the handshake: a sum, then room for a payload that is aligned for any dtype.
_HEADER_BYTES = 16
_INLINE_BYTES = 1024

_LEADER = 0


class LeaderBackend(Backend):
    compares_calls = True

    _hosts: Hosts
    _local: Backend  # this host's ranks
    _network: Backend  # every rank, for messages from one to another
    _leaders: Backend  # only a leader has it
    _inner: Sequence[Backend] = ()
    _saw_culprit = False

    def _connect_leaders(self, inter: str, network: Backend) -> None:
        """The rest of `do_connect`, once there are `_hosts` and `_local`."""
        self._tally, self._network, hosts = CallTally(self.rank), network, self._hosts
        if hosts.leads:
            alike = hosts.count == self.size
            self._leaders = self._network if alike else self._join(inter, hosts.leaders, "leaders")
        self.unsupported = self._network.unsupported  # type: ignore[misc]

    def do_abort(self, cause: CommError) -> None:
        self._local.do_abort(cause)
        # A rank that saw its neighbour die keeps its links up during the roll call, so that its
        # word comes first. The other hosts could only guess among the ranks that are silent.
        if self._saw_culprit and not cause.ranks:
            self._saw_culprit = False
            return
        for engine in self._inner[1:]:
            engine.do_abort(cause)

    def do_close(self) -> None:
        for engine in reversed(self._inner):
            engine.destroy_process_group()

    def do_set_timeout(self, seconds: float) -> None:
        for engine in self._inner:
            engine.timeout = seconds
            engine.do_set_timeout(seconds)

    def do_announce(self, call: tuple[object, ...]) -> None:
        self._tally.announced = call

    def do_skip(self) -> None:
        self._tally.skip()

    def do_enter_worker(self) -> None:
        for engine in self._inner:
            engine.do_enter_worker()

    def dead_ranks(self) -> Sequence[int]:
        nearby = [self._hosts.neighbours[position] for position in self._local.dead_ranks()]
        return sorted({*nearby, *self._network.dead_ranks()})

    def can_move(self, dtype: torch.dtype) -> bool:
        return self._local.can_move(dtype)

    def can_reduce(self, dtype: torch.dtype, op: ReduceOp) -> bool:
        # A mean of means is no mean, and 8 bits are too few to round a partial result to.
        if op is ReduceOp.AVG or (dtype.is_floating_point and dtype.itemsize == 1):
            return False
        return self._local.can_reduce(dtype, op) and self._network.can_reduce(dtype, op)

    # Neighbours' messages take the network too: a receive from any source must have one place to
    # wait, and a sender cannot know which kind of receive it will meet.

    def do_isend(self, tensor: Tensor, dst: int, tag: int) -> Transfer:
        return self._network.do_isend(self._for_network(tensor), dst, tag)

    def do_irecv(
        self, tensor: Tensor, src: int | None, tag: int, at_most: bool = False
    ) -> Transfer:
        message = Message(False, self._for_network(tensor), src, tag, at_most)
        return self._network.do_batch([message])[0]

    def do_batch(self, messages: Sequence[Message]) -> list[Transfer]:
        return self._network.do_batch(
            [dataclasses.replace(each, tensor=self._for_network(each.tensor)) for each in messages]
        )

    def do_barrier(self) -> None:
        with self._failing_together():
            self._handshake(("barrier",))

    def do_all_reduce(self, tensor: Tensor, op: ReduceOp) -> None:
        call = ("all_reduce", op.name, tensor.dtype, tensor.numel())
        with self._failing_together():
            if 0 < tensor.nbytes <= _INLINE_BYTES:
                self._all_reduce_inline(call, tensor, op)
                return
            self._handshake(call)
            for piece in _pieces(tensor):
                self._all_reduce_piece(piece, op)

    def do_reduce(self, tensor: Tensor, op: ReduceOp, root: int) -> None:
        with self._failing_together():
            self._handshake(("reduce", op.name, tensor.dtype, tensor.numel(), root))
            for piece in _pieces(tensor):
                self._all_reduce_piece(piece if self.rank == root else piece.clone(), op)

    def do_broadcast(self, tensor: Tensor, root: int) -> None:
        call = ("broadcast", tensor.dtype, tensor.numel(), root)
        hosts, data = self._hosts, _bytes(tensor)
        origin, position = hosts.places[root]

        def load(room: Tensor) -> None:
            if origin == hosts.own:
                self._local.do_broadcast(room[: len(data)].copy_(data), position)

        with self._failing_together():
            if len(data) <= _INLINE_BYTES:
                payloads = self._handshake(call, load)
                if self.rank != root:
                    data.copy_(payloads[origin, : len(data)])
                return
            self._handshake(call)
            for piece in _pieces(data):
                if origin == hosts.own:
                    self._local.do_broadcast(piece, position)
                if hosts.leads:
                    self._leaders.do_broadcast(piece, origin)
                if origin != hosts.own:
                    self._local.do_broadcast(piece, _LEADER)

    def do_all_gather(self, output: Tensor, input: Tensor) -> None:
        call = ("all_gather", input.dtype, input.numel())
        hosts, own = self._hosts, _bytes(input)
        rows = _bytes(output).view(self.size, len(own))
        with self._failing_together():
            if len(own) * max(hosts.sizes) <= _INLINE_BYTES:
                self._all_gather_inline(call, rows, own)
                return
            self._handshake(call)
            for columns, piece in self._side_by_side(rows, own):
                direct = hosts.in_rank_order and columns.is_contiguous()
                staged = columns if direct else columns.new_empty(columns.shape)
                self._all_gather_piece(staged.view(-1), piece)
                if not direct:
                    for rank, row in zip(hosts.order, staged, strict=True):
                        columns[rank].copy_(row)

    def do_reduce_scatter(self, output: Tensor, input: Tensor, op: ReduceOp) -> None:
        hosts, rows = self._hosts, input.view(self.size, output.numel())
        with self._failing_together():
            self._handshake(("reduce_scatter", op.name, output.dtype, output.numel()))
            for columns, piece in self._side_by_side(rows, output):
                staged = torch.cat([columns[rank] for rank in hosts.order])
                self._local.do_reduce(staged, op, _LEADER)
                parts = self._reduce_scatter_across(staged, op) if hosts.leads else ()
                self._local.do_scatter(piece, parts, _LEADER)

    def do_all_to_all(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        hosts = self._hosts
        remote = [
            Message(is_send, _bytes(tensors[peer]), peer, COLLECTIVE_TAG)
            for is_send, tensors in ((False, outputs), (True, inputs))
            for peer, (host, _) in hosts.places.items()
            if host != hosts.own and tensors[peer].numel()
        ]
        with self._failing_together():
            self._handshake(("all_to_all",), parts=(outputs, inputs))
        transfers = self._network.do_batch(remote)
        with self._failing_together():
            self._local.do_all_to_all(
                [outputs[rank] for rank in hosts.neighbours],
                [inputs[rank] for rank in hosts.neighbours],
            )
        for transfer in transfers:
            transfer.wait()

    def _handshake(
        self,
        call: object,
        load: Callable[[Tensor], None] | None = None,
        parts: Sequence[Sequence[Tensor]] = (),
    ) -> Tensor:
        """A barrier that raises if the calls differ. It returns a row of payload for each host.

        `load` puts this host's payload in the leader's room. It runs on all the host's ranks, and
        only if they agree.
        """
        hosts, tally = self._hosts, self._tally
        frames = torch.zeros(
            hosts.count, _HEADER_BYTES + _INLINE_BYTES, dtype=torch.uint8, device="cpu"
        )
        headers, payloads = frames[:, :_HEADER_BYTES].view(torch.int64), frames[:, _HEADER_BYTES:]
        own_sum = headers[hosts.own, :1].fill_(tally.enter(call, *parts))
        self._local.do_all_reduce(own_sum, ReduceOp.SUM)
        if load and tally.agrees(int(own_sum), len(hosts.neighbours)):
            load(payloads[hosts.own])
        if hosts.leads:
            self._leaders.do_all_gather(frames.view(-1), frames[hosts.own])
        self._local.do_broadcast(frames.view(-1), _LEADER)
        tally.check(int(headers.sum()), self.size)
        return payloads

    def _all_reduce_inline(self, call: object, tensor: Tensor, op: ReduceOp) -> None:
        def load(room: Tensor) -> None:
            own = room[: tensor.nbytes].view(tensor.dtype).copy_(tensor)
            self._local.do_reduce(own, op, _LEADER)

        partials = self._handshake(call, load)[:, : tensor.nbytes].view(tensor.dtype)
        tensor.copy_(reduce_locally(partials.unbind(), op))

    def _all_reduce_piece(self, piece: Tensor, op: ReduceOp) -> None:
        self._local.do_reduce(piece, op, _LEADER)
        if self._hosts.leads:
            self._leaders.do_all_reduce(piece, op)
        self._local.do_broadcast(piece, _LEADER)

    def _all_gather_inline(self, call: object, rows: Tensor, own: Tensor) -> None:
        hosts, width = self._hosts, len(own)

        def load(room: Tensor) -> None:
            self._local.do_all_gather(room[: width * len(hosts.neighbours)], own)

        payloads = self._handshake(call, load)
        blocks = [payloads[host, : size * width] for host, size in enumerate(hosts.sizes)]
        rows[hosts.order] = torch.cat(blocks).view(self.size, width)

    def _all_gather_piece(self, staged: Tensor, piece: Tensor) -> None:
        hosts = self._hosts
        blocks = hosts.blocks(staged)
        self._local.do_all_gather(blocks[hosts.own], piece)
        if hosts.leads and hosts.even:
            self._leaders.do_all_gather(staged, blocks[hosts.own])
        elif hosts.leads:
            self._leaders.do_all_gather_list(blocks, blocks[hosts.own].clone())
        self._local.do_broadcast(staged, _LEADER)

    def _reduce_scatter_across(self, staged: Tensor, op: ReduceOp) -> Sequence[Tensor]:
        """On a leader: the results of its host's ranks."""
        hosts = self._hosts
        blocks = hosts.blocks(staged)
        reduced = torch.empty_like(blocks[hosts.own])
        if hosts.even:
            self._leaders.do_reduce_scatter(reduced, staged, op)
        else:
            self._leaders.do_reduce_scatter_list(reduced, blocks, op)
        return reduced.view(len(hosts.neighbours), -1).unbind()

    def _side_by_side(self, rows: Tensor, own: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """The same piece of every rank's row, and of this rank's tensor."""
        return zip(_pieces(rows, self.size), _pieces(own, self.size), strict=True)

    def _for_network(self, tensor: Tensor) -> Tensor:
        return tensor if self._network.can_move(tensor.dtype) else _bytes(tensor)

    def _join(self, spec: str, group_ranks: Sequence[int], role: str) -> Backend:
        engine = self.new_inner(spec, group_ranks, role)
        self._inner = [*self._inner, engine]
        return engine

    @contextlib.contextmanager
    def _failing_together(self) -> Iterator[None]:
        """Sends every failure to the group's roll call, since neither level sees the whole group.

        A rank that times out in shm, for one, only knows that its leader is waiting too.
        """
        try:
            yield
        except (CommTimeoutError, TimeoutError) as error:
            self._local.do_abort(CommTimeoutError(str(error)))  # so the neighbours time out too
            raise TimeoutError(str(error)) from error
        except CommError as error:
            lost = ConnectionError(str(error))
            if isinstance(error, PeerError) and error.ranks:
                self._saw_culprit = True
                lost.suspects = [*map(self.ranks.index, error.ranks)]  # type: ignore[attr-defined]
            raise lost from error
        except ConnectionError as error:
            # The leaders' engine counts hosts, and a host's link also ends if any rank there dies.
            if links := getattr(error, "suspects", None):
                members = self._hosts.members
                error.suspects = [rank for host in links for rank in members[host]]  # type: ignore[attr-defined]
            raise


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8) if tensor.numel() else tensor.new_empty(0, dtype=torch.uint8)


def _pieces(tensor: Tensor, rows: int = 1) -> Sequence[Tensor]:
    """Cuts the last dim, so that `rows` rows of a piece fit in the staging."""
    width = max(1, _PIECE_BYTES // tensor.element_size() // rows)
    return tensor.split(width, -1) if tensor.numel() else ()
