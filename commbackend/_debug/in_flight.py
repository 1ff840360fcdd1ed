"""Debug mode: notices that the program has written to a tensor that an async call still reads."""

import weakref
import zlib
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from .._base.dense import Staging, bytes_of, may_overlap
from .._base.errors import CommError
from .._base.torch_internals import version_of
from .._ops.call import Call
from .._runtime.observers import Ending

# Each new call is checked against all the pending ones.
_MOST_PENDING = 256


class _Before(NamedTuple):
    """A call's inputs, as they were when it was made."""

    site: str | None
    #: None if an earlier async call is still to write them.
    checksum: int | None
    #: Those that the call overwrites, each with the count that torch keeps of writes to it.
    versions: list[tuple[Tensor, int]]


class WriteDetector:
    """It looks only at the CPU's tensors. On an accelerator, streams order such writes."""

    def __init__(self) -> None:
        self._pending: weakref.WeakKeyDictionary[Call, _Before] = weakref.WeakKeyDictionary()

    def watch(self, call: Call, site: str | None) -> None:
        """On the caller's thread, as it makes an async call."""
        if call.off or not (call.tensors and call.tensors[0].is_cpu):
            return
        checksum, versions = None, []
        if (sent := call.sent) and len(self._pending) < _MOST_PENDING:
            earlier = [each() for each in self._pending.keyrefs()]
            if not may_overlap([out for each in earlier if each for out in each.outputs], sent):
                checksum = _checksum(sent)
        if call.outputs is call.inputs:
            # Views share one count, so it says nothing about a part of a larger buffer.
            whole = [each for each in sent if each.nbytes == each.untyped_storage().nbytes()]
            versions = [(each, version_of(each)) for each in whole if not each.is_inference()]
        self._pending[call] = _Before(site, checksum, versions)

    def begin(self, call: Call, rank: int) -> Ending | None:
        """Once the peers have come. The error is raised by the call's `wait`."""
        if (before := self._pending.get(call)) is None:
            return None

        def has_changed() -> bool:
            return before.checksum is not None and _checksum(call.sent) != before.checksum

        changed_early = has_changed()

        def end(error: BaseException | None) -> None:
            del self._pending[call]
            changed = changed_early or any(version_of(t) != old for t, old in before.versions)
            if error is None and (
                changed or (not may_overlap(call.outputs, call.sent) and has_changed())
            ):
                site = f" at {before.site}" if before.site else ""
                text = f"rank {rank} wrote to a tensor that the async call {call}{site} was using"
                raise CommError(f"{text}; wait for the call first", [rank])

        return end


def _checksum(tensors: Sequence[Tensor]) -> int:
    checksum = 0
    for tensor in tensors:
        checksum = zlib.crc32(bytes_of(Staging().input(tensor)), checksum)
    return checksum
