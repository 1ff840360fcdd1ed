"""Whether a group has failed. The first cause stays, and every later call raises it at once."""

import copy
import threading
from collections.abc import Callable
from typing import NoReturn, TypeVar

from .._base.errors import (
    CommError,
    CommTimeoutError,
    MismatchError,
    PeerError,
    UnsupportedError,
    name_ranks,
)
from .._ops.call import Call
from .._ops.primitives import Primitives
from .failure_detector import FailureDetector

T = TypeVar("T")


class Health:
    def __init__(
        self,
        group: Primitives,
        on_failure: Callable[[], None],
        explain: Callable[[bool], str],
        absent_ranks: Callable[[], list[int]],
    ) -> None:
        """`explain` gives observers' lines for an error, given whether that ends the group."""
        self.failure: CommError | None = None
        self.closed = False
        #: How many collectives have begun, which the ranks compare. A native path counts its own.
        self.collectives = 0
        #: The one that is running, whose `str` describes it.
        self.running: object = None
        self.detector = FailureDetector(group.store, group.rank, group.ranks, group.group_name)
        self._group, self._on_failure, self._explain = group, on_failure, explain
        self.ranks, self._absent_ranks = group.ranks, absent_ranks
        #: Corrects an error that takes a live rank for dead.
        self.reconsider: Callable[[CommError], CommError] = lambda error: error
        self._explained: CommError | None = None
        self._lock = threading.RLock()
        self._maker = threading.current_thread()

    def raise_if_failed(self) -> None:
        if self.failure:
            raise self._cause()

    def has_failed_anywhere(self) -> bool:
        return bool(self.failure or self.detector.first_cause())

    def guard(self, call: Call, action: Callable[[], T], even_if_failed: bool = False) -> T:
        if not even_if_failed:
            self.raise_if_failed()
        try:
            return action()
        except BaseException as error:
            self.raise_for(call, error)

    def raise_for(self, call: Call, error: BaseException) -> NoReturn:
        """Fails the group for what a call has raised, and raises what its caller should see."""
        if isinstance(error, UnsupportedError):
            raise error
        if isinstance(error, CommError):
            self.raise_known(error)
        if isinstance(error, TimeoutError | ConnectionError):
            self.fail(self.failure or self._investigate(call, error))
            raise self._cause() from error
        self.abort_local(f"left {call.describe()} on {error!r}")
        raise error

    def raise_known(self, error: CommError) -> NoReturn:
        """The same, for an error in which the transport has said who is at fault."""
        # Peers may not have seen a mismatch, so tell them. A death they will see for themselves.
        if not self.failure:
            fail = self.fail_all if isinstance(error, MismatchError) else self.fail
            fail(self.detector.with_switches(self.reconsider(error)))
        raise self._cause() from error.__cause__

    def describe_timeout(self, text: str, peer: int | None) -> CommTimeoutError:
        """The error of a `wait` that gave up. The call goes on, and the group still works."""
        me = self.ranks[self._group.rank]
        others = [rank for rank in self.ranks if rank != me]
        late = [peer] if peer is not None else others if len(others) < 2 else self._absent_ranks()
        awaited = name_ranks(late) or f"one or more of {name_ranks(others)}"
        where = f"rank {me} is waiting for {awaited} on group {self._group.group_name!r}"
        return CommTimeoutError(f"{text}: {where}{self._explain(False)}", late)

    def abort_local(self, deed: str) -> None:
        """Fails the group on every rank, for something that this rank did."""
        me, name = self._group.ranks[self._group.rank], self._group.group_name
        self.fail_all(PeerError(f"rank {me} {deed}, which ends group {name!r}", [me]))

    def fail_all(self, cause: CommError) -> None:
        """Fails the group on every rank, for a cause that the transport knows nothing of."""
        if not self.failure:
            self.fail(self.detector.announce(cause))

    def fail(self, cause: CommError) -> None:
        if self.refuse_calls(cause):
            self._group.do_abort(cause)

    def refuse_calls(self, cause: CommError) -> bool:
        """Fails this rank's later calls alone. False if they fail already."""
        with self._lock:
            if self.failure:
                return False
            self.failure = copy.copy(cause)  # its traceback would keep the callers' tensors alive
        self._on_failure()
        return True

    def reset_after_fork(self, cause: CommError) -> None:
        self._lock = threading.RLock()
        self.failure, self._explained, self.closed = cause, cause, True

    def _cause(self) -> CommError:
        assert self.failure
        is_mismatch = isinstance(self.failure, MismatchError) and not self.closed
        if is_mismatch:
            self.detector.note_thread(self._maker)
        if not self._explained:  # explaining is slow, so it waits until the peers have been told
            cause, more = self.failure, self.detector.about_threads() if is_mismatch else ""
            more += "" if self.closed else self._explain(True)
            self._explained = type(cause)(f"{cause}{more}", cause.ranks) if more else cause
        return copy.copy(self._explained)

    def _investigate(self, call: Call, error: OSError) -> CommError:
        # Aborting first wakes the peers that wait for this rank, so that they join the roll call.
        self._group.do_abort(PeerError(f"{call.describe()} failed: {error}"))
        peer = call.root if call.family == "p2p" else None
        cause = self.detector.roll_call(self.collectives, call.describe(), peer, error)
        return self.detector.with_switches(self.reconsider(cause))
