"""The gate, which every call passes: for each op, the function that takes its raw arguments.

While the framework has nothing to add, that is the backend's own entry or a plan. Else it is the
general path. The choice is made when something changes (a switch, an observer, queued work, a
failure), so a call pays nothing for it. An entry passes what it does not take to the general path.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence, Sized
from types import ModuleType
from typing import Any, Protocol

from .._ops.table import OPS
from .._ops.transfers import P2POp
from .._ops.transport import NO_SHORTCUTS, Shortcuts
from .capture import is_capturing
from .health import Health
from .native import Entry, NativePath
from .work import Handle, Work

#: The native path's entries that are not an op's. They return None for what they do not take.
ALL_GATHER_BYTES, BATCHES = "all_gather_bytes", ("start_transfers", "batch_isend_irecv")
#: The ops that have a shortcut, each with how many of its arguments that takes.
_SHORTCUTS = {field.name: 2 for field in dataclasses.fields(Shortcuts)} | {
    "reduce_scatter_single": 3
}


class Gate(Protocol):
    """An attribute for each op, which takes the arguments of its check, and then `async_op`."""

    all_gather_bytes: Callable[[bytes], list[bytes] | None]
    start_transfers: Callable[[list[tuple[Any, ...]]], list[Handle] | None]
    batch_isend_irecv: Callable[[Sequence[P2POp], object], list[Work] | None]

    def __getattr__(self, op: str) -> Entry: ...


def _gate(entries: Mapping[str, Entry]) -> Gate:
    gate = ModuleType("gate")  # Python calls a module's functions sooner than an object's
    vars(gate).update(entries)
    return gate


class Gates:
    """The gates of one group."""

    def __init__(self, general: Mapping[str, Entry], native: NativePath | None) -> None:
        self._general = dict.fromkeys((ALL_GATHER_BYTES, *BATCHES), lambda *_: None) | dict(general)
        self.general = _gate(self._general)
        self.gather_bytes = self.general.all_gather_bytes
        if native:
            self._native_entry = functools.cache(
                lambda name, off: native.entry(name, self._general[name], off)
            )
            self.gather_bytes = self._native_entry(ALL_GATHER_BYTES, False) or self.gather_bytes

    def to_native(self, off: Collection[str], skips: Collection[str]) -> Gate:
        """Of the families that are `off`, the native path may skip calls of those in `skips`."""
        entries: dict[str, Entry | None] = {ALL_GATHER_BYTES: self.gather_bytes}
        if "p2p" not in off:
            entries |= {name: self._native_entry(name, False) for name in BATCHES}
        for name, op in OPS.items():
            if op.family not in off or op.family in skips:
                entries[name] = self._native_entry(name, op.family in off)
        return _gate(self._general | {name: entry for name, entry in entries.items() if entry})

    def to_shortcuts(
        self, shortcuts: Shortcuts, plans: Mapping[str, Entry], off: Collection[str], blocks: Sized
    ) -> Gate:
        entries = {name: plan for name, plan in plans.items() if OPS[name].family not in off}
        entries |= {
            name: _behind(each, _SHORTCUTS[name], entries.get(name, self._general[name]), blocks)
            for name, each in _given(shortcuts).items()
            if OPS[name].family not in off
        }
        return _gate(self._general | entries) if entries else self.general


def _behind(shortcut: Callable[..., bool], count: int, general: Entry, blocks: Sized) -> Entry:
    """A shortcut knows only the plain, blocking form, in which the other arguments are None."""

    def entry(*arguments: Any) -> Any:
        for argument in arguments[count:-1]:
            if argument is not None:
                return general(*arguments)
        if arguments[-1] or blocks or is_capturing() or not shortcut(*arguments[:count]):
            return general(*arguments)
        return None

    return entry


def counted(shortcuts: Shortcuts, health: Health) -> Shortcuts:
    """Their calls count as the general path's do, which a peer may have taken."""

    def count(name: str, shortcut: Callable[..., bool]) -> Callable[..., bool]:
        def call(*arguments: Any) -> bool:
            health.collectives += 1
            health.running, taken = name, False
            try:
                return (taken := shortcut(*arguments))
            finally:
                health.running = None
                health.collectives -= not taken

        return call

    return Shortcuts(**{name: count(name, each) for name, each in _given(shortcuts).items()})


def _given(shortcuts: Shortcuts) -> dict[str, Callable[..., bool]]:
    entries = {name: getattr(shortcuts, name) for name in _SHORTCUTS}
    return {name: each for name, each in entries.items() if each is not getattr(NO_SHORTCUTS, name)}
