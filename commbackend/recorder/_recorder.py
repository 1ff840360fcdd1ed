"""One rank's recorder: the observer that feeds the log, and posts each group's last calls."""

import collections
import contextlib
import logging
import os
import sys
import threading
import time
import weakref
import zlib
from collections.abc import Iterable
from pathlib import Path

import torch
from torch.profiler import record_function

from .._base.errors import ConfigError
from .._base.sites import call_site, whereabouts
from .._base.torch_internals import current_autograd_node, is_profiling
from .._c10d.callers import in_object_collective
from .._debug import steps
from .._group.backend import Backend
from .._group.objects import from_each_rank
from .._group.state import state_of
from .._ops.call import Call, Provenance
from .._ops.primitives import Primitives
from .._runtime.observers import Ending, Observer
from .._runtime.session import Session
from .._setup import replaying
from .._setup.environment import RecordSettings
from ._buckets import BucketWatcher
from ._entries import Group
from ._folder import Header, RankWriter, holds_another_job, ranks_in, remove_files
from ._journal import GroupJournal, Journal, LoggedCall
from ._log import HEADER, ROW
from ._publisher import CallLogPublisher
from ._timeline import Part

logger = logging.getLogger("commbackend")

# What torch's object collectives exchange: the pickles, and their lengths.
_OBJECT_DTYPES = (torch.uint8, torch.int64)


class _Thread(threading.local):
    is_muted = False


class Recorder(Observer):
    def __init__(self) -> None:
        self.journal = Journal()
        #: Whether a recording of the whole job is on, which `stop` must not end.
        self.records_job = False
        self._groups: dict[Primitives, GroupJournal] = {}
        self._publishers: dict[Primitives, CallLogPublisher] = {}
        self._keys = GroupKeys()
        self._clock_shift = time.time_ns() - time.perf_counter_ns()
        self._thread = _Thread()
        self._buckets: BucketWatcher | None = None
        #: A recording that waits for the first group, which tells the rank.
        self._wanted: RecordSettings | None = None

    def start(self, session: Session, capacity: int | None = None) -> None:
        journal = self.journal
        if capacity and capacity != journal.capacity:
            journal.capacity = capacity
            if not journal.contents:  # a recording has room enough
                kept = journal.writer
                journal.write_to(None)
                if kept:
                    self._keep_in(kept.folder, kept.header)
        # Those of groups that ended while it was stopped.
        self._groups = {each: own for each, own in self._groups.items() if each in session.groups}
        if self not in session.observers:
            session.attach(self)

    def record(self, session: Session, settings: RecordSettings) -> None:
        if self._wanted or self.journal.contents:
            raise ValueError("a recording is on already")
        if first := next(iter(session.groups), None):
            self._open_recording(first, settings)
        else:
            self._wanted = settings
        self.start(session)

    def keep_in(self, folder: Path, group: Primitives) -> None:
        """Moves a log that is in memory to a folder, where it outlives the process."""
        if not self.journal.writer:
            self._keep_in(folder, self._header(group, None))

    def stop(self, session: Session) -> None:
        if self.records_job:
            return
        session.detach(self)
        while self._publishers:
            self._publishers.popitem()[1].close(None)
        if contents := self.journal.contents:
            contents.collect(wait=True)
        if self.journal.writer:
            self.journal.write_to(None)
        self._wanted = self._buckets = None

    def part(self) -> Part:
        """This rank's share of the timeline, on the wall clock."""
        shift = self._clock_shift
        in_flight = [each for own in self._groups.copy().values() for each in own.in_flight(shift)]
        entries = in_flight + self.journal.timeline(shift)
        distinct = {(entry.name, entry.start): entry for entry in entries}
        return Part([*distinct.values()], time.perf_counter_ns() + shift, _clock_name(), shift)

    def gather_parts(self, group: Backend) -> dict[int, Part]:
        own = self.part()
        if replaying.stand_in:  # this exchange is in no recording
            return {group.ranks[group.rank]: own}
        self._thread.is_muted = True
        try:
            return dict(zip(group.ranks, from_each_rank(group, own), strict=True))
        finally:
            self._thread.is_muted = False

    def open(self, group: Primitives) -> None:
        if wanted := self._wanted:
            self._wanted = None
            self._open_recording(group, wanted)
        if group not in self._groups:
            named = Group(self._keys.next_for(group), str(group.device))
            self._groups[group] = GroupJournal(self.journal, named)
        if group not in self._publishers:
            first = next(iter(self._publishers.values()), None)
            self._publishers[group] = CallLogPublisher(
                group, self._groups[group], lambda: list(self._in_flight_outside(group)), first
            )

    def admit(self, group: Primitives, call: Call, deferred: bool) -> bool:
        if deferred and is_profiling():
            # The profiler does not see the thread that will run it.
            with record_function(f"commbackend::{call.name} (start)"):
                pass
        if self._thread.is_muted:
            return False
        model, has_pickles = 0, False
        if buckets := self._buckets:
            # How a block fuses depends on the peers' tensors, which a replay does not have.
            call.may_fuse, call.needs_outputs = False, True
            if call.tensors:
                first = call.tensors[0]
                has_pickles = call.internal or (
                    first.dtype in _OBJECT_DTYPES and in_object_collective()
                )
                if (node := current_autograd_node()) and call.op.family == "all_reduce":
                    model = buckets.model_of(node, first.numel())
        call.note = Provenance._make((program_line(), steps.current, model, has_pickles))
        return True

    def begin(self, group: Primitives, call: Call) -> Ending:
        end = LoggedCall(self._groups[group], call).end
        if not is_profiling() or (call.family == "p2p" and call.name not in ("send", "recv")):
            return end  # a range cannot outlive the function that began it
        span = record_function(f"commbackend::{call.name}").__enter__()

        def end_with_range(error: BaseException | None) -> None:
            span.__exit__(None, None, None)
            end(error)

        return end_with_range

    def explain(self, group: Primitives, failed: bool) -> str:
        publisher = self._publishers.get(group)
        return publisher.line_up(ask=failed) if publisher else ""

    def close(self, group: Primitives, failed: bool) -> None:
        if publisher := self._publishers.pop(group, None):
            publisher.close("" if failed else "has left the group")
        self._groups.pop(group, None)
        if (contents := self.journal.contents) and not failed:  # or the device may never answer
            contents.collect(wait=True)

    def _keep_in(self, folder: Path, header: Header) -> None:
        limit = HEADER.size + self.journal.capacity * ROW.size
        # Only rank 0's host need have the trace's folder. Elsewhere the log may stay in memory.
        with contextlib.suppress(OSError):
            if folder.parent.is_dir():
                stale = [rank for rank in ranks_in(folder) if rank >= header.size]
                remove_files(folder, [header.rank, *stale])
                self.journal.write_to(RankWriter(folder, header, limit))

    def _open_recording(self, group: Primitives, settings: RecordSettings) -> None:
        header, folder = self._header(group, settings), settings.folder
        if holds_another_job(folder, header.job):
            folder /= f"job-{header.job}"
            if group.rank == 0:
                text = "%s holds another job's recording, so this one goes to %s"
                logger.warning(text, settings.folder, folder)
        try:
            writer = RankWriter(folder, header, settings.limit)
        except FileExistsError:
            raise ConfigError(f"this job has recorded in {str(folder)!r} already") from None
        except OSError as error:
            raise ConfigError(f"cannot record in {str(folder)!r}: {error.strerror}") from None
        steps.count()
        self.journal.write_to(writer)
        self._buckets = BucketWatcher(writer.note)
        for own in self._groups.values():  # or `diff` would count calls that are not in the file
            own.number = 0
            own.collectives.clear()

    def _header(self, group: Primitives, settings: RecordSettings | None) -> Header:
        state, rank = state_of(group), group.ranks[group.rank]
        is_wrapping = os.environ.get("COMMBACKEND_RUN") == "wrap"
        return Header(
            job=state.identity,
            rank=rank,
            size=max(group.ranks) + 1,
            local_rank=state.origin.local_rank,
            local_size=os.environ.get("LOCAL_WORLD_SIZE") or str(group.size),
            backend="--wrap" if is_wrapping else state.backend_name,
            clock=_clock_name(),
            clock_shift=self._clock_shift,
            seed=torch.initial_seed(),
            threads=torch.get_num_threads(),
            has_digests=settings is not None,
            has_data=settings is not None and rank in settings.data_ranks,
        )

    def _in_flight_outside(self, group: Primitives) -> Iterable[str]:
        for other, own in self._groups.copy().items():
            if other is not group:
                for entry in own.in_flight()[:2]:
                    yield f"{entry.describe()} on group {other.group_name!r}"


