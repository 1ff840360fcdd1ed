"""Runs one rank of a recording alone: each call gets what it got then.

Its groups are of a backend that moves nothing. An observer compares each call with the recorded
one as it begins, and writes the recorded bytes to its outputs as it ends.
"""

import collections
import dataclasses
import functools
import logging
import os
import threading
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor
from torch.distributed import HashStore, Store

from .._base.dense import Staging, bytes_of, view_as, writing
from .._base.errors import CommError, MismatchError
from .._base.torch_internals import send_all_groups_to
from .._c10d.bridge import NAME
from .._c10d.callers import in_object_collective
from .._group.backend import Backend
from .._group.state import Origin, state_of
from .._ops.call import Call, Provenance
from .._ops.primitives import FORMS, Primitives
from .._ops.transport import Rendezvous, Transfer
from .._runtime.observers import Ending, Observer
from .._runtime.session import current
from .._setup import replaying
from ._contents import Digests
from ._diff import is_at, same_call
from ._entries import Row, Trait
from ._folder import RankRecording, file_of
from ._journal import form_of, payload_bytes
from ._recorder import GroupKeys, program_line

logger = logging.getLogger("commbackend")


class _Arrived(Transfer):
    def __init__(self, sender: int | None) -> None:
        self._sender = sender

    def wait(self) -> int | None:
        return self._sender

    def poll(self) -> bool:
        return True


class ReplayBackend(Backend):
    """Every call runs at once on its caller's thread, where a debugger can follow it."""

    device_types: ClassVar[tuple[str, ...]] = ("cpu",)
    async_mode = "inline"
    #: The senders of the receives from any source that are about to start.
    senders: collections.deque[int]

    def do_connect(self) -> None:
        self.senders = collections.deque()
        vars(self)["device_types"] = self.options["device_types"]

    def do_isend(self, tensor: Tensor, dst: int, tag: int) -> Transfer:
        return _Arrived(None)

    def do_irecv(self, tensor: Tensor, src: int | None, tag: int) -> Transfer:
        return _Arrived(self.senders.popleft() if src is None else None)

    def do_set_timeout(self, seconds: float) -> None:
        """Any timeout will do. Without this, a long `monitored_barrier` would ask the store."""


for _plain, _others in FORMS.items():
    for _name in (_plain, *_others):
        setattr(ReplayBackend, _name, lambda *arguments: None)


