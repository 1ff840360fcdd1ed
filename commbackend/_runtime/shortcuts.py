"""A plugin's `Shortcuts`, as entries for the gate."""

import dataclasses
import functools
from collections.abc import Callable, Sized
from typing import Any

from .._ops.primitives import Primitives, primitive
from .._ops.transport import Shortcuts
from .capture import is_capturing
from .health import Health

#: Takes an op's raw arguments, and then `async_op`.
Entry = Callable[..., Any]

_DECLINING = {field.name: field.default for field in dataclasses.fields(Shortcuts)}


class ShortcutEntries:
    def __init__(self, transport: Primitives, health: Health, open_blocks: Sized) -> None:
        self._transport, self._health, self._open_blocks = transport, health, open_blocks

    @functools.cached_property
    def _shortcuts(self) -> Shortcuts:
        return primitive(self._transport, "shortcuts")()  # type: ignore[no-any-return]

    def entry(self, op: str, general: Entry) -> Entry:
        """A shortcut knows only the plain, blocking form, in which the other arguments are None."""
        if op not in _DECLINING or (shortcut := getattr(self._shortcuts, op)) is _DECLINING[op]:
            return general
        count = 3 if op == "reduce_scatter_single" else 2
        health, open_blocks = self._health, self._open_blocks

        def entry(*arguments: Any) -> Any:
            for argument in arguments[count:-1]:
                if argument is not None:
                    return general(*arguments)
            if arguments[-1] or open_blocks or is_capturing():
                return general(*arguments)
            # Count it as the general path would, since a peer may have taken that path.
            health.collectives += 1
            health.running, taken = op, False
            try:
                taken = shortcut(*arguments[:count])
            finally:
                health.running = None
                health.collectives -= not taken
            return None if taken else general(*arguments)

        return entry
