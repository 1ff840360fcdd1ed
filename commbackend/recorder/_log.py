"""One group's calls on one rank, as they happen."""

import collections
import dataclasses
from collections.abc import Callable
from time import perf_counter_ns
from typing import Any

from torch import Tensor
from torch.autograd import profiler

from .. import _calls as calls
from .._calls import Call
from .._observers import Ending
from .._primitives import NO_SHORTCUTS, Shortcuts
from ._entries import Trait

RawEntry = tuple[Any, ...]
#: By op, then by the bit length of bytes - 1 (no bytes at all come last): calls, bytes, time.
Tallies = collections.defaultdict[str, list[list[int]]]

_MEETS, _UNEVEN, _OFF, _FAILED = map(int, Trait)
_MEETING_CALLS = (calls.AllReduce, calls.AllGatherSingle, calls.ReduceScatterSingle)
_UNEVEN_CALLS = (calls.AllGatherList, calls.AllToAllList, calls.Scatter)
# A shortcut that took this long to decline had waited for a peer, and failed.
_WAITED_NS = 1_000_000


def new_tallies() -> Tallies:
    return collections.defaultdict(lambda: [[0, 0, 0] for _ in range(65)])


def payload_bytes(call: Call) -> int:
    """The larger side, as nccl-tests counts: a gather's output, a scatter's input."""
    inputs = sum([tensor.nbytes for tensor in call.inputs])
    if call.outputs is call.inputs:
        return inputs
    return max(inputs, sum([tensor.nbytes for tensor in call.outputs]))


class GroupLog:
    def __init__(
        self,
        key: str,
        ranks: tuple[int, ...],
        timeline: collections.deque[RawEntry],
        tallies: Tallies,
    ) -> None:
        self.key, self.ranks, self.timeline, self._tallies = key, ranks, timeline, tallies
        self.collectives: collections.deque[RawEntry] = collections.deque(maxlen=12)
        self.transfers: collections.deque[RawEntry] = collections.deque(maxlen=2)
        self._number = 0
        # The calls in flight, each an entry without its end.
        self._shortcut: RawEntry | None = None
        self._running: dict[int, RawEntry] = {}
        self._waiting_since = 0

    def in_flight(self) -> list[RawEntry]:
        return [(*head, None) for head in (self._shortcut, *self._running.copy().values()) if head]

    def begin(self, call: Call) -> Ending:
        is_transfer = call.family == "p2p"
        tensors, nbytes = call.inputs or call.outputs, payload_bytes(call)
        traits = _OFF if call.off else 0
        if call.internal or isinstance(call, _UNEVEN_CALLS):
            traits |= _UNEVEN
        meets = call.family == "barrier" or (nbytes and isinstance(call, _MEETING_CALLS))
        if meets and not call.off and call.engine.async_mode == "thread":
            traits |= _MEETS
        self._number += not is_transfer
        start, self._waiting_since = self._waiting_since or perf_counter_ns(), 0
        head = self._running[id(call)] = (
            self.key,
            0 if is_transfer else self._number,
            call.name,
            call.op,
            None if call.root is None else self.ranks[call.root],
            tensors[0].dtype if tensors else None,
            sum([tensor.numel() for tensor in tensors]),
            nbytes,
            traits,
            start,
        )

        def end(error: BaseException | None) -> None:
            now = perf_counter_ns()
            entry = (*head[:-2], traits | _FAILED, start, now) if error else (*head, now)
            (self.transfers if is_transfer else self.collectives).append(entry)
            self.timeline.append(entry)
            del self._running[id(call)]
            if not error and not call.off:
                tally = self._tallies[call.name][(nbytes - 1).bit_length() if nbytes else -1]
                tally[0] += 1
                tally[1] += nbytes
                tally[2] += now - start

        return end

    def wrap(self, shortcuts: Shortcuts) -> Shortcuts:
        names = [field.name for field in dataclasses.fields(Shortcuts)]
        opened = [name for name in names if getattr(shortcuts, name) != getattr(NO_SHORTCUTS, name)]
        return Shortcuts(**{name: self._wrap(name, getattr(shortcuts, name)) for name in opened})

    def _wrap(self, name: str, shortcut: Callable[..., bool]) -> Callable[..., bool]:
        """`begin` and its ending in one flat function: each Python call here would add a tenth."""
        key, collectives, tallies = self.key, self.collectives, self._tallies[name]
        is_list, has_root, has_op = (
            name.endswith("coalesced"),
            name == "broadcast",
            "reduce" in name,
        )
        input_at = int(name.endswith("single"))
        growth = len(self.ranks) if name == "all_gather_single" else 1
        traits = {"broadcast": 0, "all_to_all_single": _UNEVEN}.get(name, _MEETS)

        def recorded(*arguments: Any) -> bool:
            if profiler._is_profiler_enabled:  # the usual path makes the ranges
                return False
            input = arguments[input_at]
            try:
                if is_list:
                    dtype, elements = input[0].dtype, sum(map(Tensor.numel, input))
                else:
                    dtype, elements = input.dtype, input.numel()
                nbytes = elements * dtype.itemsize * growth
            except Exception:  # whatever was passed, the usual path says what is wrong with it
                return False
            if not nbytes:
                return False
            number, start = self._number + 1, perf_counter_ns()
            op, root = arguments[-1] if has_op else None, arguments[1] if has_root else None
            head = (key, number, name, op, root, dtype, elements, nbytes, traits, start)
            self._shortcut = head
            try:
                done = shortcut(*arguments)
            finally:
                self._shortcut = None
            now = perf_counter_ns()
            if not done:
                if now - start > _WAITED_NS:
                    self._waiting_since = start
                return False
            self._number, entry = number, head + (now,)  # noqa: RUF005 (it is faster)
            collectives.append(entry)
            self.timeline.append(entry)
            tally = tallies[(nbytes - 1).bit_length()]
            tally[0] += 1
            tally[1] += nbytes
            tally[2] += now - start
            return True

        return recorded
