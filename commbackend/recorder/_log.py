"""One group's calls on one rank, as they happen."""

import collections
import dataclasses
import operator
from collections.abc import Callable
from time import perf_counter_ns
from typing import Any

from .._base.torch_internals import is_profiling
from .._ops.call import Call
from .._ops.table import OPS
from .._ops.transport import NO_SHORTCUTS, Shortcuts
from .._runtime.observers import Ending
from ._entries import Form, RawEntry, Trait
from ._ring import NUMBERS, Ring

#: By op, then by the bit length of bytes - 1 (no bytes at all come last): calls, bytes, time.
Tallies = collections.defaultdict[str, list[list[int]]]

_MEETS, _UNEVEN, _OFF, _FAILED = map(int, Trait)
# A shortcut that took this long to decline had waited for a peer, and failed.
_WAITED_NS = 1_000_000
_KNOWN_FORMS = 1024
_nbytes = operator.attrgetter("nbytes")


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
        timeline: Ring,
        tallies: Tallies,
    ) -> None:
        self.key, self.ranks, self.timeline, self._tallies = key, ranks, timeline, tallies
        self.collectives: collections.deque[RawEntry] = collections.deque(maxlen=12)
        self.transfers: collections.deque[RawEntry] = collections.deque(maxlen=2)
        self._number = 0
        # The calls in flight.
        self._shortcut: RawEntry | None = None
        self._running: dict[int, RawEntry] = {}
        self._waiting_since = 0

    def in_flight(self) -> list[RawEntry]:
        return [entry for entry in (self._shortcut, *self._running.copy().values()) if entry]

    def begin(self, call: Call) -> Ending:
        is_transfer = call.family == "p2p"
        tensors, nbytes = call.inputs or call.outputs, payload_bytes(call)
        traits = _OFF if call.off else 0
        if call.internal or call.op.uneven or call.family == "scatter":
            traits |= _UNEVEN
        meets = call.op.meets and (nbytes or not tensors)
        if meets and not call.off and call.engine.async_mode == "thread":
            traits |= _MEETS
        self._number += not is_transfer
        start, self._waiting_since = self._waiting_since or perf_counter_ns(), 0
        number = 0 if is_transfer else self._number
        dtype = tensors[0].dtype if tensors else None
        elements = sum([tensor.numel() for tensor in tensors])
        form = (
            self.key,
            call.name,
            call.reduce_op,
            call.global_root,
            dtype,
            elements,
            nbytes,
            traits,
        )
        self._running[id(call)] = (form, number, start, None)

        def end(error: BaseException | None) -> None:
            now = perf_counter_ns()
            entry = ((*form[:-1], traits | _FAILED) if error else form, number, start, now)
            (self.transfers if is_transfer else self.collectives).append(entry)
            self.timeline.add(entry)
            del self._running[id(call)]
            if not error and not call.off:
                tally = self._tally(call.name, nbytes)
                tally[0] += 1
                tally[1] += nbytes
                tally[2] += now - start

        return end

    def wrap(self, shortcuts: Shortcuts) -> Shortcuts:
        names = [field.name for field in dataclasses.fields(Shortcuts)]
        opened = [name for name in names if getattr(shortcuts, name) != getattr(NO_SHORTCUTS, name)]
        return Shortcuts(**{name: self._wrap(name, getattr(shortcuts, name)) for name in opened})

    def _tally(self, name: str, nbytes: int) -> list[int]:
        return self._tallies[name][(nbytes - 1).bit_length() if nbytes else -1]

    def _wrap(self, name: str, shortcut: Callable[..., bool]) -> Callable[..., bool]:
        """`begin` and its ending in one flat function: each Python call here would add a tenth."""
        is_list, has_output = name.endswith("coalesced"), name.endswith("single")
        takes_three = name == "reduce_scatter_single"
        remember, ring = self.collectives.append, self.timeline
        slots, capacity, forms, numbers = ring.count, ring.capacity, ring.forms, ring.numbers
        pack, width = NUMBERS.pack_into, NUMBERS.size
        known: dict[object, tuple[Form, list[int], int]] = {}

        def learn(dtype: Any, size: int, detail: Any) -> tuple[Form, list[int], int]:
            op, root = (None, detail) if name == "broadcast" else (detail, None)
            nbytes = size * len(self.ranks) if name == "all_gather_single" else size
            traits = _UNEVEN * OPS[name].uneven | _MEETS * bool(OPS[name].meets and size)
            form = (self.key, name, op, root, dtype, size // dtype.itemsize, nbytes, traits)
            if len(known) >= _KNOWN_FORMS:
                known.clear()
            # The form keeps `detail` alive, and so its id. An enum is slow to hash.
            known[dtype, size, id(detail)] = facts = form, self._tally(name, nbytes), nbytes
            return facts

        def recorded(first: Any, second: Any, third: Any = None) -> bool:
            if is_profiling():  # the usual path makes the ranges
                return False
            try:
                if has_output:
                    dtype, size, detail = second.dtype, second.nbytes, third
                elif is_list:
                    dtype, size, detail = first[0].dtype, sum(map(_nbytes, first)), second
                else:
                    dtype, size, detail = first.dtype, first.nbytes, second
                facts = known.get((dtype, size, id(detail))) or learn(dtype, size, detail)
            except Exception:  # whatever was passed, the usual path says what is wrong with it
                return False
            form, tally, nbytes = facts
            number, start = self._number + 1, perf_counter_ns()
            self._shortcut = (form, number, start, None)
            try:
                done = shortcut(first, second, third) if takes_three else shortcut(first, second)
                now = perf_counter_ns()
                if done:
                    self._number = number
                    remember((form, number, start, now))
                    slot = next(slots) % capacity
                    forms[slot] = form
                    pack(numbers, slot * width, number, start, now)
                    tally[0] += 1
                    tally[1] += nbytes
                    tally[2] += now - start
                elif now - start > _WAITED_NS:
                    self._waiting_since = start
                return done
            finally:
                self._shortcut = None

        return recorded
