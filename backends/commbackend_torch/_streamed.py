"""What NCCL and XCCL share. Calls are put on the current stream, and the host goes on."""

import abc
import contextlib
import functools
import itertools
import os
import secrets
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.distributed import PrefixStore, Store, Work
from torch.distributed import distributed_c10d as c10d

from commbackend import CommError, ReduceOp
from commbackend._base import torch_internals as internals
from commbackend.plugin import Message, Transfer, parse_bool

from ._adapter import TorchBackend, options, translate
from ._communicator import Communicator, abort_together, is_exiting
from ._devices import bind_device

EXACT_OPS = (ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX)

# torch's watchdog ends the process, so it comes after the waits that can raise.
_WATCHDOG_MARGIN_SECONDS = 5.0
# How long a rank that may be failing waits for its calls and its peers before it aborts.
_EXIT_GRACE_SECONDS = 5.0

# The primitives that are one call on torch's process group, with nothing to do after it.
_WHOLE = {
    *("do_all_reduce", "do_reduce", "do_reduce_scatter", "do_reduce_scatter_list"),
    *("do_broadcast", "do_gather", "do_scatter", "do_all_gather", "do_all_gather_list"),
    *("do_all_to_all", "do_all_to_all_single"),
}


class _Mode(threading.local):
    host_waits = False
    fusing = False  # within a grouped call, only the whole has a work to wait for
    started: list[Work] | None = None  # within `do_start`, which returns the call's work