class GroupKeys:
    """Names each group alike on all its members, and in every run of a program."""

    def __init__(self) -> None:
        self._namesakes: collections.Counter[str] = collections.Counter()

    def next_for(self, group: Primitives) -> str:
        # Members make their groups in one order, so they count namesakes alike.
        identity = f"{zlib.crc32(repr(group.ranks).encode()):x}:{group.group_name}"
        self._namesakes[identity] += 1
        return f"{self._namesakes[identity]}.{identity}"


def program_line() -> str | None:
    """An accelerator's backward pass runs on a thread that has none of the program's frames."""
    observers_caller = sys._getframe(4)  # the frames up to there are always ours
    return call_site(observers_caller) or whereabouts(threading.main_thread().ident or 0).line


def _clock_name() -> str:
    """The same for all the processes that share a monotonic clock; empty where that is unknown."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return ""
    offsets = Path("/proc/self/timens_offsets")  # a container can have its own
    return boot + (offsets.read_text() if offsets.exists() else "")


_recorders: weakref.WeakKeyDictionary[Session, Recorder] = weakref.WeakKeyDictionary()


def recorder_of(session: Session) -> Recorder:
    if session not in _recorders:
        _recorders[session] = Recorder()
    return _recorders[session]


def record_job(group: Primitives, settings: RecordSettings) -> None:
    """For COMMBACKEND_RECORD: from this process's first group to its end."""
    session = state_of(group).session
    if not (recorder := recorder_of(session)).records_job:
        recorder.record(session, settings)
        recorder.records_job = True
