"""How the members of a group meet before its transport exists."""

import contextlib
import json
import time
from collections.abc import Sequence
from typing import Any

from torch.distributed import Store

from .._base.errors import CommError, CommTimeoutError, PeerError, name_ranks
from .._base.store import attempt, poll, publish_cause, published_cause
from .liveness import LivenessProbe

# How long rank 0 keeps the store up for the other members, once one of them has failed or gone.
_LINGER_SECONDS = 1.0


class StoreBootstrap:
    """Rounds in which every member leaves a value in the store and reads all the others'."""

    def __init__(
        self,
        store: Store,
        rank: int,
        ranks: Sequence[int],
        name: str,
        timeout: float,
        liveness: LivenessProbe,
    ) -> None:
        self.store, self.rank, self.ranks, self.name = store, rank, ranks, name
        self.timeout, self._liveness = timeout, liveness
        self._rounds, self._is_over = 0, False

    def share(self, value: Any) -> list[Any]:
        keys = self._keys(self._rounds)
        self._rounds += 1
        try:
            self.store.set(keys[self.rank], json.dumps(value))
            self._wait(keys)
            # Asked once, so that a rank that comes just now is either named or taken.
            absent = [] if self.store.check(keys) else self._absent(keys)
            if not absent:
                return [json.loads(text) for text in self.store.multi_get(keys)]
            text = (
                f"{name_ranks(absent)} did not join group {self.name!r} within {self.timeout:g} s"
            )
            cause = published_cause(self.store)
            raise cause or publish_cause(self.store, CommTimeoutError(text, absent))
        except CommError:
            raise
        except RuntimeError as error:
            raise self._store_lost(error) from error

    def cause(self) -> CommError | None:
        """Why a member gave up, while this one is still at it."""
        return None if self._is_over else published_cause(self.store)

    def _wait(self, keys: list[str]) -> None:
        store = self.store
        try:
            self._liveness.wait(
                f"set-up of group {self.name!r}",
                lambda: store.check(keys) or store.check(["cause"]),
                self.timeout,
                self.ranks,
                lambda rank: not store.check([keys[self.ranks.index(rank)]]),
            )
        except PeerError as lost:
            raise publish_cause(store, lost) from None

    def __enter__(self) -> "StoreBootstrap":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._is_over = True
        if error is None:
            self._adjourn(self.timeout)
            return
        me = self.ranks[self.rank]
        text = f"rank {me} failed while setting up group {self.name!r}: {error!r}"
        cause = error if isinstance(error, CommError) else PeerError(text, [me])

        # A transport that loses a peer while it connects can only guess at the reason.
        guessing = isinstance(error, Exception) and not isinstance(error, PeerError)
        if gone := self._liveness.gone(self.ranks) if guessing else []:
            cause = self._liveness.network.loss(f"set-up of group {self.name!r}", gone)

        def give_up() -> CommError:
            first = publish_cause(self.store, cause)  # for the members who wait in `share`
            self._adjourn(_LINGER_SECONDS)
            return first

        if attempt(give_up, _LINGER_SECONDS + 1.0) is cause and gone:
            raise cause from error

    def _adjourn(self, seconds: float) -> None:
        if self.store.add("left", 1) == len(self.ranks):
            # The last to leave removes the keys, so that the store does not grow with each group.
            for number in range(self._rounds):
                for key in self._keys(number):
                    self.store.delete_key(key)
            self.store.delete_key("left")
            self.store.set("adjourned", "yes")
        if self.ranks[self.rank] == 0:
            wait_for_meetings_end(self.store, seconds, self.ranks, self._liveness)

    def _keys(self, number: int) -> list[str]:
        return [f"round{number}/{rank}" for rank in range(len(self.ranks))]

    def _absent(self, keys: Sequence[str]) -> list[int]:
        members = zip(self.ranks, keys, strict=True)
        return [rank for rank, key in members if not self.store.check([key])]

    def _store_lost(self, error: Exception) -> CommError:
        what, gone = f"set-up of group {self.name!r}", self._liveness.gone(self.ranks)
        text = f"{what} lost the rendezvous store, which rank 0 hosts unless the launcher does"
        why = self._liveness.network.loss("it", gone) if gone else error
        return PeerError(f"{text}: {why}", gone)


class LoneBootstrap(StoreBootstrap):
    """For a rank that is replayed without its peers."""

    def share(self, value: Any) -> list[Any]:
        return [value] * len(self.ranks)

    def _adjourn(self, seconds: float) -> None:
        """There is nobody to wait for."""


def wait_for_meetings_end(
    store: Store, seconds: float, ranks: Sequence[int], liveness: LivenessProbe
) -> None:
    """Waits for a meeting to end. Rank 0 may host the store, and may exit once it has its group."""

    def has_adjourned() -> bool:
        return bool(store.check(["adjourned"]))

    started = time.monotonic()
    with contextlib.suppress(PeerError):
        liveness.wait("set-up", lambda: has_adjourned() or store.check(["cause"]), seconds, ranks)
    poll(has_adjourned, min(_LINGER_SECONDS, started + seconds - time.monotonic()))
