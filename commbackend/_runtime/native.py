"""A backend's native path: entries that check and run a call without the framework.

This contract is private, between the framework and shm, so its names on a backend's class start
with `_commbackend_`. Other plugins have `Shortcuts`.
"""

import functools
from collections.abc import Callable, Sized
from typing import Any, Protocol

import torch
from torch import Tensor

from .._base.errors import CommError
from .._ops.primitives import Primitives
from .health import Health
from .schedulers import Scheduler
from .work import Callback, Handle, HostWork

Entry = Callable[..., Any]


class Pending(Protocol):
    """An async call that a native entry has started."""

    name: str
    source: int | None

    def result(self) -> list[Tensor]: ...
    def wait(self, seconds: float | None, /) -> bool: ...
    def done(self) -> bool: ...
    def hurry(self) -> None: ...


class NativePath(Protocol):
    def attach(self, blocks: Sized, handle: type["NativeWork"], /) -> None:
        """While `blocks` holds any but its own, its entries take no call.

        It gives `handle` a faster `wait`, which passes a timeout or a failure on to its base's.
        """

    def entry(self, op: str, general: Entry, off: bool, /) -> Entry | None:
        """Takes the op's raw arguments, and passes what it does not take on to `general`."""

    def c10d_method(
        self, name: str, general: Entry, bridge: Any, handle: type, done: Any, /
    ) -> Entry | None:
        """The same for a process group's method, with c10d's arguments."""

    def drain(self) -> None:
        """Finishes its async collectives."""

    def settle(self, start: int, end: int, writes: bool, /) -> None:
        """Finishes those that conflict with a transfer of this memory."""

    def waits(self) -> list[tuple[str, float, list[int]]]:
        """Each call that sleeps until a peer comes, its seconds, and the absent group ranks."""

    def open_block(self) -> None:
        """Queues this thread's blocking collectives, until one of the next two is called."""

    def take_block(self) -> list[tuple[str, tuple[Any, ...]]]: ...
    def run_block(self, results: list[Tensor], async_op: bool, /) -> Pending | None:
        """Adds the calls' tensors to `results`. Returns None if the calls are over."""

    def wait_for_sends(self, seconds: float, /) -> None: ...


def native_path_of(engine: Primitives) -> NativePath | None:
    """It is not inherited, since it would bypass a subclass's overrides."""
    make = vars(type(engine)).get("_commbackend_native_path")
    return make(engine) if make else None


def allocator_of(engine: Primitives | None) -> Callable[[int, torch.dtype], Tensor] | None:
    """What gives flat tensors that the peers can read where they lie."""
    allocate = getattr(type(engine), "_commbackend_allocate", None)
    return functools.partial(allocate, engine) if allocate else None


class NativeWork(Handle):
    _follower: Handle | None = None  # what waits for it on behalf of callbacks

    _health: Health
    _scheduler: Scheduler

    def __init__(self, pending: Pending) -> None:
        self._pending = pending

    @classmethod
    def of_group(cls, health: Health, scheduler: Scheduler) -> type["NativeWork"]:
        """A class for each group, since a handle with one field is the cheapest to make."""
        members = {"__slots__": ["_pending"], "_health": health, "_scheduler": scheduler}
        return type(cls.__name__, (cls,), members)

    @property
    def name(self) -> str:  # type: ignore[override]
        return self._pending.name

    @property
    def result(self) -> list[Tensor]:  # type: ignore[override]
        return self._pending.result()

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
            self._health.raise_known(error)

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
                self._follower = self._scheduler.submit(self.wait, self.name, [], [])
        return self._follower
