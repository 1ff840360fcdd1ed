"""A background thread that serves the peers through the store, whatever the rank is doing."""

import threading
from collections.abc import Callable


class Ticker:
    def __init__(self, group_size: int, action: Callable[[], None]) -> None:
        #: Longer in a large group, which keeps the store's load bounded.
        self.seconds = max(0.1, group_size / 500)
        self._action, self._stopped = action, threading.Event()
        self._thread = threading.Thread(target=self._tick, name="commbackend-recorder", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        # A thread that is still inside the store when the interpreter ends aborts the process.
        self._stopped.set()
        self._thread.join(1.0)

    def _tick(self) -> None:
        while not self._stopped.wait(self.seconds):
            try:
                self._action()
            except RuntimeError:
                return  # the store's host has left, which alone is no failure
