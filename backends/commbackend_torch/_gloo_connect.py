"""Gloo's attempt to connect, which can be given up but not cancelled.

It runs on a thread, since Gloo waits five timeouts for a peer that has died, and ignores Ctrl-C.
"""

import atexit
import threading
import time
from collections.abc import Callable
from typing import Any

# How long the interpreter may take to shut down.
_EXIT_SECONDS = 3.0


class Attempt:
    def __init__(self, connect: Callable[[], Any], timeout: float) -> None:
        """Nothing but `connect` may hold Gloo's devices. `timeout` is the one that Gloo has."""
        self.group: Any = None
        self.failure: str | None = None
        self._connect: Callable[[], Any] | None = connect
        self._started, self._timeout = time.monotonic(), timeout
        self._thread = threading.Thread(target=self._run, name="gloo-connect", daemon=True)
        self._thread.start()

    def ends_within(self, seconds: float) -> bool:
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def _run(self) -> None:
        assert self._connect
        atexit.register(self._await_if_due)
        try:
            self.group = self._connect()
        except Exception as error:
            self.failure = str(error)  # its traceback would hold the devices
        # A device that outlived a failed attempt would abort the process as soon as one of the
        # pending connections timed out, two minutes later.
        self._connect = None
        atexit.unregister(self._await_if_due)

    def _await_if_due(self) -> None:
        """A thread that returns from Gloo while Python shuts down aborts the process.

        Gloo gives up only after a multiple of its timeout, so at other times the exit can go ahead.
        """
        phase = (time.monotonic() - self._started) % self._timeout
        if phase < 1.0 or self._timeout - phase < _EXIT_SECONDS:
            self._thread.join(_EXIT_SECONDS + 1.0)
