"""`delay`: adds the time that each call would take on a slower link."""

import dataclasses
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from commbackend import CommError
from commbackend.plugin import Message, Transfer, Wrapper

from ._link import Link, parse_bandwidth, parse_latency

# A sleep overshoots by about this much, which is many times a fast network's latency.
_SPIN_SECONDS = 100e-6


class DelayBackend(Wrapper):
    device_types = ("cpu",)
    option_parsers = {"latency": parse_latency, "bandwidth": parse_bandwidth}  # noqa: RUF012

    def do_connect(self) -> None:
        self._link = Link(**{key: value for key, value in self.options.items() if key != "inner"})
        self._ended, self._lock, self._free_at = threading.Event(), threading.Lock(), 0.0
        self._sender = ThreadPoolExecutor(1, "commbackend-delay")
        super().do_connect()

    def forward(self, primitive: str, *arguments: Any) -> None:
        super().forward(primitive, *arguments)  # first, since no data moves until the ranks meet
        seconds = self._link.seconds(primitive, arguments, self.rank, self.size)
        self._wait_until(time.perf_counter() + seconds)

    def do_batch(self, messages: Sequence[Message]) -> list[Transfer]:
        return [
            self._send_late(message) if message.is_send else self.inner.do_batch([message])[0]
            for message in messages
        ]

    def do_abort(self, cause: CommError) -> None:
        super().do_abort(cause)
        self._ended.set()

    def do_close(self) -> None:
        self._ended.set()
        self._sender.shutdown()
        super().do_close()

    def _send_late(self, message: Message) -> Transfer:
        """Holds the send back until it would have arrived, so the delay overlaps other work."""
        # A copy, since the inner backend cannot yet guard the memory against being freed.
        message = dataclasses.replace(message, tensor=message.tensor.clone())

        def start(due: float) -> Transfer:
            self._wait_until(due)
            return self.inner.do_batch([message])[0]

        with self._lock:
            leaves = max(self._free_at, time.perf_counter())
            self._free_at = leaves + message.tensor.nbytes / self._link.bandwidth
            return _LateSend(self._sender.submit(start, self._free_at + self._link.latency))

    def _wait_until(self, due: float) -> None:
        while (left := due - time.perf_counter()) > 0:
            if left > _SPIN_SECONDS and self._ended.wait(left - _SPIN_SECONDS):
                return


class _LateSend(Transfer):
    def __init__(self, started: Future[Transfer]) -> None:
        self._started = started

    def wait(self) -> int | None:
        return self._started.result().wait()

    def poll(self) -> bool | None:
        started = self._started
        return started.done() and (started.exception() is not None or started.result().poll())
