"""The engine of a backend in C++, whose entries check and run a call without the framework.

This contract is private, between the framework and its own backends, so its names on a backend's
class start with `_commbackend_`. Other plugins have `Shortcuts`. What an entry declines, such as a
strided tensor, takes the general path, on the worker thread that this engine inherits.
"""

from collections.abc import Callable, Sized
from typing import Any, Protocol

import torch
from torch import Tensor

from ..._base.dense import extent
from ..._base.errors import CommError, CommTimeoutError
from ..._ops.call import Call
from ..._ops.lowering import compare_before_lowering
from ..._ops.primitives import Primitives
from ..health import Health
from ..shortcuts import Entry
from ..work import Callback, Handle, HostWork
from .base import BLOCK_ENDED, Waiting
from .thread import ThreadEngine


class Pending(Protocol):
    """An async call that a native entry has started."""

    name: str
    source: int | None
    group_peer: int | None

    def result(self) -> list[Tensor]: ...
    def wait(self, seconds: float | None, /) -> bool: ...
    def done(self) -> bool: ...
    def hurry(self) -> None: ...


class NativePath(Protocol):
    """A group's C++ side. Methods without a docstring are described in `Engine`."""

    def attach(self, open_blocks: Sized, handle: type["NativeWork"], /) -> None:
        """Makes the entries decline every call while a Python coalescing block is open.

        It also gives `handle` a faster `wait`, which leaves timeouts and failures to the base's.
        """

    def entry(self, op: str, general: Entry, off: bool, /) -> Entry | None: ...
    def c10d_method(
        self, name: str, general: Entry, bridge: object, handle: type, finished: type, /
    ) -> Entry | None: ...
    def is_idle(self) -> bool: ...
    def drain(self) -> None: ...
    def settle(self, start: int, end: int, writes: bool, /) -> None: ...
    def waits(self) -> list[tuple[str, float, list[int]]]: ...
    def seconds_waited(self) -> float: ...
    def open_block(self) -> None: ...
    def take_block(self) -> list[tuple[str, tuple[Any, ...]]]: ...
    def run_block(self, results: list[Tensor], async_op: bool, /) -> Pending | None: ...
    def wait_for_sends(self, seconds: float, /) -> None: ...


def has_native_path(transport: Primitives) -> bool:
    """A group that turns out to run in Python sets its own attribute to None."""
    name = "_commbackend_native_path"
    return hasattr(type(transport), name) and getattr(transport, name) is not None


class NativeEngine(ThreadEngine):
    def __init__(
        self,
        transport: Primitives,
        health: Health,
        open_blocks: dict[Any, Any],
        on_load_change: Callable[[], None],
    ) -> None:
        super().__init__(transport, health, open_blocks, on_load_change)
        self._path: NativePath = transport._commbackend_native_path()  # type: ignore[attr-defined]
        # The entries would bypass a subclass's overrides.
        self._has_entries = "_commbackend_native_path" in vars(type(transport))
        # A class for each group, since a handle with one field is the cheapest to make.
        members = {"__slots__": ["_pending"], "_engine": self}
        self.handle_of: type[NativeWork] = type("NativeWork", (NativeWork,), members)
        self._path.attach(open_blocks, self.handle_of)

    def execute(self, call: Call) -> None:
        """The native code counts its own calls, since most never come here."""
        self._path.drain()  # or the call's inputs would be staged before they are ready
        self._execute_with_extras(call)

    def settle(self, transfer: Call) -> None:
        self._path.settle(*extent(transfer.tensors[0]), bool(transfer.outputs))
        super().settle(transfer)

    def drain(self) -> None:
        self.run(self._path.drain)

    def entry(self, op: str, general: Entry, off: bool) -> Entry:
        if not self._has_entries:
            return super().entry(op, general, off)
        return self._path.entry(op, general, off) or general

    def c10d_method(
        self, name: str, general: Entry, bridge: object, handle: type, finished: type
    ) -> Entry | None:
        return self._path.c10d_method(name, general, bridge, handle, finished)

    def open_block(self) -> None:
        self._path.open_block()

    def take_block(self) -> list[tuple[str, tuple[Any, ...]]]:
        return self._path.take_block()

    def run_block(self, results: list[Tensor], async_op: bool) -> Handle:
        pending = self._path.run_block(results, async_op)
        return self.handle_of(pending) if pending else BLOCK_ENDED

    def waits(self) -> list[Waiting]:
        return [*map(Waiting._make, self._path.waits())]

    def seconds_waited(self) -> float:
        return self._path.seconds_waited()

    def allocator(self) -> Callable[[int, torch.dtype], Tensor] | None:
        return getattr(self.transport, "_commbackend_allocate", None)

    def is_idle(self) -> bool:
        return super().is_idle() and self._path.is_idle()

    def close(self) -> None:
        super().close()
        self._path.drain()

    def wait_for_sends(self, seconds: float) -> None:
        self._path.wait_for_sends(seconds)

    def _compare(self, call: Call) -> None:
        """The C++ gets some dtypes as bytes, and so cannot compare them. That is done here."""
        super()._compare(call)
        for tensor in call.tensors:
            if not self.transport.can_move(tensor.dtype):
                return compare_before_lowering(call)


class NativeWork(Handle):
    _follower: Handle | None = None  # a job that waits for this call, and then runs its callbacks
    _engine: NativeEngine

    def __init__(self, pending: Pending) -> None:
        self._pending = pending

    @property
    def name(self) -> str:  # type: ignore[override]
        return self._pending.name

    @property
    def result(self) -> list[Tensor]:  # type: ignore[override]
        return self._pending.result()

    def timed_out(self, text: str) -> CommTimeoutError:
        peer, health = self._pending.group_peer, self._engine.health
        return health.describe_timeout(text, None if peer is None else health.ranks[peer])

    def is_completed(self) -> bool:
        if not (done := self._pending.done()):
            self._pending.hurry()
        return done

    def source_rank(self) -> int | None:
        return self._pending.source

    def wait_for(self, seconds: float | None) -> bool:
        try:
            return self._pending.wait(seconds)
        except CommError as error:
            self._engine.health.raise_known(error)

    def chain_ahead(self) -> None:
        self._follow().chain_ahead()

    def when_done(self, callback: Callback) -> None:
        self._follow().when_done(callback)

    def _follow(self) -> Handle:
        if self._follower is None:
            self._follower = follower = HostWork(self.name, [])
            if self._pending.done():
                follower.run(self.wait)
            elif self.name in ("isend", "irecv"):  # it must hold up no collective
                follower.run_in_background(self.wait)
            else:
                self._follower = self._engine.submit(self.wait, self.name, [], [])
        return self._follower
