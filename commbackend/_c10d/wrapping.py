"""`commbackend run --wrap`: torch's own backends, behind our switches, recorder and debug checks.

The data never touches us. Each group gets one of ours on the host as a companion, which holds its
switches and observers, and carries debug mode's comparisons.
"""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from .._base import torch_internals as internals
from .._base.errors import CommError
from .._base.torch_internals import count_dispatch_modes, uncompiled
from .._group.backend import Backend
from .._group.state import Origin, state_of
from .._ops.call import Call
from .._ops.checks import Checks
from .._ops.table import OPS
from .._runtime.work import finished
from .._setup import rendezvous
from .._setup.config import for_device
from .._setup.subgroups import new_group
from .._setup.world import build_root, default_spec
from .bridge import METHODS, Bridge, Entries
from .never_off import in_object_collective
from .subclassed import Subclassed
from .work import BridgeWork


class _Reader(Bridge):
    """Gives the `Call` that c10d's arguments make, where the bridge would run it."""

    def _gate(self, opts: Any) -> Any:
        return Entries(self._check)

    def _check(self, op: str, *arguments: Any) -> Call:
        engines = dict.fromkeys(("cpu", "cuda", "xpu"), self.backend)
        return OPS[op].check(OPS[op], Checks(self.backend, op, engines, "--wrap"), *arguments[:-1])

    def _wrap(self, work: Any) -> Any:
        return work

    def _transfer(self, op: str, tensors: Sequence[Any], tag: int, peer: int | None) -> Any:
        (tensor,) = tensors
        return self._check(op, tensor, tag, None, peer, True)

    def _in_steps(self, name: str, result: Any, steps: Callable[..., Any], *arguments: Any) -> Any:
        raise ValueError(f"this form of {name} is no single call")

    def allgather_coalesced(self, output_lists: Any, inputs: Any, opts: Any) -> Any:
        return self._in_steps("all_gather", inputs, list)

    def barrier(self, opts: Any) -> Any:
        return self._check("barrier", True)


class WrappedGroup(Subclassed):
    """torch fills it with its backends, as it would a plain group.

    While an aid is on, its class is `_AidedGroup`. Overrides that came and went would not do:
    pybind11 remembers, for each class, the methods that it has none for.
    """

    companion: Backend | None = None

    def accompany(self, ranks: Sequence[int], store: dist.Store, timeout: timedelta) -> None:
        """Every member calls it. `ranks` is empty for a group that is part of no other."""
        world, seconds = dist.group.WORLD, timeout.total_seconds()
        parent = world.companion if isinstance(world, WrappedGroup) else None
        if ranks and parent:
            self.companion = new_group(parent, ranks, seconds, None, None, False)
        else:
            place = rendezvous.find(self.rank(), self.size(), None, store, 0)
            origin = Origin(tuple(ranks or range(place.size)), place.local_rank)
            origin = dataclasses.replace(origin, name=str(list(ranks))) if ranks else origin
            self.companion = build_root(for_device(default_spec(), "cpu"), place, seconds, origin)
        self._reader, self._state = _Reader(self.companion), state_of(self.companion)
        self._state.on_refresh = functools.partial(_choose_class, weakref.ref(self))
        self._state.refresh()

    def shutdown(self) -> None:
        if self.companion:
            self.companion.destroy_process_group()
        super().shutdown()

    def _admit(self, method: str, arguments: Sequence[Any]) -> Call | None:
        """None for what only torch understands, such as a sparse tensor or a fake one."""
        try:
            call: Call = getattr(self._reader, method)(*arguments)
        except (TypeError, ValueError, AttributeError, CommError):
            return None
        call.internal = in_object_collective()
        self._state.admit(call, getattr(arguments[-1], "asyncOp", True))
        self._state.health.collectives += call.family != "p2p"
        if call.watch:
            self._state.health.guard(call, lambda: call.watch.begin(call))
        return call

    def _skip(self, call: Call) -> dist.Work:
        with call.watch or contextlib.nullcontext():
            call.run()
        work = BridgeWork(finished(call.name, call.result), self.companion)
        if call.name == "all_reduce" and call.tensors[0].numel() == 1:
            self._reader.keep_count(call.tensors[0], work)
        return work


class _AidedGroup(WrappedGroup):
    """It overrides each method that communicates."""


def _choose_class(reference: "weakref.ref[WrappedGroup]") -> None:
    if group := reference():
        state = state_of(group.companion)
        group.__class__ = _AidedGroup if state.off or state.observers else WrappedGroup


def _end_with(work: Any, call: Call) -> None:
    """A call whose handle has no future, as Gloo's sends, counts as ended once it has started."""

    def end(future: Any) -> None:
        try:
            future.value()
        except Exception as error:
            call.watch.end(error)
        call.watch.end(None)

    try:
        future = work.get_future()
    except (RuntimeError, AttributeError):
        call.watch.end(None)
    else:
        future.add_done_callback(end)


def _passing(method: str, spelling: str) -> Callable[..., Any]:
    torchs = getattr(dist.ProcessGroup, spelling)

    def call(self: _AidedGroup, *arguments: Any, **keywords: Any) -> Any:
        if count_dispatch_modes():
            return torchs(self, *arguments, **keywords)
        ours = self._admit(method, (*arguments, *keywords.values()))
        if ours and ours.off:
            return self._skip(ours)
        try:
            work = torchs(self, *arguments, **keywords)
        except BaseException as error:
            if ours and ours.watch:
                ours.watch.end(error)
            raise
        if ours and ours.watch:
            _end_with(work, ours)
        return work

    return uncompiled(internals.as_override(call, spelling))


for _method, _aliases in METHODS.items():
    # Only the newest name that this torch has: it maps the older ones to that.
    for _spelling in (_method, *_aliases):
        if hasattr(dist.ProcessGroup, _spelling):
            setattr(_AidedGroup, _spelling, _passing(_method, _spelling))
            break
