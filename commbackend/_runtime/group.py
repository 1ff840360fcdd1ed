"""`GroupRuntime`: builds one connected group's engines and gates, and chooses among the gates."""

import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping

from .._base.errors import CommError
from .._ops.checks import ChecksByName
from .._ops.primitives import Primitives
from .._ops.table import FAMILIES
from .coalescing import Block
from .dispatcher import Dispatcher
from .engines import make_engine
from .engines.base import set_timeout
from .gate import Gates
from .health import Health
from .observers import Observer
from .session import Session
from .switches import Switches
from .transfers import Transfers


class GroupRuntime(Dispatcher):
    #: Told when the switches or the observers have changed.
    on_refresh: Callable[[], None] | None = None

    def open(
        self,
        group: Primitives,
        session: Session,
        backend_name: str,
        transports: Mapping[str, Primitives],
        is_inner: bool,
    ) -> None:
        """`transports` has the backend for each device type: `group` itself, unless it only routes.

        An inner group's owner calls its primitives, so the group itself uses no entries.
        """
        self.group, self.session, self._is_inner = group, session, is_inner
        self.switches = Switches(self.refresh, session.warned)
        #: Those of this group alone. The session's come before them.
        self.own_observers: list[Observer] = []
        self._lock = threading.RLock()
        self.health = Health(group, self._choose_gate, self._explain, self.absent_ranks)
        self.checks = ChecksByName(group, transports, backend_name)
        self.engines = {
            transport: make_engine(transport, self.health, session.blocks, self._choose_gate)
            for transport in dict.fromkeys(transports.values())
        }
        #: The engine whose backend's entries the gate may hold: the CPU's, if there is one.
        self.main_engine = self.engines[transports.get("cpu") or next(iter(self.engines))]
        self.transfers = Transfers(self.engines, self.checks, self.health)
        #: The blocking `coalescing_manager` and the async one.
        self.blocks = [Block(self, session.blocks, async_ops) for async_ops in (False, True)]
        self._gates = Gates(self.general_entries(), self.main_engine)
        self.refresh()

    def refresh(self) -> None:
        with self._lock:
            session = self.session
            self.off = self.switches.off | session.switches.off
            if not self.health.closed:
                self.observers = (*session.observers, *self.own_observers)
                for observer in self.observers:
                    observer.open(self.group)
            if self.observers or self._is_inner:
                self._idle_gate = self._gates.general
            else:
                # A family's first skipped call takes the general path, which tells the peers.
                may_skip = FAMILIES if session.switches.trials else self.health.detector.skipped
                self._idle_gate = self._gates.direct(self.off, may_skip)
            self._choose_gate()
            if self.on_refresh:
                self.on_refresh()

    def _choose_gate(self) -> None:
        with self._lock:
            is_busy = self.health.failure or any(each.load for each in self.engines.values())
            self.gate = self._gates.general if is_busy else self._idle_gate
            #: Whether the gate holds the backend's entries.
            self.is_direct = self.gate is not self._gates.general
            if self.session.world is self.group:
                self.session.gate = self.gate

    def set_timeout(self, seconds: float) -> None:
        for each in dict.fromkeys((self.group, *self.engines)):
            set_timeout(each, seconds)

    def waits(self) -> Iterator[tuple[Hashable, str, float | None, list[int] | None]]:
        """The calls that are waiting for peers.

        Each comes with a key that tells it from the next call, and with its seconds and the absent
        global ranks where those are known.
        """
        ranks, health = self.group.ranks, self.health
        if health.failure:
            return
        known = [wait for engine in self.engines.values() for wait in engine.waits()]
        for call, seconds, absent in known:
            yield None, call, seconds, [ranks[peer] for peer in absent]
        if not known and (running := health.running) is not None:
            yield (id(self), health.collectives), str(running), None, None
        for transfer in [] if known else self.transfers.awaited():
            peers = [*ranks] if transfer.root is None else [ranks[transfer.root]]
            yield weakref.ref(transfer), str(transfer), None, peers

    def absent_ranks(self) -> list[int]:
        """The global ranks that the group's pending calls are known to wait for."""
        waits = (wait for engine in self.engines.values() for wait in engine.waits())
        return sorted({self.group.ranks[peer] for wait in waits for peer in wait.absent})

    def _explain(self, failed: bool) -> str:
        return "".join(observer.explain(self.group, failed) for observer in self.observers)

    def is_idle(self) -> bool:
        """Whether `close` would not have to wait for a collective."""
        return all(engine.is_idle() for engine in self.engines.values())

    def close(self, send_seconds: float) -> None:
        """Finishes the async collectives, and gives sends that nobody waited for some time."""
        health = self.health
        with self._lock:
            if health.closed:
                return
            health.closed = True
        try:
            for engine in self.engines.values():
                engine.close()
            self.transfers.wait_for_sends(min(self.group.timeout, send_seconds))
        finally:
            destroyed = CommError(f"group {self.group.group_name!r} has been destroyed")
            failed = not health.refuse_calls(destroyed)
            self.group.do_close()
            self.transfers.forget()
            for observer in self.observers:
                observer.close(self.group, failed)

    def reset_after_fork(self, cause: CommError) -> None:
        """In a forked child, which has the parent's state but none of its threads."""
        self._lock = threading.RLock()
        self.health.reset_after_fork(cause)
        self._choose_gate()
