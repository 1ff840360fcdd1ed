"""Which of a job's failed ranks was the first, and how to say so."""

import contextlib
import json
import math
import os
import signal
import sys
from collections.abc import Sequence
from typing import NamedTuple

from .._base.rank_exit import ExitNote


class Failure(NamedTuple):
    rank: int
    #: Negative for a signal.
    code: int
    note: ExitNote | None
    #: Whether it had ended before the launcher began to stop the ranks.
    is_unprompted: bool

    @property
    def was_stopped_while_exiting(self) -> bool:
        """Its code is then the launcher's own signal, and says nothing of the failure."""
        return self.note is not None and self.code < 0 and not self.is_unprompted

    @property
    def exit_status(self) -> int:
        if self.was_stopped_while_exiting:
            return 1
        return self.code if self.code > 0 else 128 - self.code

    def describe(self) -> str:
        if self.note and self.note.exception:
            where = self.note.where and f", at {self.note.where},"
            return f"rank {self.rank}{where} raised {self.note.exception}"
        if self.was_stopped_while_exiting:
            return f"rank {self.rank} had begun to exit, and was stopped before it gave a status"
        if self.code > 0:
            return f"rank {self.rank} exited with status {self.code}"
        return f"rank {self.rank} died: {signal.strsignal(-self.code)}"

    def encode(self) -> str:
        return json.dumps(self)

    @classmethod
    def decode(cls, text: str) -> "Failure":
        rank, code, note, is_unprompted = json.loads(text)
        return cls(rank, code, note and ExitNote(*note), is_unprompted)


def first_of(failures: Sequence[Failure]) -> Failure:
    """The order of the exits says little: a rank can take longer to exit than its peers to fail."""
    blamed = {rank for each in failures if each.note for rank in each.note.lost_peers or ()}

    def order(failure: Failure) -> tuple[int, float]:
        if note := failure.note:
            may_have_finished = failure.was_stopped_while_exiting and not note.exception
            return (3 if note.lost_peers is not None else 2 if may_have_finished else 1), note.time
        # With no note it was killed outright, perhaps by the launcher.
        was_lost = failure.rank in blamed and failure.code != -signal.SIGTERM
        return (0, -was_lost) if failure.is_unprompted or was_lost else (4, math.inf)

    return min(failures, key=order)


def report(failures: Sequence[Failure]) -> int:
    """Prints the launcher's last lines, and returns its exit status."""
    first = first_of(failures)
    say(f"the first failure: {first.describe()}")
    return first.exit_status


def say(text: str) -> None:
    sys.stderr.write(f"commbackend: {text}\n")  # in one piece, since the ranks write there too


def signal_group(pid: int, number: int = signal.SIGKILL) -> None:
    """Reaches a rank and what it has started, such as a DataLoader's workers."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, number)
