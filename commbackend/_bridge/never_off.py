"""Exchanges that the switches must not reach: their results are unpickled, or size a buffer."""

import functools
import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any, cast

from .._backend import Backend
from .._calls import Call
from .._primitives import NO_SHORTCUTS
from .._subgroups import operation_names
from .._transfers import PointToPoint
from .._work import Work

_OPERATIONS = frozenset(operation_names())
# From an op up to torch's object collective lie a few of its functions, each with a decorator.
_DEEPEST_CALLER = 8


def never_off(backend: Backend) -> Backend:
    """A view of `backend` whose calls count as the framework's own."""
    return cast(Backend, _View(backend))


def in_object_collective() -> bool:
    """Whether the caller works for torch's `all_gather_object` or the like, which leave no mark."""
    frame: FrameType | None = sys._getframe(2)
    for _ in range(_DEEPEST_CALLER):
        if frame is None:
            break
        if frame.f_code.co_name.endswith(("_object", "_object_list")):
            return frame.f_globals.get("__name__") == "torch.distributed.distributed_c10d"
        frame = frame.f_back
    return False


class _View:
    _shortcuts = NO_SHORTCUTS

    def __init__(self, backend: Backend) -> None:
        self._backend, self._dispatcher = backend, _Marker(backend)

    def __getattr__(self, name: str) -> Any:
        if name in _OPERATIONS:
            return functools.partial(getattr(Backend, name), self)
        return getattr(self._backend, name)


class _Marker:
    """Stands in for the dispatcher, and marks each call on its way there."""

    def __init__(self, backend: Backend) -> None:
        self._dispatcher, self.courier = backend._dispatcher, _TransferMarker(backend)

    def submit(self, call: Call, async_op: bool) -> None:
        self._dispatcher.submit_internal(call)


class _TransferMarker:
    """The same for its courier."""

    def __init__(self, backend: Backend) -> None:
        self._courier = backend._dispatcher.courier

    def submit(self, calls: Sequence[PointToPoint], blocking: bool) -> Sequence[Work]:
        for call in calls:
            call.internal = True
        return self._courier.submit(calls, blocking)
