"""How a rank of `commbackend run` tells its launcher why it ended, and ends if the launcher does.

The two share a folder. This module loads while torch is half imported, so it imports none of ours.
"""

import atexit
import contextlib
import fcntl
import json
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

_FOLDER = "COMMBACKEND_LAUNCHER_FOLDER"
_LOCK = "launcher.lock"
_LONGEST_EXCEPTION = 4000  # characters


class ExitNote(NamedTuple):
    time: float
    #: The uncaught exception, if there was one, and the line that raised it.
    exception: str = ""
    where: str = ""
    #: If it was a `PeerError`, the ranks that it blames. Such an error only follows another's.
    lost_peers: list[int] | None = None


@contextlib.contextmanager
def launcher_folder() -> Iterator[Path]:
    """For the launcher. Ranks that it starts meanwhile are killed when this ends, or it dies."""
    with (
        tempfile.TemporaryDirectory(prefix="commbackend-run-", ignore_cleanup_errors=True) as name,
        open(Path(name, _LOCK), "w") as lock,
    ):
        fcntl.flock(lock, fcntl.LOCK_EX)
        os.environ[_FOLDER] = name
        try:
            yield Path(name)
        finally:
            del os.environ[_FOLDER]


def take_note(folder: Path, pid: int) -> ExitNote | None:
    """The note of the rank that the launcher started as `pid`. A killed rank leaves none."""
    path = folder / str(pid)
    try:
        note = ExitNote(*json.loads(path.read_text()))
        path.unlink()
    except (OSError, ValueError):
        return None
    return note


def attach_to_launcher() -> None:
    """For the rank. Its children do not inherit the variable, and so leave no notes."""
    if not (folder := os.environ.pop(_FOLDER, "")):
        return
    threading.Thread(
        target=_end_with_launcher, args=[Path(folder)], name="commbackend-launcher", daemon=True
    ).start()
    # Each rank has a session of its own, which a wrapper script shares with it.
    path, pid, print_exception = Path(folder, str(os.getsid(0))), os.getpid(), sys.excepthook

    def leave_note(error: BaseException | None) -> None:
        if os.getpid() == pid and not path.exists():
            with contextlib.suppress(OSError):
                path.write_text(json.dumps(_note_on(error)))

    def excepthook(kind: type[BaseException], error: BaseException, trace: Any) -> None:
        leave_note(error)
        print_exception(kind, error, trace)

    sys.excepthook = excepthook
    # Python keeps `last_value` even where the script has installed a hook in place of ours.
    atexit.register(lambda: leave_note(getattr(sys, "last_value", None)))


def _note_on(error: BaseException | None) -> ExitNote:
    now = time.time()
    if error is None:
        return ExitNote(now)
    text = "".join(traceback.format_exception_only(error)).strip()[:_LONGEST_EXCEPTION]
    frames = traceback.extract_tb(error.__traceback__)
    where = f"{frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    is_peers = type(error).__name__ == "PeerError"
    return ExitNote(now, text, where, [*getattr(error, "ranks", ())] if is_peers else None)


def _end_with_launcher(folder: Path) -> None:
    try:
        with open(folder / _LOCK) as lock:
            fcntl.flock(lock, fcntl.LOCK_SH)  # it blocks for as long as the launcher lives
    except OSError:  # a wrapper script may have taken this process to another host
        return
    os.killpg(0, signal.SIGKILL)
