"""The gate, which every call passes: for each op, the function that takes its raw arguments.

That is the backend's own entry while the framework has nothing to add, and else the general path.
The choice is made when something changes (a switch, an observer, queued work, a failure), so a call
pays nothing for it. An entry passes what it does not take on to the general path.
"""

import functools
from collections.abc import Collection, Mapping
from types import ModuleType
from typing import Protocol

from .._ops.table import OPS
from .engines.base import Engine
from .shortcuts import Entry

#: The gate's functions that start several transfers together. No entry can switch them off.
_BATCHES = ("start_transfers", "batch_isend_irecv")


class Gate(Protocol):
    def __getattr__(self, op: str) -> Entry: ...


def _gate(entries: Mapping[str, Entry]) -> Gate:
    gate = ModuleType("gate")  # a module's functions are quicker to call than an object's
    vars(gate).update(entries)
    return gate


class Gates:
    """The gates of one group, whose entries come from `engine`."""

    def __init__(self, general: Mapping[str, Entry], engine: Engine) -> None:
        self.general, self._names = _gate(general), [*general]
        self._entry = functools.cache(lambda name, off: engine.entry(name, general[name], off))

    def direct(self, off: Collection[str], may_skip: Collection[str]) -> Gate:
        """A gate of the backend's entries. Families that are `off` get one only if `may_skip`."""

        def choose(name: str) -> Entry:
            family = OPS[name].family if name in OPS else "p2p" if name in _BATCHES else None
            if family in off and (family not in may_skip or name in _BATCHES):
                return getattr(self.general, name)  # type: ignore[no-any-return]
            return self._entry(name, family in off)

        return _gate({name: choose(name) for name in self._names})
