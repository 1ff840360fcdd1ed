"""COMMBACKEND_TRACE: the merged timeline, written when the job ends, however it ends.

The transport may have failed by then, so the parts travel through the store. A rank posts its part
when it ends, or earlier if the writer asks. The writer is the first rank to fail, or else rank 0.

Until then each rank's log is in a folder beside the trace. The writer reads a dead rank's calls
from there, and if every rank is killed, so does `commbackend run` or `commbackend report`.
"""

import contextlib
import json
import logging
import sys
import threading
import zlib
from collections.abc import Sequence
from pathlib import Path

from torch.distributed import PrefixStore

from .._base.store import attempt, poll
from .._group.state import state_of
from .._ops.call import Call
from .._ops.primitives import Primitives
from .._runtime.observers import Observer
from .._setup.selection import tracers
from ._entries import Entry
from ._folder import RankRecording, Recording, RecordingError, ranks_in, remove_files
from ._publisher import store_ticker
from ._recorder import recorder_of
from ._timeline import Part, write_trace

logger = logging.getLogger("commbackend")

_LINGER_SECONDS = 10.0  # for the other ranks to end, and for the writer to write
_ANSWER_SECONDS = 2.0  # a busy rank's background thread gets a turn only now and then
_CHUNK_BYTES = 4 << 20  # torch's TCP store refuses values over 8 MiB


def trace_job(group: Primitives, path: Path) -> None:
    """Records until `group` ends, unless an earlier group of this rank sees to that already."""
    session = state_of(group).session
    if not any(isinstance(observer, _JobTrace) for observer in session.observers):
        recorder_of(session).keep_in(logs_beside(path), group)
        recorder_of(session).start(session)
        session.attach(_JobTrace(group, path))


tracers.append(trace_job)


def logs_beside(trace: Path) -> Path:
    return trace.with_name(f"{trace.name}.calls")


def finish_trace(trace: Path, recording: Path | None, started: float) -> None:
    """For the launcher of a job that failed: writes the trace from the logs, if no rank has."""
    logs = logs_beside(trace)
    is_written = trace.exists() and trace.stat().st_mtime >= started
    if not is_written and ranks_in(folder := recording or logs):
        left = Recording(folder)
        write_trace(trace, left.parts(), left.missing)
    remove_logs(logs, ranks_in(logs))


def remove_logs(folder: Path, ranks: Sequence[int]) -> None:
    remove_files(folder, ranks)
    with contextlib.suppress(OSError):
        folder.rmdir()


class _JobTrace(Observer):
    def __init__(self, group: Primitives, path: Path) -> None:
        self._group, self._path, self._logs = group, path, logs_beside(path)
        self._recorder = recorder_of(state_of(group).session)
        self._store = PrefixStore("trace", group.store)
        self._posts, self._lock = 0, threading.Lock()
        self._ticker = store_ticker(group.size, self._answer)
        self._ticker.start()

    def admit(self, group: Primitives, call: Call, deferred: bool) -> bool:
        return False

    def close(self, group: Primitives, failed: bool) -> None:
        if group is not self._group:
            return
        self._ticker.stop()
        state_of(group).session.detach(self)
        failed = failed or sys.exc_info()[1] is not None  # as in `finally: destroy_process_group()`
        try:
            ended = attempt(self._sign_off, _LINGER_SECONDS)
            seen_to = ended and attempt(lambda: self._end(failed, ended), 6 * _LINGER_SECONDS)
            if not seen_to and (failed or not ended):
                # Rank 0 took the store with it. Its trace, if it wrote one, holds more than this.
                alone = self._path.with_stem(f"{self._path.stem}.rank{group.ranks[group.rank]}")
                self._write(self._path if group.rank == 0 else alone, {})
            # The writer removes the logs of its own host.
            if group.ranks[0] not in ranks_in(self._logs) or not seen_to:
                remove_logs(self._logs, [group.ranks[group.rank]])
        finally:
            self._recorder.stop(state_of(group).session)

    def _answer(self) -> None:
        if not self._posts and self._store.check(["asked"]):
            self._post()

    def _sign_off(self) -> int:
        self._post()
        return self._store.add("ended", 1)

    def _end(self, failed: bool, ended: int) -> bool:
        store, group = self._store, self._group
        if store.check(["written"]):
            if ended == group.size:  # it ran on after it had answered
                self._merge()
        elif failed or group.rank == 0:
            if not failed:
                poll(lambda: store.check(["asked"]) or self._all_posted(), _LINGER_SECONDS)
            if store.add("asked", 1) == 1:
                poll(self._all_posted, _ANSWER_SECONDS + 2 * self._ticker.seconds)
                self._merge()
                store.set("written", "yes")
            else:  # a launcher ends every rank as soon as one exits with an error
                poll(lambda: store.check(["written"]), _LINGER_SECONDS)
        return True

    def _all_posted(self) -> bool:
        return self._store.check([f"part/{rank}" for rank in self._group.ranks])

    def _post(self) -> None:
        with self._lock:
            data = zlib.compress(json.dumps(self._recorder.part()).encode(), 1)
            self._posts += 1
            me, keys = self._group.ranks[self._group.rank], []
            for start in range(0, len(data), _CHUNK_BYTES):
                keys.append(f"chunk/{me}/{self._posts}/{start}")
                self._store.set(keys[-1], data[start : start + _CHUNK_BYTES])  # type: ignore[arg-type]
            self._store.set(f"part/{me}", json.dumps(keys))

    def _merge(self) -> None:
        parts = {}
        for rank in self._group.ranks:
            if self._store.check([f"part/{rank}"]):
                chunks = map(self._store.get, json.loads(self._store.get(f"part/{rank}")))
                entries, *clock = json.loads(zlib.decompress(b"".join(chunks)))
                parts[rank] = Part([Entry(*entry) for entry in entries], *clock)
            elif writer := self._recorder.journal.writer:
                with contextlib.suppress(RecordingError):  # it is on another host
                    left = RankRecording(writer.folder, rank)
                    if left.header.job == writer.header.job:
                        parts[rank] = left.part()
        if self._write(self._path, parts):
            remove_logs(self._logs, ranks_in(self._logs))

    def _write(self, path: Path, parts: dict[int, Part]) -> bool:
        group = self._group
        parts = parts or {group.ranks[group.rank]: self._recorder.part()}
        try:
            write_trace(path, parts, [rank for rank in group.ranks if rank not in parts])
        except OSError as error:  # it must not hide the error that ends the job
            logger.warning("the trace was not written to %s: %s", path, error)
            return False
        return True
