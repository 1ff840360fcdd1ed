"""Comm-off switches: which families of calls send nothing."""

import collections
import contextlib
import dataclasses
import re
import warnings
from collections.abc import Callable, Iterable, Iterator

from ._errors import unknown_name
from ._primitives import Shortcuts

FAMILIES = (
    "all_reduce",
    "reduce",
    "broadcast",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "gather",
    "scatter",
    "p2p",
    "barrier",
)
_NAMES = {family: (family,) for family in FAMILIES} | {
    "backward": ("all_gather", "reduce_scatter"),
    "all": FAMILIES,
}
_BY_LETTERS = {name.replace("_", ""): families for name, families in _NAMES.items()}


def parse_families(names: Iterable[str]) -> frozenset[str]:
    """The families that these names cover. A name can be a list itself: 'AllReduce, broadcast'."""
    families: set[str] = set()
    for text in names:
        if not isinstance(text, str):
            raise TypeError(f"a family is named by a string such as 'all_reduce', not {text!r}")
        for name in filter(None, (part.strip().lower() for part in text.split(","))):
            letters = re.sub(r"[\s_-]", "", name)
            if letters not in _BY_LETTERS:
                raise ValueError(unknown_name("family", name, _NAMES))
            families.update(_BY_LETTERS[letters])
    return frozenset(families)


def shortcuts_of(families: frozenset[str]) -> list[str]:
    """The names of these families' shortcuts."""
    prefixes = tuple(families - {"reduce"})  # it has none, and must not take reduce_scatter's
    return [each.name for each in dataclasses.fields(Shortcuts) if each.name.startswith(prefixes)]


class Switches:
    """A family is off while its flag is set or a `comm_off` block holds it."""

    def __init__(self, on_change: Callable[[], None], warned: set[str]) -> None:
        self.off: frozenset[str] = frozenset()
        #: Above zero while `comm_cost` holds them, which is no mistake to warn of or to report.
        self.trials = 0
        self._flags: set[str] = set()
        self._holds: collections.Counter[str] = collections.Counter()
        self._on_change, self._warned = on_change, warned

    def set(self, families: frozenset[str], flag: bool) -> None:
        if not isinstance(flag, int):
            raise TypeError(f"flag must be True or False, not {flag!r}")
        if flag:
            self._warn(families)
        self._flags = self._flags | families if flag else self._flags - families
        self._update()

    @contextlib.contextmanager
    def hold(self, families: frozenset[str], on_trial: bool = False) -> Iterator[None]:
        if not on_trial:
            self._warn(families)
        self.trials += on_trial
        self._holds.update(families)
        self._update()
        try:
            yield
        finally:
            self.trials -= on_trial
            self._holds.subtract(families)
            self._update()

    def _warn(self, families: frozenset[str]) -> None:
        if new := sorted(families - self._warned):
            self._warned.update(new)
            text = f"communication is off for {', '.join(new)}: results are no longer valid"
            warnings.warn(text, RuntimeWarning, stacklevel=1)

    def _update(self) -> None:
        self.off = frozenset((*self._flags, *+self._holds))
        self._on_change()


class Switchable:
    """The switches' public face, for one group and for the whole process alike."""

    def _own_switches(self) -> Switches:
        raise NotImplementedError

    def comm_off(self, *families: str) -> "contextlib._GeneratorContextManager[None]":
        """A context manager and decorator within which these families, or all, send nothing."""
        return self._hold(parse_families(families or ["all"]))

    def all_reduce_comm_off(self, flag: bool) -> None:
        """Switches every form of all_reduce off, or on again."""
        self._set("all_reduce", flag)

    def all_gather_comm_off(self, flag: bool) -> None:
        """Switches every form of all_gather off, or on again."""
        self._set("all_gather", flag)

    def reduce_scatter_comm_off(self, flag: bool) -> None:
        """Switches every form of reduce_scatter off, or on again."""
        self._set("reduce_scatter", flag)

    def broadcast_comm_off(self, flag: bool) -> None:
        """Switches broadcast off, or on again."""
        self._set("broadcast", flag)

    def reduce_comm_off(self, flag: bool) -> None:
        """Switches reduce off, or on again."""
        self._set("reduce", flag)

    def backward_comm_off(self, flag: bool) -> None:
        """Switches all_gather and reduce_scatter off, or on again."""
        self._set("backward", flag)

    def _set(self, name: str, flag: bool) -> None:
        self._own_switches().set(parse_families([name]), flag)

    @contextlib.contextmanager
    def _hold(self, families: frozenset[str]) -> Iterator[None]:
        with self._own_switches().hold(families):
            yield
