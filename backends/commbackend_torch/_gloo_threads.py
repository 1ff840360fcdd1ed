"""Threads that wait inside Gloo, so that callers need not.

Gloo's waits ignore Ctrl-C. A transfer cannot be polled, and a wait for one that times out closes
every connection of its context.
"""

import collections
import queue
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from commbackend._base import torch_internals as internals

_FOREVER = timedelta(days=3650)


class Waiters:
    """As many threads as there are jobs at once. An executor's threads would hold up the exit."""

    def __init__(self) -> None:
        #: Set if a job has raised, since whoever waits for it would hang.
        self.failure: str | None = None
        self._busy = 0
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()
        self._awaited: dict[int, Any] = {}
        self._is_closed = False

    def completes(self, work: Any) -> bool:
        """Blocks until a transfer ends. False if its connection, or this, was closed first."""
        self._awaited[id(work)] = work
        try:
            return not self._is_closed and work.wait(_FOREVER)
        except RuntimeError:
            return False
        finally:
            del self._awaited[id(work)]

    def run(self, job: Callable[[], object]) -> None:
        with self._lock:
            if self._busy == len(self._threads):
                thread = threading.Thread(target=self._serve, name="commbackend-gloo", daemon=True)
                thread.start()
                self._threads.append(thread)
            self._busy += 1
        self._jobs.put(job)

    def close(self) -> None:
        self._is_closed = True
        for work in [*self._awaited.values()]:
            internals.abort_gloo_transfer(work)
        # A thread that returns from Gloo while Python shuts down aborts the process.
        deadline = time.monotonic() + 0.5
        for _ in self._threads:
            self._jobs.put(None)
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0.0))

    def _serve(self) -> None:
        while job := self._jobs.get():
            try:
                job()
            except Exception as error:
                self.failure = f"a thread of gloo failed: {error!r}"
            del job
            with self._lock:
                self._busy -= 1


class WaitQueue:
    """Transfers that one thread waits for in turn, so none may depend on a later one."""

    def __init__(self, waiters: Waiters) -> None:
        self._waiters = waiters
        self._works: collections.deque[tuple[Any, Callable[[bool], None]]] = collections.deque()
        self._lock = threading.Lock()

    def add(self, work: Any, then: Callable[[bool], None]) -> None:
        """`then` is told whether the transfer completed."""
        with self._lock:
            self._works.append((work, then))
            if len(self._works) == 1:
                self._waiters.run(self._drain)

    def _drain(self) -> None:
        while True:
            work, then = self._works[0]
            then(self._waiters.completes(work))
            with self._lock:
                self._works.popleft()
                if not self._works:
                    return