class Replay(Observer):
    def __init__(self, recording: RankRecording, ignored: Sequence[str]) -> None:
        """The inputs of calls from the `ignored` lines may differ from the recorded ones."""
        header = recording.header
        if not header.has_data:
            text = f"has no data to replay; record the job with --record-data {header.rank}"
            raise recording.damaged(text)
        try:
            self._data = file_of(recording.folder, header.rank, ".data").open("rb", buffering=0)
        except FileNotFoundError:
            raise recording.damaged(f"is incomplete: rank{header.rank}.data is missing") from None
        self.place = Rendezvous(HashStore(), header.rank, header.size, header.local_rank)
        #: How many calls have been replayed, and the first error that a call was given.
        self.calls = 0
        self.stopped_by: CommError | None = None
        self._recording, self._ignored, self._digests = recording, ignored, Digests()
        self._lanes = recording.lanes()
        self._places: collections.Counter[tuple[str, bool]] = collections.Counter()
        self._group_keys, self._keys = GroupKeys(), dict[Primitives, str]()
        self._warned_of: set[str | None] = set()
        self._lock = threading.Lock()

    def stand_in(self) -> None:
        """From now on, this process looks to a program as the recorded rank's did."""
        header, session = self._recording.header, current.session
        os.environ.update(
            RANK=str(header.rank),
            WORLD_SIZE=str(header.size),
            LOCAL_RANK=str(header.local_rank),
            LOCAL_WORLD_SIZE=header.local_size,
        )
        # Programs check that these are set. Nothing connects to them.
        os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
        os.environ.setdefault("MASTER_PORT", "29500")
        torch.set_num_threads(header.threads)
        torch.manual_seed(header.seed)  # for a program that sets no seed of its own
        replaying.stand_in = self
        session.attach(self)
        send_all_groups_to(NAME, (self.place.store, header.rank, header.size))

    def build(self, store: Store, rank: int, timeout: float, origin: Origin) -> Backend:
        origin = dataclasses.replace(origin, backend=self._recording.header.backend, is_alone=True)
        devices = {"cpu", *filter(None, (form.device for form in self._recording.names.forms))}
        options = {"device_types": tuple(sorted(devices))}
        group = ReplayBackend(store, rank, len(origin.ranks), timeout, options, _origin=origin)
        # The framework's own exchanges must be on the device that they were on.
        key = self._keys[group]
        if device := next((g.device for g in self._recording.names.groups if g.key == key), None):
            group.device = torch.device(device)
        return group

    def open(self, group: Primitives) -> None:
        if group not in self._keys and group.rank >= 0:
            self._keys[group] = self._group_keys.next_for(group)

    def admit(self, group: Primitives, call: Call, deferred: bool) -> bool:
        call.may_fuse = False
        if not call.note.line:  # or the recorder has noted it
            call.note = Provenance(
                program_line(), has_pickles=call.internal or in_object_collective()
            )
        return True

    def begin(self, group: Primitives, call: Call) -> Ending | None:
        lane = self._keys[group], call.family == "p2p"
        with self._lock:
            slots, place = self._lanes.get(lane, ()), self._places[lane]
            row = self._recording.log.row(slots[place]) if place < len(slots) else None
            name = row and self._recording.names.forms[row.form].name
            if call.name == "monitored_barrier" != name:
                return None  # torch makes that call on its backend, where --wrap does not see it
            self._places[lane] += 1
        try:
            if row is None:
                raise self._past_the_end(group, call)
            self._check(group, call, row)
        except CommError as error:
            self.stopped_by = self.stopped_by or error
            raise
        self.calls += 1
        if lane[1] and call.root is None:
            assert isinstance(group, ReplayBackend)
            group.senders.append(row.sender)
        return functools.partial(self._end, call, row) if call.outputs else None

    def _past_the_end(self, group: Primitives, call: Call) -> CommError:
        cause = "the recording has no such call"
        if self._recording.log.last_slots:
            cause = "the recording had reached its limit by then; raise it with --record-limit"
        return MismatchError(f"{self._stop(call)}: {cause}. It is {call} on {group.group_name!r}")

    def _check(self, group: Primitives, call: Call, row: Row) -> None:
        form, entry = self._recording.names.forms[row.form], self._recording.entry(row)
        ignored = is_at(form.line, self._ignored) or is_at(call.note.line, self._ignored)
        has_pickles = form.traits & Trait.PICKLES
        fits = same_call(form, form_of(call)) and getattr(call, "tag", row.tag) == row.tag
        if not fits or not (has_pickles or payload_bytes(call) == row.nbytes):
            raise MismatchError(
                f"{self._stop(call, row)}: the program makes another call than it did then\n"
                f"  now:  {call} on group {group.group_name!r}\n"
                f"  then: {entry.describe()} at {entry.line}"
            )
        if row.input_digest and not ignored and self._digests.now(call.sent) != row.input_digest:
            if not has_pickles:
                raise MismatchError(
                    f"{self._stop(call, row)}: its input to {call} on group {group.group_name!r} "
                    "differs from the recorded one"
                )
            if call.note.line not in self._warned_of:
                self._warned_of.add(call.note.line)
                text = "replay: the pickle sent at %s differs, as those of equal objects can"
                logger.warning(text, call.note.line)
        if not form.traits & Trait.TRANSFER:
            self._require_result(call, row)

    def _require_result(self, call: Call, row: Row) -> None:
        if row.failed or not row.end:
            fate = "failed" if row.failed else "never ended"
            raise CommError(f"{self._stop(call, row)}: in the recorded run, {call} {fate}")

    def _end(self, call: Call, row: Row, error: BaseException | None) -> None:
        if error is None:
            try:
                self._require_result(call, row)
                self._fill(call, row)
            except CommError as cause:
                self.stopped_by = self.stopped_by or cause
                state_of(call.transport).health.fail(cause)
                raise

    def _fill(self, call: Call, row: Row) -> None:
        if not (total := sum(output.nbytes for output in call.outputs)):
            return
        if not row.data:
            raise CommError(
                f"{self._stop(call, row)}: the result of {call} was not kept. If the data had "
                "reached its limit, raise that with --record-limit"
            )
        stored, rank = torch.empty(total, dtype=torch.uint8, device="cpu"), self.place.rank
        rest, start = bytes_of(stored).cast("B"), row.data - total
        while rest and start >= 0 and (count := os.preadv(self._data.fileno(), [rest], start)):
            rest, start = rest[count:], start + count
        if rest and start >= 0:
            raise self._recording.damaged(f"is cut short: the end of rank{rank}.data is missing")
        with writing(call.outputs):
            staging = Staging()
            parts = stored.split([output.nbytes for output in call.outputs])
            for output, part in zip(call.outputs, parts, strict=True):
                view_as(staging.output(output), torch.uint8).copy_(part)
            staging.write_back()
        if self._digests.now(call.outputs) != row.output_digest:
            raise MismatchError(
                f"{self._stop(call, row)}: rank{rank}.data does not hold the result of {call}. "
                "Its outputs have another size than then, or that file is damaged or another job's"
            )

    def _stop(self, call: Call, row: Row | None = None) -> str:
        step = f" in step {row.step}" if row else ""
        line = f" at {call.note.line}" if call.note.line else ""
        return f"the replay of rank {self.place.rank} stops{step}{line}"
