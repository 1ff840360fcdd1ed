"""The plugin API: what a transport must provide, and the defaults that derive the rest from it.

A `do_` method is given flat, contiguous tensors without autograd state, and ranks relative to the
group. Outputs overlap nothing, but for the two in-place forms noted below. The method returns when
its result is ready (on an accelerator: ready for the current stream). A group's collectives run one
at a time and in call order, though not always on the same thread. Transfers and `do_abort` can come
from any thread at any time.

A transport that knows which rank is at fault raises a CommError. One that does not raises the
built-in TimeoutError or ConnectionError, and the framework finds the rank. Such an error can narrow
the search with an attribute `suspects`, the group ranks whose connections are down.
"""

import abc
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor
from torch.distributed import Store, Work

from .._base.arithmetic import ReduceOp, reduce_locally
from .._base.dense import equal_parts, view_as
from .._base.errors import CommError
from .._base.packing import buckets, chunks, join_rows, split_rows
from .transport import COLLECTIVE_TAG, Message, Rendezvous, Shortcuts, Transfer


class Primitives(abc.ABC):
    """The half of `Backend` that faces the transport."""

    #: The device types whose tensors it takes.
    device_types: ClassVar[tuple[str, ...]] = ("cpu",)
    #: `auto` tries higher priorities first, and never None. A backend's subclass inherits none.
    priority: ClassVar[int | None] = None
    #: The options of its config string, each with a parser. `self.options` holds those given.
    option_parsers: ClassVar[Mapping[str, Callable[[str], Any]]] = {}
    #: What it cannot do ("p2p", "tags", "any_source"), each with the reason.
    unsupported: ClassVar[Mapping[str, str]] = {}
    #: Where async calls run: on a worker thread, on a side stream, or inline for lazy tensors.
    async_mode: ClassVar[Literal["thread", "stream", "inline"]] = "thread"
    #: Whether it wants `do_announce`.
    compares_calls: ClassVar[bool] = False
    #: Whether it listens on no port outside the option `ports`. If not, it is refused with that.
    keeps_to_ports: ClassVar[bool] = False

    rank: int
    size: int
    #: The members' global ranks, in group order.
    ranks: tuple[int, ...]
    #: The group's name in messages.
    group_name: str
    #: A store that only this group's members use.
    store: Store
    #: Seconds that a call may wait for a peer.
    timeout: float
    #: Where the framework puts tensors of its own. An accelerator's `do_connect` sets it.
    device: torch.device = torch.device("cpu")

    @classmethod
    def unavailable_reason(cls) -> str | None:
        """What is missing in this process and how to get it, or None if nothing is."""
        return None

    @classmethod
    def details(cls) -> Mapping[str, str]:
        """Facts for `commbackend info`, such as a library's version."""
        return {}

    @classmethod
    def rendezvous(cls, timeout: float) -> Rendezvous | None:
        """The ranks and a store, where the transport's own launcher knows them.

        Asked when the backend is named and `init` is told nothing else. With None, the usual
        launchers' variables are read.
        """
        return None

    # Required.

    @abc.abstractmethod
    def do_connect(self) -> None:
        """Joins the peers, through `self.share` or `self.store`.

        BackendUnavailableError says that it cannot serve these ranks, and `auto` tries the next.
        """

    @abc.abstractmethod
    def do_isend(self, tensor: Tensor, dst: int, tag: int) -> Transfer:
        """Starts a send, without blocking. Messages with one peer and tag keep their order."""

    @abc.abstractmethod
    def do_irecv(self, tensor: Tensor, src: int | None, tag: int) -> Transfer:
        """Starts a receive, without blocking. With no `src`, it takes any sender.

        If it has a parameter `at_most`, that is set as in a `Message`.
        """

    # Lifetime and abilities.

    def do_abort(self, cause: CommError) -> None:  # noqa: B027
        """Makes blocked calls raise, here and if possible on the peers. The group has failed."""

    def do_close(self) -> None:  # noqa: B027
        """Frees the transport, without waiting for the peers. Also follows a failed connect."""

    def do_skip(self) -> None:  # noqa: B027
        """Notes that a collective was switched off here, for a transport that numbers its calls."""

    def do_announce(self, call: tuple[object, ...]) -> None:  # noqa: B027
        """Precedes a collective's primitives, with the call as it was made: one `repr` on all."""

    def do_set_timeout(self, seconds: float) -> None:  # noqa: B027
        """Follows a change of `self.timeout`, for a transport that keeps a copy of it."""

    def dead_ranks(self) -> Sequence[int]:
        """The group ranks that it knows to have died, so that `shrink` need not wait for them."""
        return ()

    def do_enter_worker(self) -> None:  # noqa: B027
        """Runs first on the thread for async calls, which should sleep rather than spin."""

    def eager(self) -> AbstractContextManager[None]:
        """Surrounds exchanges that cannot wait in a lazy graph, since some rank reads them now."""
        return nullcontext()

    def shortcuts(self) -> Shortcuts:
        """Asked once, after `do_connect`."""
        return Shortcuts()

    def do_start(self, primitive: str, *arguments: Any) -> Work | None:
        """For a backend on streams: starts that `do_` method's exchange on a stream of its own.

        It returns torch's handle of the call. With None, nothing has started, and the framework
        runs the method on its side stream.
        """
        return None

    def can_move(self, dtype: torch.dtype) -> bool:
        """Whether it carries this dtype. If not, it is given the same memory as uint8."""
        return True

    def can_reduce(self, dtype: torch.dtype, op: ReduceOp) -> bool:
        """Whether its reductions give the documented result. If not, they are not asked."""
        return True

    def do_empty(self, count: int, dtype: torch.dtype) -> Tensor:
        """For `symmetric_empty`: a flat tensor that peers reach fastest. Every rank calls it."""
        return torch.empty(count, dtype=dtype, device=self.device)

    # Moving data. Everything here rests on `do_all_to_all`, and that on sends and receives.

    def do_batch(self, messages: Sequence[Message]) -> list[Transfer]:
        """Starts several transfers together."""
        transfers = []
        for message in messages:
            start: Callable[..., Transfer] = self.do_isend if message.is_send else self.do_irecv
            if message.at_most and "at_most" in _receive_parameters(type(self)):
                start = functools.partial(start, at_most=True)
            transfers.append(start(message.tensor, message.peer, message.tag))
        return transfers

    def do_all_to_all(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        """Sends `inputs[r]` to rank r and fills `outputs[r]` from it. Sizes can differ, or be 0."""
        messages = [
            Message(is_send, tensors[peer], peer, COLLECTIVE_TAG)
            for is_send, tensors in ((False, outputs), (True, inputs))
            for peer in range(self.size)
            if peer != self.rank and tensors[peer].numel()
        ]
        transfers = primitive(self, "do_batch")(messages) if messages else []
        outputs[self.rank].copy_(inputs[self.rank])
        for transfer in transfers:
            transfer.wait()

    def do_all_to_all_single(self, output: Tensor, input: Tensor) -> None:
        """The same, with each side in one tensor of equal parts."""
        self.do_all_to_all(equal_parts(output, self.size), equal_parts(input, self.size))

    def do_broadcast(self, tensor: Tensor, root: int) -> None:
        """Fills `tensor` from the root's."""
        nothing = [tensor[:0]] * self.size
        if self.rank == root:
            self.do_all_to_all(nothing, _replace([tensor] * self.size, root, tensor[:0]))
        else:
            self.do_all_to_all(_replace(nothing, root, tensor), nothing)

    def do_gather(self, outputs: Sequence[Tensor], input: Tensor, root: int) -> None:
        """Fills the root's `outputs`, one per rank. Elsewhere the list is empty."""
        nothing = [input[:0]] * self.size
        self.do_all_to_all(outputs or nothing, _replace(nothing, root, input))

    def do_scatter(self, output: Tensor, inputs: Sequence[Tensor], root: int) -> None:
        """Hands out the root's `inputs`, one per rank. Elsewhere the list is empty."""
        nothing = [output[:0]] * self.size
        self.do_all_to_all(_replace(nothing, root, output), inputs or nothing)

    def do_all_gather(self, output: Tensor, input: Tensor) -> None:
        """Joins the ranks' inputs in `output`. `input` can be this rank's part of `output`."""
        self.do_all_to_all(equal_parts(output, self.size), [input] * self.size)

    def do_all_gather_list(self, outputs: Sequence[Tensor], input: Tensor) -> None:
        """The same into one tensor per rank, whose sizes can differ."""
        if any(output.numel() != input.numel() for output in outputs):
            self.do_all_to_all(outputs, [input] * self.size)
            return
        for piece, parts in _gather_in_chunks(self, input):
            for output, part in zip(outputs, parts, strict=True):
                output[piece].copy_(part)

    def do_barrier(self) -> None:
        """Returns once every rank has called it. With streams, it need only hold the stream."""
        marks = torch.zeros(self.size, dtype=torch.uint8, device=self.device)
        self.do_all_gather(marks, marks.new_zeros(1))
        if self.async_mode != "stream":
            marks.cpu()

    # Reductions. The defaults move the data and reduce it here, so they serve any dtype and op.

    def do_all_reduce(self, tensor: Tensor, op: ReduceOp) -> None:
        """Reduces in place, giving every rank the same bits."""
        for piece, parts in _gather_in_chunks(self, movable(self, tensor), tensor.element_size()):
            result = reduce_locally([part.view(tensor.dtype) for part in parts], op)
            movable(self, tensor)[piece].copy_(movable(self, result))

    def do_reduce(self, tensor: Tensor, op: ReduceOp, root: int) -> None:
        """Reduces into the root's tensor, and leaves the others alone."""
        for piece in chunks(tensor.numel(), tensor.element_size()):
            self.do_all_reduce(tensor[piece] if self.rank == root else tensor[piece].clone(), op)

    def do_reduce_scatter(self, output: Tensor, input: Tensor, op: ReduceOp) -> None:
        """Gives rank r the reduced r-th part. `output` can be this rank's part of `input`."""
        rows = input.view(self.size, output.numel())
        for piece in chunks(output.numel(), output.element_size() * self.size):
            outgoing = movable(self, rows[:, piece].contiguous().view(-1))
            incoming = torch.empty_like(outgoing)
            primitive(self, "do_all_to_all_single")(incoming, outgoing)
            parts = [
                part.view(input.dtype) for part in equal_parts(incoming, self.size) if part.numel()
            ]
            if parts:
                output[piece].copy_(reduce_locally(parts, op))

    def do_reduce_scatter_list(
        self, output: Tensor, inputs: Sequence[Tensor], op: ReduceOp
    ) -> None:
        """The same from one tensor per rank, whose sizes can differ."""
        if any(input.numel() != output.numel() for input in inputs):
            for root, input in enumerate(inputs):
                self.do_reduce(output.copy_(input) if root == self.rank else input, op, root)
            return
        for piece in chunks(output.numel(), output.element_size() * self.size):
            self.do_reduce_scatter(output[piece], torch.cat([part[piece] for part in inputs]), op)

    # Many calls of one dtype as few exchanges. The defaults pack them into buckets.

    def do_all_reduce_coalesced(self, tensors: Sequence[Tensor], op: ReduceOp) -> None:
        """`do_all_reduce` of each tensor."""
        _in_buckets(tensors, lambda packed: self.do_all_reduce(packed, op))

    def do_broadcast_coalesced(self, tensors: Sequence[Tensor], root: int) -> None:
        """`do_broadcast` of each tensor."""
        _in_buckets(tensors, lambda packed: self.do_broadcast(packed, root), self.rank != root)

    def do_all_gather_coalesced(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        """`do_all_gather` of each pair."""
        for bucket in buckets(outputs):
            if len(outputs[bucket]) == 1:
                self.do_all_gather(outputs[bucket][0], inputs[bucket][0])
                continue
            packed = join_rows(inputs[bucket], 1)
            gathered = packed.new_empty(packed.numel() * self.size)
            self.do_all_gather(gathered, packed)
            split_rows(gathered, outputs[bucket], self.size)

    def do_reduce_scatter_coalesced(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], op: ReduceOp
    ) -> None:
        """`do_reduce_scatter` of each pair."""
        for bucket in buckets(inputs):
            if len(inputs[bucket]) == 1:
                self.do_reduce_scatter(outputs[bucket][0], inputs[bucket][0], op)
                continue
            packed = join_rows(inputs[bucket], self.size)
            reduced = packed.new_empty(packed.numel() // self.size)
            self.do_reduce_scatter(reduced, packed, op)
            split_rows(reduced, outputs[bucket], 1)


#: Each collective's primitive, with those of its other forms, whose defaults rest on it.
FORMS = {
    "do_all_reduce": ["do_all_reduce_coalesced"],
    "do_reduce": [],
    "do_reduce_scatter": ["do_reduce_scatter_list", "do_reduce_scatter_coalesced"],
    "do_broadcast": ["do_broadcast_coalesced"],
    "do_all_gather": ["do_all_gather_list", "do_all_gather_coalesced"],
    "do_gather": [],
    "do_scatter": [],
    "do_all_to_all": ["do_all_to_all_single"],
    "do_barrier": [],
}
#: The methods whose overrides an inherited method could bypass.
_BYPASSES: dict[str, Sequence[str]] = {
    **{form: [plain] for plain, forms in FORMS.items() for form in forms},
    "do_batch": ["do_isend", "do_irecv"],
    **dict.fromkeys(("shortcuts", "do_start"), (*FORMS, *itertools.chain(*FORMS.values()))),
}


def primitive(transport: Primitives, name: str) -> Callable[..., Any]:
    """The transport's method, or the default if the inherited one would bypass an override.

    A subclass that overrides `do_all_reduce` must get coalesced all-reduces too, although its base
    has a faster way to run them.
    """
    if _bypasses_override(type(transport), name):
        return functools.partial(getattr(Primitives, name), transport)
    return getattr(transport, name)  # type: ignore[no-any-return]


@functools.cache
def _bypasses_override(cls: type, name: str) -> bool:
    for base in cls.__mro__:
        if name in vars(base):
            return False
        if any(other in vars(base) for other in _BYPASSES.get(name, ())):
            return True
    return False


@functools.cache
def _receive_parameters(cls: type[Primitives]) -> Mapping[str, object]:
    return inspect.signature(cls.do_irecv).parameters


def movable(transport: Primitives, tensor: Tensor) -> Tensor:
    """The tensor, or its bytes if the transport does not carry its dtype."""
    return tensor if transport.can_move(tensor.dtype) else view_as(tensor, torch.uint8)


def _in_buckets(
    tensors: Sequence[Tensor], exchange: Callable[[Tensor], None], unpack: bool = True
) -> None:
    for bucket in buckets(tensors):
        if len(tensors[bucket]) == 1:
            exchange(tensors[bucket][0])
            continue
        packed = join_rows(tensors[bucket], 1)
        exchange(packed)
        if unpack:
            split_rows(packed, tensors[bucket], 1)


def _gather_in_chunks(
    transport: Primitives, tensor: Tensor, unit: int = 1
) -> Iterator[tuple[slice, Sequence[Tensor]]]:
    """Each piece of `tensor` with every rank's copy. Pieces are whole multiples of `unit`."""
    for piece in chunks(tensor.numel(), tensor.element_size() * transport.size, unit):
        own = tensor[piece]
        gathered = own.new_empty(own.numel() * transport.size)
        transport.do_all_gather(gathered, own)
        if own.numel():
            yield piece, equal_parts(gathered, transport.size)


def _replace(tensors: Sequence[Tensor], index: int, tensor: Tensor) -> list[Tensor]:
    return [*tensors[:index], tensor, *tensors[index + 1 :]]