class AcceleratorBackend(TorchBackend):
    """A communicator is made at its first call, so an unused group takes no device memory.

    Each pair of ranks gets one of its own for sends and receives. So the other ranks take no part,
    a pending transfer holds up no collective, and a batch matches single calls.
    """

    priority = 100
    async_mode = "stream"
    unsupported: ClassVar[Mapping[str, str]] = {
        "tags": "NCCL and XCCL match messages by their order and have no tags; leave tag at 0",
        "any_source": "NCCL and XCCL cannot receive from any source; pass src",
    }
    _float_ops: ClassVar[tuple[ReduceOp, ...]] = EXACT_OPS
    _integer_ops = EXACT_OPS
    #: Whether collectives in a coalescing window become one launch. If not, they are packed.
    _groups_collectives = False

    @abc.abstractmethod
    def _create_group(
        self, store: Store, rank: int, size: int, timeout: timedelta, **settings: Any
    ) -> Any:
        """`settings` are fields of the process group's options."""

    def do_connect(self) -> None:
        self._collectives = Communicator(PrefixStore("group", self.store), self.rank, self.size)
        self._pairs: dict[int, _Pair] = {}
        # A grouped call is state of the process group, which two threads must not share.
        self._pairs_lock = threading.Lock()
        self._mode = _Mode()
        self._blocking_wait = parse_bool(os.environ.get("TORCH_NCCL_BLOCKING_WAIT") or "0")
        self.device = self._bind_device()
        self._unique_name = f"commbackend-{self.share(secrets.token_hex(4))[0]}"
        if "device_id" in self.options:  # to torch, that asks for a communicator now
            self._open(self._collectives)

    @property
    def _group(self) -> Any:
        return self._open(self._collectives)

    @contextlib.contextmanager
    def eager(self) -> Iterator[None]:
        """The host is about to wait for the result. If it does so here, a failure can raise."""
        outer, self._mode.host_waits = self._mode.host_waits, True
        try:
            yield
        finally:
            self._mode.host_waits = outer

    def do_set_timeout(self, seconds: float) -> None:
        for group in [each.group for each in self._communicators() if each.group is not None]:
            setter = getattr(group, "set_timeout", None) or internals.default_timeout_setter(group)
            setter(self._watchdog_timeout())

    def do_abort(self, cause: CommError) -> None:
        abort_together(self._communicators())

    def do_close(self) -> None:
        """A shutdown waits for the peers, so a rank that may be failing gives them only a while."""
        if not hasattr(self, "_pairs"):  # a subclass's `do_connect` failed first
            return
        abort_together([pair for pair in self._pairs.values() if pair.has_abandoned_transfer()])
        live = [each for each in self._communicators() if each.group and not each.aborted]
        for communicator in live:
            communicator.announce_leaving()
        # Exit handlers are not told the exit status.
        if live and (sys.exc_info()[0] or is_exiting()):
            self._abort_unless_all_leave(live)
        for communicator in self._communicators():
            communicator.shutdown()

    def do_isend(self, tensor: Tensor, dst: int, tag: int) -> Transfer:
        return self.do_batch([Message(True, tensor, dst, tag)])[0]

    def do_irecv(self, tensor: Tensor, src: int | None, tag: int) -> Transfer:
        return self.do_batch([Message(False, tensor, src, tag)])[0]

    def do_batch(self, messages: Sequence[Message]) -> list[Transfer]:
        def peer_of(message: Message) -> int:
            assert message.peer is not None
            return message.peer

        # A pair's first call blocks until both have made it. In ascending order no cycle can form.
        by_peer = itertools.groupby(sorted(messages, key=peer_of), peer_of)
        with _translated(), self._pairs_lock:
            started = {peer: self._exchange(peer, list(batch)) for peer, batch in by_peer}
        return [started[peer_of(message)] for message in messages]

    def do_start(self, primitive: str, *arguments: Any) -> Work | None:
        is_grouped = self._groups_collectives and primitive.endswith("_coalesced")
        is_uneven = primitive == "do_reduce_scatter_list" and not _is_even(*arguments[:2])
        if self._blocking_wait or is_uneven or not (is_grouped or primitive in _WHOLE):
            return None
        started: list[Work] = []
        self._mode.started = started
        try:
            getattr(self, primitive)(*arguments)
        finally:
            self._mode.started = None
        (work,) = started
        return work

    def do_all_gather_list(self, outputs: Sequence[Tensor], input: Tensor) -> None:
        if not _is_even(input, outputs):
            return self.do_all_to_all(outputs, [input] * self.size)
        self._run(self._group.allgather, [outputs], [input], options(c10d.AllgatherOptions))

    def do_reduce_scatter_list(
        self, output: Tensor, inputs: Sequence[Tensor], op: ReduceOp
    ) -> None:
        if not _is_even(output, inputs):
            return super().do_reduce_scatter_list(output, inputs, op)
        settings = self._reducing(c10d.ReduceScatterOptions, op)
        self._run(self._group.reduce_scatter, [output], [inputs], settings)

    def do_all_to_all(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        self._run(self._group.alltoall, outputs, inputs, options(c10d.AllToAllOptions))

    def do_reduce_scatter(self, output: Tensor, input: Tensor, op: ReduceOp) -> None:
        start = self._method("reduce_scatter_single", "_reduce_scatter_base")
        self._run(start, output, input, self._reducing(c10d.ReduceScatterOptions, op))

    def do_all_reduce_coalesced(self, tensors: Sequence[Tensor], op: ReduceOp) -> None:
        if not self._groups_collectives:
            return super().do_all_reduce_coalesced(tensors, op)
        self._fused(self.do_all_reduce, tensors, [op] * len(tensors))

    def do_broadcast_coalesced(self, tensors: Sequence[Tensor], root: int) -> None:
        if not self._groups_collectives:
            return super().do_broadcast_coalesced(tensors, root)
        self._fused(self.do_broadcast, tensors, [root] * len(tensors))

    def do_all_gather_coalesced(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        if not self._groups_collectives:
            return super().do_all_gather_coalesced(outputs, inputs)
        self._fused(self.do_all_gather, outputs, inputs)

    def do_reduce_scatter_coalesced(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], op: ReduceOp
    ) -> None:
        if not self._groups_collectives:
            return super().do_reduce_scatter_coalesced(outputs, inputs, op)
        self._fused(self.do_reduce_scatter, outputs, inputs, [op] * len(inputs))

    def _reducing(self, kind: Callable[[], Any], op: ReduceOp, root: int | None = None) -> Any:
        # Before 2.29.7, NCCL's AVG in a group of one can leave the last elements unwritten.
        return options(kind, ReduceOp.SUM if op is ReduceOp.AVG and self.size == 1 else op, root)

    def _bind_device(self) -> torch.device:
        return bind_device(self)

    def _communicators(self) -> list[Communicator]:
        return [self._collectives, *(pair for _, pair in sorted(self._pairs.items()))]

    def _watchdog_timeout(self) -> timedelta:
        return timedelta(seconds=min(self.timeout, 1e9) + _WATCHDOG_MARGIN_SECONDS)

    def _open(self, communicator: Communicator) -> Any:
        if communicator.group is None:
            settings, timeout = self._settings_of(communicator), self._watchdog_timeout()
            create = functools.partial(self._create_group, timeout=timeout, **settings)
            with _translated():
                communicator.connect(create, self.timeout)
        return communicator.group

    def _settings_of(self, communicator: Communicator) -> dict[str, Any]:
        if not isinstance(communicator, _Pair):
            # torch's symmetric memory finds a communicator by the name of torch's group.
            name = self.options.get("group_name", self._unique_name)
            return {"group_name": name, "global_ranks_in_group": [*self.ranks]}
        ranks = [self.ranks[member] for member in communicator.members]
        # A pending receive holds up its stream. torch takes that from a pool of 32, which
        # `Future.then` goes through in turn, but the streams of high priority are another pool.
        return {
            "group_name": f"{self._unique_name}:{ranks[0]}:{ranks[1]}",
            "global_ranks_in_group": ranks,
            "is_high_priority_stream": True,
        }

    def _abort_unless_all_leave(self, communicators: Sequence[Communicator]) -> None:
        runtime = torch.get_device_module(self.device)
        queued, deadline = runtime.Event(), time.monotonic() + _EXIT_GRACE_SECONDS
        try:
            queued.record(runtime.current_stream(self.device))
            self._collectives.wait_until(queued.query, _EXIT_GRACE_SECONDS)
            for each in communicators:
                each.wait_until(each.everyone_is_leaving, deadline - time.monotonic())
        except (OSError, RuntimeError):
            abort_together(communicators)

    def _run(self, start: Callable[..., Any], *arguments: Any) -> None:
        """The last argument is the call's options."""
        mode = self._mode
        self._collectives.captured |= _is_capturing()
        # Only an async call has a work to poll, and torch's watchdog sees no other grouped call.
        if mode.fusing or mode.started is not None or mode.host_waits or self._blocking_wait:
            arguments = (*arguments[:-1], _asynchronous(arguments[-1]))
        super()._run(start, *arguments)

    def _wait(self, work: Any) -> None:
        if self._mode.fusing:
            return
        if self._mode.started is None:
            self._finish(self._collectives, work)
        else:
            self._mode.started.append(work)

    def _finish(self, communicator: Communicator, work: Any) -> None:
        if self._mode.host_waits or self._blocking_wait:
            communicator.wait_until(work.is_completed, self.timeout)
        communicator.raise_if_aborted()
        work.wait()

    def _fused(self, primitive: Callable[..., None], *columns: Sequence[Any]) -> None:
        """Calls `primitive` with each row of arguments, in one launch."""

        def calls() -> None:
            self._mode.fusing = True
            try:
                for arguments in zip(*columns, strict=True):
                    primitive(*arguments)
            finally:
                self._mode.fusing = False

        super()._run(_grouped, self._group, calls)

    def _exchange(self, peer: int, messages: Sequence[Message]) -> Transfer:
        if peer not in self._pairs:
            low, high = sorted((self.rank, peer))
            store = PrefixStore(f"pair/{low}/{high}", self.store)
            self._pairs[peer] = pair = _Pair(store, (low, high), self.rank)
            self._collectives.raise_if_aborted()  # an abort may have missed the new pair
            self._open(pair)
            pair.greet(self.device)
        pair = self._pairs[peer]
        transfer = _StreamTransfer(pair.post(messages), functools.partial(self._finish, pair))
        pair.transfers.add(transfer)
        return transfer


class _Pair(Communicator):
    def __init__(self, store: PrefixStore, members: tuple[int, int], me: int) -> None:
        """`members` and `me` are ranks in the whole group."""
        super().__init__(store, members.index(me), 2)
        self.members = members
        self.transfers: weakref.WeakSet[_StreamTransfer] = weakref.WeakSet()

    def greet(self, device: torch.device) -> None:
        """NCCL connects each direction at its first use, blocking the host until the peer does."""
        there, back = torch.empty(2, dtype=torch.uint8, device=device).chunk(2)
        self._greeting = self.post([Message(True, there, None, 0), Message(False, back, None, 0)])

    def post(self, messages: Sequence[Message]) -> Any:
        def calls() -> None:
            for message in messages:
                start = self.group.send if message.is_send else self.group.recv
                start([message.tensor], 1 - self.rank, 0)

        self.captured |= _is_capturing()
        return _grouped(self.group, calls)

    def has_abandoned_transfer(self) -> bool:
        """Whether a shutdown would wait for a call that the peer may never make."""
        return any(not transfer.waited and not transfer.poll() for transfer in self.transfers)


class _StreamTransfer(Transfer):
    def __init__(self, work: Any, finish: Callable[[Any], None]) -> None:
        self._work, self._finish, self.waited = work, finish, False

    def wait(self) -> None:
        with _translated():
            self._finish(self._work)
        self.waited = True

    def poll(self) -> bool:
        # A query would invalidate the graph that is being captured.
        return not _is_capturing() and bool(self._work.is_completed())


def _is_even(own: Tensor, parts: Sequence[Tensor]) -> bool:
    return all(part.numel() == own.numel() for part in parts)


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _grouped(group: Any, calls: Callable[[], None]) -> Any:
    """Makes `calls` as one grouped call, and returns its work."""
    internals.start_coalescing(group)
    try:
        calls()
    finally:
        work = internals.end_coalescing(group)
    return work


@functools.cache
def _asynchronous(blocking: Any) -> Any:
    """The same options, for a call on torch's own stream."""
    result = type(blocking)()
    for name in ("reduceOp", "rootRank"):
        if hasattr(blocking, name):
            setattr(result, name, getattr(blocking, name))
    result.asyncOp = True
    return result


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise translate(error) from error
