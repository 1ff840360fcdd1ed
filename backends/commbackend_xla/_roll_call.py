"""The hosts meet before they launch a collective, since XLA's own wait ends only in an abort."""

import contextlib
import json
import time
from typing import Any

import commbackend
from commbackend import Backend, CommError, CommTimeoutError, MismatchError, PeerError
from commbackend.plugin import require_same_call

_VERDICT = "xla/verdict"


class RollCall:
    """Rounds in the store, after each of which every member goes on or every member raises.

    A member answers round n in its key of that parity. It can answer round n + 2 only once all have
    answered n + 1, and so have read n. The verdict holds the number of rounds that have passed and
    the first failure, and only changes atomically: nobody launches beside a rank that gave up.
    """

    def __init__(self, group: Backend) -> None:
        """The members must meet once more before the first round."""
        self._store, self._rank, self._ranks = group.store, group.rank, group.ranks
        self._name, self.timeout = group.group_name, group.timeout
        self._rounds = self._skips = 0
        self._store.compare_set(_VERDICT, "", json.dumps([0, None]))
        for number in (-2, -1):
            self._answer(number, None)

    def hold(self, call: str, note: Any = None) -> list[Any]:
        """Every member's note, once they have all come to the same `call`."""
        number = self._rounds
        self._rounds += 1
        try:
            self._answer(number, f"call {self._rounds + self._skips}, {call}", note)
            return self._wait(number, call)
        except CommError:
            raise
        except RuntimeError as error:
            text = f"{call} on group {self._name!r} lost the store, which rank 0 hosts: {error}"
            raise PeerError(text, [0]) from error

    def skip(self) -> None:
        self._skips += 1

    def fail(self, cause: CommError) -> None:
        """Ends the rounds that have not passed, unless a peer's failure has done so."""
        failure = [type(cause).__name__, str(cause), cause.ranks]
        with contextlib.suppress(RuntimeError):  # without the store, the peers raise anyway
            while not (verdict := json.loads(self._store.get(_VERDICT)))[1]:
                self._store.compare_set(
                    _VERDICT, json.dumps(verdict), json.dumps([verdict[0], failure])
                )

    def leave(self, crash: BaseException | None = None) -> None:
        if crash:
            me = self._ranks[self._rank]
            self.fail(PeerError(f"rank {me} exited on {crash!r}", [me]))
        with contextlib.suppress(RuntimeError):  # the store's host has left before this rank
            self._answer(self._rounds, None)

    def _wait(self, number: int, call: str) -> list[Any]:
        keys = [_key(number, rank) for rank in range(len(self._ranks))]
        deadline, pause = time.monotonic() + self.timeout, 5e-5
        while True:
            (passed, failure), *answers = map(json.loads, self._store.multi_get([_VERDICT, *keys]))
            if passed > number:
                return [note for _, _, note in answers]
            if failure:
                kind, message, ranks = failure
                raise getattr(commbackend, kind, CommError)(message, ranks)
            members = zip(self._ranks, answers, strict=True)
            calls = {rank: answer[1] for rank, answer in members if answer[0] == number}
            if problem := self._problem(call, calls, time.monotonic() > deadline):
                self.fail(problem)
            elif len(calls) == len(keys):
                self._store.compare_set(
                    _VERDICT, json.dumps([number, None]), json.dumps([number + 1, None])
                )
            else:
                time.sleep(pause)
                pause = min(pause * 1.5, 0.005)

    def _problem(self, call: str, calls: dict[int, str | None], is_late: bool) -> CommError | None:
        where = f"{call} on group {self._name!r}"
        if gone := [rank for rank, theirs in calls.items() if theirs is None]:
            return PeerError(f"{where} lost {_names(gone)}, which left", gone)
        if absent := [rank for rank in self._ranks if rank not in calls]:
            text = f"{where} timed out waiting for {_names(absent)}"
            return CommTimeoutError(text, absent) if is_late else None
        try:
            require_same_call(self._name, list(calls), list(map(str, calls.values())))
        except MismatchError as error:
            return error
        return None

    def _answer(self, number: int, call: str | None, note: Any = None) -> None:
        self._store.set(_key(number, self._rank), json.dumps([number, call, note]))


def _key(number: int, rank: int) -> str:
    return f"xla/{number % 2}/{rank}"


def _names(ranks: list[int]) -> str:
    return ", ".join(f"rank {rank}" for rank in ranks)
