"""Comm-off switches: which families of calls send nothing."""

import collections
import contextlib
import re
import warnings
from collections.abc import Callable, Iterable, Iterator

from .._base.errors import unknown_name
from .._ops.table import FAMILIES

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


class Switches:
    """A family is off while its flag is set or a `comm_off` block holds it."""

    def __init__(self, on_change: Callable[[], None], warned: set[str]) -> None:
        self.off: frozenset[str] = frozenset()
        #: Above zero while `comm_cost` has families off, which needs no warning or report.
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


@contextlib.contextmanager
def comm_off_in(find: Callable[[], Switches], families: frozenset[str]) -> Iterator[None]:
    """The switches are found on entry, since a decorator is made before there are any."""
    with find().hold(families):
        yield
