"""Gloo: CPU tensors over TCP, on any number of hosts."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d

from commbackend import Backend, BackendUnavailableError, CommError, ConfigError, ReduceOp
from commbackend._base import torch_internals as internals
from commbackend.plugin import COLLECTIVE_TAG, Matcher, Message, Transfer, find_route, parse_bool

from ._adapter import FLOATS, INTEGERS, TorchBackend, options, translate
from ._gloo_connect import Attempt
from ._gloo_handshake import Handshake
from ._gloo_links import COLLECTIVES_TAG, GlooTransfer, Links
from ._gloo_mailbox import Mailbox
from ._gloo_threads import WaitQueue

# Where Gloo needs a scratch copy of a tensor, it is given no more than this.
_SCRATCH_BYTES = 8 << 20
_GLOO_SECONDS = 15
_CONNECT_ROUNDS, _CONNECT_ROUND_SECONDS = 8, 1.0
# Gloo is given these as bytes. They keep their dtypes until then, so that a receive can compare.
_AS_BYTES = (
    *(torch.bool, torch.int16, torch.uint16, torch.uint32, torch.uint64),
    *(torch.complex64, torch.complex128),
)


class TorchGlooBackend(TorchBackend):
    """CPU tensors over TCP.

    Gloo's reduce_scatter is a whole all_reduce, and its gather, scatter and coalesced forms copy
    everything at once, so those are left to the framework's defaults.
    """

    priority = 10
    option_parsers = {"compare": parse_bool}  # noqa: RUF012
    compares_calls = True
    # Its MIN and MAX keep or drop a NaN according to which rank holds it.
    _float_ops = (ReduceOp.SUM, ReduceOp.PRODUCT)
    _integer_ops = tuple(op for op in ReduceOp if op is not ReduceOp.AVG)

    _links: Links | None = None
    _mailbox: Mailbox | None = None

    @classmethod
    def unavailable_reason(cls) -> str | None:
        if dist.is_gloo_available():
            return None
        return f"torch {torch.__version__} was built without Gloo; install an official build"

    @classmethod
    def details(cls) -> Mapping[str, str]:
        return {"torch": str(torch.__version__)}

    def do_connect(self) -> None:
        # Made first, while the peers can still be told that an interface is wrong.
        self._devices = self._create_devices()
        self._compares = self.options.get("compare", True)
        if len(set(choices := self.share(self._compares))) > 1:
            off = [rank for rank, on in zip(self.ranks, choices, strict=True) if not on]
            raise ConfigError(f"gloo(compare=false) is for all ranks or none, not only {off}", off)
        self._handshake = Handshake(self.rank, self.size, self._exchange_frames)
        super().do_connect()
        self._links = Links(self._group, self.rank, self.size, self.timeout)
        self._mailbox = Mailbox(self._links, Matcher(self))

    def do_set_timeout(self, seconds: float) -> None:
        if links := self._links:
            links.timeout = seconds
            self._group._set_default_timeout(timedelta(seconds=seconds))

    def do_abort(self, cause: CommError) -> None:
        if links := self._links:
            links.cut()

    def do_close(self) -> None:
        if links := self._links:
            links.close()
            if links.abandoned is not None and not links.abandoned.is_completed():
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._group))  # never destructed
        self._group = self._links = self._mailbox = None
        self._devices = []

    def dead_ranks(self) -> Sequence[int]:
        return links.dead_peers() if (links := self._links) else ()

    def can_move(self, dtype: torch.dtype) -> bool:
        return dtype in _AS_BYTES or super().can_move(dtype)

    def do_isend(self, tensor: Tensor, dst: int, tag: int) -> Transfer:
        return self.do_batch([Message(True, tensor, dst, tag)])[0]

    def do_irecv(self, tensor: Tensor, src: int | None, tag: int) -> Transfer:
        return self.do_batch([Message(False, tensor, src, tag)])[0]

    def do_batch(self, messages: Sequence[Message]) -> list[Transfer]:
        mailbox, links = self._mailbox, self._open_links()
        assert mailbox
        in_turn = WaitQueue(links.waiters)

        def start(message: Message) -> Transfer:
            if message.tag != COLLECTIVE_TAG:
                return mailbox.send(message) if message.is_send else mailbox.receive(message)
            # A collective's parts need no envelopes: its sizes are compared as a whole.
            assert message.peer is not None
            transfer = GlooTransfer(links, message.peer)
            post = links.send if message.is_send else links.recv
            in_turn.add(post(message.tensor, message.peer, COLLECTIVES_TAG), transfer.end_with_work)
            return transfer

        return [*map(start, messages)]

    def do_announce(self, call: tuple[object, ...]) -> None:
        if self._compares and self.size > 1:
            self._handshake.tally.announced = call

    def do_skip(self) -> None:
        self._handshake.tally.skip()

    def do_all_to_all(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        if self._handshake.is_due:
            outputs, inputs = self._handshake.all_to_all(outputs, inputs)
        super().do_all_to_all(outputs, inputs)

    def do_all_to_all_single(self, output: Tensor, input: Tensor) -> None:
        if self._handshake.is_due:  # at any size: a peer may have been given split sizes
            Backend.do_all_to_all_single(self, output, input)
        else:
            super().do_all_to_all_single(_native(output), _native(input))

    def do_barrier(self) -> None:
        if self._handshake.is_due:
            self._handshake.barrier()
        else:
            super().do_barrier()

    def do_broadcast(self, tensor: Tensor, root: int) -> None:
        if self._handshake.carries(tensor):
            self._handshake.broadcast(tensor, root)
        else:
            super().do_broadcast(_native(tensor), root)

    def do_all_gather(self, output: Tensor, input: Tensor) -> None:
        if self._handshake.carries(input):
            self._handshake.all_gather(output, input)
        elif output.nbytes > _SCRATCH_BYTES:
            Backend.do_all_gather(self, output, input)
        else:
            super().do_all_gather(_native(output), _native(input))

    def do_all_reduce(self, tensor: Tensor, op: ReduceOp) -> None:
        if self._handshake.carries(tensor):
            self._handshake.all_reduce(tensor, op)
        else:
            super().do_all_reduce(tensor, op)

    def do_reduce(self, tensor: Tensor, op: ReduceOp, root: int) -> None:
        if self._handshake.carries(tensor):
            self._handshake.all_reduce(tensor if self.rank == root else tensor.clone(), op)
            return
        # Gloo leaves partial sums in every rank's tensor.
        for piece in tensor.split(_SCRATCH_BYTES // tensor.element_size()):
            super().do_reduce(piece if self.rank == root else piece.clone(), op, root)

    def _exchange_frames(self, inbox: Tensor, outbox: Tensor, *split_sizes: list[int]) -> None:
        start = self._method("all_to_all_single", "alltoall_base")
        self._run(start, inbox, outbox, *split_sizes, options(c10d.AllToAllOptions))

    def _create_devices(self) -> list[Any]:
        """Each one listens on its address for as long as the group lives."""
        gloo: Any = dist.ProcessGroupGloo
        self._route = route = find_route(self, "GLOO_SOCKET_IFNAME")
        try:
            if route.address:
                return [gloo.create_device(hostname=route.address)]
            named = [gloo.create_device(interface=name) for name in route.interfaces]
            return named or [gloo.create_default_device()]
        except RuntimeError as error:
            raise self._unreachable(error) from error

    def _create_group(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
        # Every rank is ready by now, and waiting in the store for a dead one blocks the store.
        seconds = min(timeout.total_seconds(), _GLOO_SECONDS + size / 2)
        attempt = Attempt(self._connector(store, rank, size, seconds), seconds)
        for _ in range(_CONNECT_ROUNDS + size // 2):
            # This names a rank that is lost or stopped, which is no fault of the network's.
            have_ended = self.share(attempt.ends_within(_CONNECT_ROUND_SECONDS))
            if all(have_ended):
                break
        stuck = [peer for peer, ended in zip(self.ranks, have_ended, strict=True) if not ended]
        self._route.require_reached(stuck if self.ranks[rank] in stuck else [])
        if attempt.failure:
            raise self._unreachable(RuntimeError(attempt.failure))
        internals.default_timeout_setter(attempt.group)(timeout)
        return attempt.group

    def _connector(
        self, store: dist.Store, rank: int, size: int, seconds: float
    ) -> Callable[[], Any]:
        """It takes over the devices."""
        gloo: Any = dist.ProcessGroupGloo
        settings = internals.GlooOptions()
        internals.set_gloo_devices(settings, self._devices)
        internals.set_gloo_threads(settings, 2 * len(self._devices))
        internals.set_timeout_option(settings, timedelta(seconds=seconds))
        self._devices = []
        return lambda: gloo(store, rank, size, settings)

    def _unreachable(self, error: RuntimeError) -> CommError:
        me, place = self.ranks[self.rank], self._route.address or ", ".join(self._route.interfaces)
        return BackendUnavailableError(
            f"gloo cannot connect rank {me} at {place or 'the address of its host name'}: "
            f"{translate(error)}. The option interface= or GLOO_SOCKET_IFNAME picks another",
            [me],
        )

    def _translate(self, error: RuntimeError) -> Exception:
        return self._open_links().explain(error)

    def _wait(self, work: Any) -> None:
        self._open_links().wait_for_collective(work)

    def _open_links(self) -> Links:
        if self._links is None:
            raise ConnectionError("the group has been closed")
        return self._links


def _native(tensor: Tensor) -> Tensor:
    if tensor.dtype in FLOATS or tensor.dtype in INTEGERS:
        return tensor
    return tensor.view(torch.uint8) if tensor.numel() else tensor.new_empty(0, dtype=torch.uint8)
