"""A process group's methods in the backend's own code, where it has a native path."""

import functools
import sys
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.futures import Future

from .._base.errors import CommError
from .._base.torch_internals import uncompiled
from .._ops.primitives import Primitives
from .._runtime.engines.native import Pending
from .._runtime.work import Handle
from . import buckets
from .bridge import METHODS, Bridge
from .work import BridgeWork, FinishedWork, for_cpp


class _NativeBridgeWork(BridgeWork):
    """The native path makes it, and sets only the two fields."""

    _pending: Pending
    _bridge: Bridge

    @property
    def _group(self) -> Primitives:  # type: ignore[override]
        return self._bridge.backend

    @functools.cached_property
    def _work(self) -> Handle:  # type: ignore[override]
        return self._bridge.state.main_engine.handle_of(self._pending)  # type: ignore[attr-defined, no-any-return]

    @uncompiled
    def wait(self, timeout: timedelta | None = None) -> bool:
        try:
            if not timeout:
                return self._pending.wait(None)
        except CommError:
            pass  # it comes again below, and fails the group
        return self._work.wait(timeout)

    @uncompiled
    def get_future(self) -> "Future[Any]":
        if buckets.is_ddps_own(sys._getframe().f_back) and not self._needs_typed_future():
            return for_cpp(buckets.future_of(self._pending, self.wait))
        return super().get_future()


def add_native_methods(group: dist.ProcessGroup, bridge: Bridge) -> list[str]:
    """Puts them in front of the class's methods, which get what they pass on. Returns the names."""
    engine, added = bridge.state.main_engine, []
    for name, aliases in METHODS.items():
        if name == "barrier" and bridge.state.routes:  # the bridge chooses its device
            continue
        for spelling in {name, *aliases} & vars(type(group)).keys():
            general = _weakly(getattr(type(group), spelling), group)
            if method := engine.c10d_method(name, general, bridge, _NativeBridgeWork, FinishedWork):
                # Callers in C++ would not take a built-in function for an override.
                setattr(group, spelling, functools.partial(method))
                added.append(spelling)
    return added


def _weakly(method: Callable[..., Any], group: dist.ProcessGroup) -> Callable[..., Any]:
    """A group must go with its last reference, since its store can hold the job's port."""
    reference = weakref.ref(group)
    return uncompiled(lambda *arguments, **keywords: method(reference(), *arguments, **keywords))
