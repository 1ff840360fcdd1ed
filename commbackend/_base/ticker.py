"""A background thread that repeats an action at a fixed interval, whatever the rank is doing."""

import threading
import time
from collections.abc import Callable


class Ticker:
    def __init__(self, name: str, seconds: float, action: Callable[[], None]) -> None:
        self.seconds = seconds
        self._action, self._stopped = action, threading.Event()
        self._thread = threading.Thread(target=self._tick, name=f"commbackend-{name}", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        # A thread that is still inside the store when the interpreter ends aborts the process.
        self._stopped.set()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(1.0)

    def _tick(self) -> None:
        # Aligned to the wall clock, so that all ranks pay for the action at the same moment.
        while not self._stopped.wait(self.seconds - time.time() % self.seconds):
            try:
                self._action()
            except RuntimeError:
                return  # the store's host has left, which alone is no failure
