"""Whether the ranks are making the same call, and the error that says how they differ."""

import zlib
from collections.abc import Iterable, Sequence

from torch import Tensor

from .errors import MismatchError, name_ranks


def mismatch(heading: str, ranks: Sequence[int], values: Iterable[str]) -> MismatchError:
    """An error that lists each rank's value, and blames those outside the majority."""
    holders: dict[str, list[int]] = {}
    for rank, value in zip(ranks, values, strict=True):
        holders.setdefault(value, []).append(rank)
    lines = "".join(f"\n  {name_ranks(members)}: {value}" for value, members in holders.items())
    majority = max(map(set, holders.values()), key=len)
    return MismatchError(heading + lines, [rank for rank in ranks if rank not in majority])


def require_same_call(group_name: str, ranks: Sequence[int], calls: Sequence[str]) -> None:
    """Raises MismatchError unless `calls`, a description from each of `ranks`, are all equal."""
    if len(set(calls)) > 1:
        raise mismatch(f"a call on group {group_name!r} differs between ranks", ranks, calls)


class CallsDiffer(ConnectionError):
    """A ConnectionError starts the roll call, which then shows each rank's differing call."""


class CallTally:
    """One rank's count of a group's collectives, for a transport that would not notice a mismatch.

    Each rank takes a term from `enter`, the transport adds them up as int64, and `check` judges
    the sum.
    """

    def __init__(self, rank: int) -> None:
        self._rank, self._calls, self._digest = rank, 0, 0
        #: The call as the user made it, from `do_announce`. It counts in the next term.
        self.announced: object = None

    def skip(self) -> None:
        """Counts a call that was switched off."""
        self._calls += 1

    def enter(
        self, call: object, outputs: Sequence[Tensor] = (), inputs: Sequence[Tensor] = ()
    ) -> int:
        """This rank's term for a call whose `repr` must be the same everywhere.

        An all-to-all also passes its tensor for each rank, whose sizes must match in pairs.
        """
        self._calls += 1
        self._digest, self.announced = _digest(self._calls, self.announced, call), None
        # Over the whole group these cancel out, if each receiver expects what its sender sends.
        return self._digest + sum(
            _digest(self._rank, peer, input.dtype, input.numel())
            - _digest(peer, self._rank, output.dtype, output.numel())
            for peer, (output, input) in enumerate(zip(outputs, inputs, strict=True))
        )

    def agrees(self, total: int, count: int) -> bool:
        """Whether `total` is the sum of `count` ranks' terms for the call last entered here."""
        return total == self._digest * count

    def check(self, total: int, count: int) -> None:
        """Unless it `agrees`, raises an error that the framework turns into a MismatchError."""
        if not self.agrees(total, count):
            raise CallsDiffer("the ranks' calls or split sizes do not match")


def _digest(*facts: object) -> int:
    return zlib.crc32(repr(facts).encode())
