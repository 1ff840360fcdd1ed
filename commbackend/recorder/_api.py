"""The recorder's public functions. Each acts on all the groups of the calling rank."""

import os
from collections.abc import Iterable
from pathlib import Path

from .._api.world import GroupLike, group_or_widest
from .._runtime.session import current
from .._setup import replaying
from .._setup.environment import DEFAULT_RECORD_LIMIT, RecordSettings
from .._setup.selection import recorders
from ._hooks import Callback, Hook
from ._recorder import record_job, recorder_of
from ._statistics import Statistics, rows_of
from ._timeline import waited_for, write_trace

recorders.append(record_job)


def start(capacity: int | None = None) -> None:
    """Starts recording. Every rank calls it at the same point of the program.

    The timeline keeps the last `capacity` calls, at first 50,000. The statistics count them all.
    """
    if capacity is not None and (type(capacity) is not int or not 1 <= capacity <= 10**7):
        raise ValueError(f"capacity must be from 1 to 10,000,000 calls, not {capacity!r}")
    recorder_of(current.session).start(current.session, capacity)


def record(
    folder: str | os.PathLike[str],
    *,
    data: str | Iterable[int] = (),
    limit: str | int = DEFAULT_RECORD_LIMIT,
) -> None:
    """As `start`, and writes each call with its digests to `folder`, for `commbackend diff`.

    The ranks in `data`, such as `[2]`, "0-3" or "all", also keep what they receive, for
    `commbackend replay`. Each of a rank's files stays within `limit`. It can precede `init`.
    """
    settings = RecordSettings.read(folder, data, limit)
    if not replaying.stand_in:
        settings.check_folder()
        recorder_of(current.session).record(current.session, settings)


def stop() -> None:
    """Stops recording, and keeps what was recorded. Every rank calls it at the same point."""
    recorder_of(current.session).stop(current.session)


def reset() -> None:
    """Empties this rank's statistics and timeline."""
    recorder_of(current.session).journal.reset()


def statistics(*, across_ranks: bool = False, group: GroupLike = None) -> Statistics:
    """This rank's calls by op and size.

    With `across_ranks`, all the ranks of `group` call it, and learn whom they waited for.
    """
    recorder = recorder_of(current.session)
    waits = waited_for(recorder.gather_parts(group_or_widest(group))) if across_ranks else {}
    return Statistics(rows_of(recorder.journal.tallies), waits)


def save_trace(path: str | os.PathLike[str], group: GroupLike = None) -> None:
    """All the ranks of `group` call it, and the first writes their timelines as a Chrome trace."""
    file, members = Path(path).expanduser(), group_or_widest(group)
    parts = recorder_of(current.session).gather_parts(members)
    if members.rank == 0:
        write_trace(file, parts)


def add_hook(before: Callback | None = None, after: Callback | None = None) -> Hook:
    """Calls these with a `CallInfo` around each op, on the thread that runs the op."""
    given = [callback for callback in (before, after) if callback is not None]
    if not given or not all(map(callable, given)):
        raise TypeError(f"before or after must be a function, not {before!r} and {after!r}")
    return Hook(current.session, before, after)
