"""Gives each world a part of the store that no earlier one has used.

A store outlives its worlds: a process can start several, `init` can be retried on some ranks, and
torchrun restarts the ranks on the same store. No count is the same on every rank through all that.
So rank 0 proposes a random name, and confirms it once every rank has answered with it. A rank takes
only a name that it answered before it was confirmed, which no dead rank 0 can have left behind.
"""

import json
import secrets

from torch.distributed import PrefixStore, Store

from .._base.errors import CommTimeoutError, PeerError, name_ranks
from .._base.store import poll, read_present
from .._group.liveness import Process, locate
from .._ops.transport import Rendezvous

_CONFIRMED = "confirmed"
_OVERDUE = "overdue"
# Rank 0 may take the store with it when it gives up. The others get this long to read the reason.
_LINGER_SECONDS = 1.0

# The names that this process has answered and not yet taken, with the rank that it answered as. An
# answer outlives an `init` that timed out, so the next one must stand by it.
_answered: set[tuple[str, int]] = set()


def fresh_namespace(place: Rendezvous, timeout: float) -> tuple[Store, list[Process]]:
    """Every rank calls this together. It also gives each rank's process."""
    board = _Board(PrefixStore(f"commbackend/{place.size}", place.store), place.rank, place.size)
    try:
        board.introduce(locate(place.store))
        if name := board.propose(timeout) if place.rank == 0 else board.answer(timeout):
            return PrefixStore(name, board.store), board.processes()
        absent = board.absent() or board.overdue or [0]
    except RuntimeError as error:
        if board.overdue:
            text = (
                f"{name_ranks(board.overdue)} did not join group 'world' within the timeout of "
                "rank 0, and the rendezvous store has gone since"
            )
            raise CommTimeoutError(text, board.overdue) from error
        raise PeerError(
            f"rank {place.rank} lost the rendezvous store, which rank 0 hosts unless the launcher "
            f"does: {error}",
            [0] if place.rank else [],
        ) from error
    text = f"{name_ranks(absent)} did not join group 'world' within {timeout:g} s"
    raise CommTimeoutError(text, absent)


class _Board:
    """A key for each rank, with its last answer. Rank 0's is the proposal."""

    def __init__(self, store: Store, rank: int, size: int) -> None:
        self.store, self._rank = store, rank
        #: Those who were missing when rank 0 last ran out of time.
        self.overdue: list[int] = []
        self._keys = [f"answer/{rank}" for rank in range(size)]
        self._process_keys = [f"process/{rank}" for rank in range(size)]

    def introduce(self, process: Process) -> None:
        self.store.set(self._process_keys[self._rank], json.dumps(process))

    def processes(self) -> list[Process]:
        return [*map(json.loads, self.store.multi_get(self._process_keys))]

    def propose(self, timeout: float) -> str | None:
        name = secrets.token_hex(8)
        self._write(self._keys[0], name)

        def all_have_answered() -> bool:
            keys, store = self._keys, self.store
            return store.check(keys) and len(set(store.multi_get(keys))) == 1

        if not poll(all_have_answered, timeout):
            absent = self.absent()
            self.store.set(_OVERDUE, json.dumps([name, absent]))
            others_wait = len(absent) < len(self._keys) - 1
            if not poll(all_have_answered, _LINGER_SECONDS if others_wait else 0):
                self.overdue = absent
                return None
        self._write(_CONFIRMED, name)
        return name

    def answer(self, timeout: float) -> str | None:
        name = ""
        written = None

        def is_confirmed() -> bool:
            nonlocal name, written
            keys = [self._keys[0], _CONFIRMED, _OVERDUE]
            proposal, confirmed, overdue = read_present(self.store, keys)
            name = proposal or ""
            self.overdue = overdue[1] if overdue and overdue[0] == name else []
            if name == confirmed:
                return (name, self._rank) in _answered
            if name != written:  # with no proposal yet, an empty answer shows that it is here
                _answered.add((name, self._rank))
                self._write(self._keys[self._rank], written := name)
            return False

        if not poll(is_confirmed, timeout):
            return None
        _answered.remove((name, self._rank))
        return name

    def absent(self) -> list[int]:
        answers = read_present(self.store, self._keys)
        return [rank for rank, answer in enumerate(answers) if answer != (answers[0] or "")]

    def _write(self, key: str, name: str) -> None:
        self.store.set(key, json.dumps(name))
