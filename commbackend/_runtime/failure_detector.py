"""Finds the rank at fault, through the store, when a transport only knows that something broke."""

import json
import threading
from collections.abc import Sequence

from torch.distributed import Store

from .._base.agreement import CallsDiffer
from .._base.errors import CommError, CommTimeoutError, MismatchError, PeerError, name_ranks
from .._base.store import attempt, poll, publish_cause, published_cause, read_present

# How long ranks that failed together may take to say so.
_GRACE_SECONDS = 1.0
# How long a mismatch waits to hear that a second thread took part, in a program that has one.
_THREAD_SECONDS = 0.3


class FailureDetector:
    """One member's access to what the members have said about their group's trouble."""

    def __init__(self, store: Store, rank: int, ranks: Sequence[int], name: str) -> None:
        self._store, self._rank, self._ranks, self._name = store, rank, ranks, name
        #: The families of which this rank has said that it skipped a call.
        self.skipped: set[str] = set()

    def announce(self, cause: CommError) -> CommError:
        """Returns the group's first cause, which is `cause` unless a peer was earlier."""
        return attempt(lambda: publish_cause(self._store, cause), _GRACE_SECONDS) or cause

    def first_cause(self) -> CommError | None:
        return attempt(lambda: published_cause(self._store), _GRACE_SECONDS)

    def roll_call(self, number: int, call: str, peer: int | None, error: OSError) -> CommError:
        """The ranks whose call broke all report here, so those who do not are at fault."""
        verdict = attempt(
            lambda: self._hold_roll_call(number, call, peer, error), 3 * _GRACE_SECONDS
        )
        if verdict:
            return verdict
        others = [rank for rank in self._ranks if rank != self._ranks[self._rank]]
        suspects = [self._ranks[peer]] if peer is not None else others if len(others) == 1 else [0]
        lost = self._blame(call, suspects, isinstance(error, TimeoutError))
        return type(lost)(
            f"{lost}\n  (the store, hosted by rank 0 or the launcher, is silent)", suspects
        )

    def note(self, topic: str, value: object) -> None:
        """Leaves a fact for the peers to find if the group gets into trouble."""
        try:
            self._store.set(self._keys(topic)[self._rank], json.dumps(value))
        except RuntimeError:
            return  # the store's host has left, which alone is no failure

    def notes(self, topic: str) -> dict[int, object] | None:
        """Each global rank's note, or None there; None altogether if the store is silent."""
        values = attempt(lambda: read_present(self._store, self._keys(topic)), _GRACE_SECONDS)
        return dict(zip(self._ranks, values, strict=True)) if values else None

    def note_skip(self, family: str) -> None:
        self.skipped.add(family)
        self.note("skipped", sorted(self.skipped))

    def with_switches(self, error: CommError) -> CommError:
        """A switch that is set on some ranks only shows up as a mismatch or a timeout: say so."""
        if not isinstance(error, MismatchError | CommTimeoutError) or "switched off" in str(error):
            return error
        lines = [
            f"\n  rank {rank} has skipped calls that were switched off: {', '.join(families)}"
            for rank, families in (self.notes("skipped") or {}).items()
            if isinstance(families, list)
        ]
        return type(error)(str(error) + "".join(lines), error.ranks)

    def note_thread(self, maker: threading.Thread) -> None:
        """For each thread that meets a mismatch. `maker` is the one that made the group."""
        if (thread := threading.current_thread()) is not maker and _is_programs(thread):
            text = (
                f"\n  two threads used group {self._name!r} on rank {self._ranks[self._rank]}: "
                f"{maker.name!r} made it, and {thread.name!r} made a call. Threads can take turns "
                "in another order on each rank, so give each one a group of its own"
            )
            attempt(lambda: self._store.compare_set("threads", "", text), _GRACE_SECONDS)

    def about_threads(self) -> str:
        """What any member has noted. Nothing is tracked before a failure, so calls pay nothing."""

        def read() -> str:
            has_several = sum(map(_is_programs, threading.enumerate())) > 1
            found = poll(lambda: self._store.check(["threads"]), _THREAD_SECONDS * has_several)
            return self._store.get("threads").decode() if found else ""

        return attempt(read, _GRACE_SECONDS) or ""

    def _hold_roll_call(
        self, number: int, call: str, peer: int | None, error: OSError
    ) -> CommError:
        keys, timed_out = self._keys("broke"), isinstance(error, TimeoutError)
        differs = isinstance(error, CallsDiffer)
        down = [self._ranks[rank] for rank in getattr(error, "suspects", ())]
        self._store.set(keys[self._rank], json.dumps([number, call, timed_out, differs, down]))
        awaited = keys if peer is None else [keys[peer]]
        poll(lambda: self._store.check(awaited) or self._store.check(["cause"]), _GRACE_SECONDS)
        reports = dict(zip(self._ranks, read_present(self._store, keys), strict=True))
        silent = [rank for rank, report in reports.items() if report is None]
        if peer is not None and self._ranks[peer] in silent:
            silent = [self._ranks[peer]]
        # The first rank to time out breaks its links, which the others see as a lost connection.
        timed_out = any(report[2] for report in reports.values() if report)
        if not timed_out:  # a silent rank whose link is up is only busy
            silent = [rank for rank in silent if rank in down] or silent
        if silent:
            return publish_cause(self._store, self._blame(call, silent, timed_out))
        lines = "".join(f"\n  rank {rank}: call {r[0]}, {r[1]}" for rank, r in reports.items())
        if len({tuple(report[:2]) for report in reports.values()}) > 1:
            cause: CommError = MismatchError(f"the ranks of group {self._name!r} differ{lines}")
        elif any(report[3] for report in reports.values()):
            text = f"the ranks of group {self._name!r} differ in the sizes or dtypes of their parts"
            cause = MismatchError(text + lines)
        else:
            kind = CommTimeoutError if timed_out else PeerError
            ends = [(a, b) for a, r in reports.items() for b in r[4] if a in reports[b][4]]
            link = "a link between live ranks"
            if ends and not timed_out:
                link = "the link between rank {} and rank {}, which are both alive".format(*ends[0])
            cause = kind(f"group {self._name!r} lost {link}: {error}{lines}")
        return publish_cause(self._store, cause)

    def _blame(self, call: str, ranks: Sequence[int], timed_out: bool) -> CommError:
        where = f"{call} on group {self._name!r}"
        if timed_out:
            return CommTimeoutError(f"{where} timed out waiting for {name_ranks(ranks)}", ranks)
        return PeerError(f"{where} lost {name_ranks(ranks)}, which died or left", ranks)

    def _keys(self, topic: str) -> list[str]:
        return [f"{topic}/{rank}" for rank in range(len(self._ranks))]


def _is_programs(thread: threading.Thread) -> bool:
    """Ours run the calls of other threads, and so do torch's, which Python names "Dummy"."""
    return not thread.name.startswith(("commbackend", "Dummy"))
