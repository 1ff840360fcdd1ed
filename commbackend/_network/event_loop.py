"""A thread that serves TCP connections, none of which a forked child keeps open."""

import asyncio
import contextlib
import ctypes
import errno
import os
import selectors
import socket
import sys
import threading
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

from .addresses import Endpoint, family_of

T = TypeVar("T")
Reader = asyncio.StreamReader
Writer = asyncio.StreamWriter

#: What a connection's errors are. Before Python 3.11, asyncio has a timeout of its own.
LINK_ERRORS = (OSError, EOFError, ValueError, asyncio.TimeoutError)
SILENT = "was silent"


class EventLoop:
    def __init__(self, name: str) -> None:
        # Not epoll, whose state a forked child would share.
        self._loop = asyncio.SelectorEventLoop(selectors.PollSelector())
        self._sockets: set[socket.socket] = set()
        self._jobs: set[Any] = set()
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name=f"commbackend-{name}", daemon=True)
        self._thread.start()
        _open_loops.add(self)

    def start(self, job: Coroutine[Any, Any, T]) -> "Future[T]":
        """From any thread. The job ends with the loop, at the latest."""
        self._keep(future := asyncio.run_coroutine_threadsafe(job, self._loop))
        return future

    def serve(
        self, listener: socket.socket, handle: Callable[[Reader, Writer], Awaitable[None]]
    ) -> None:
        """It takes over the listener."""

        async def attend(link: socket.socket) -> None:
            with contextlib.suppress(*LINK_ERRORS), self._holding(link):
                async with _streams(link) as (reader, writer):
                    await handle(reader, writer)

        async def accept() -> None:
            while True:
                try:
                    link, _ = await self._loop.sock_accept(listener)
                except OSError:  # as when no descriptor is left
                    await asyncio.sleep(0.1)
                else:
                    self._sockets.add(link)
                    self._keep(self._loop.create_task(attend(link)))

        listener.setblocking(False)
        self._sockets.add(listener)
        self.start(accept())

    @contextlib.asynccontextmanager
    async def dial(self, peer: Endpoint, seconds: float) -> AsyncIterator[tuple[Reader, Writer]]:
        with self._holding(socket.socket(family_of(peer.address))) as link:
            link.setblocking(False)
            connecting = self._loop.sock_connect(link, (peer.address, peer.port))
            await asyncio.wait_for(connecting, seconds)
            async with _streams(link) as streams:
                yield streams

    def close(self) -> None:
        """It cancels the jobs, whose `finally` blocks still run, and closes every socket."""
        if not self._is_closed:
            self._is_closed = True
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            _open_loops.discard(self)

    def _keep(self, job: "Future[Any] | asyncio.Task[Any]") -> None:
        """asyncio holds a task only weakly."""
        self._jobs.add(job)
        job.add_done_callback(self._jobs.discard)

    @contextlib.contextmanager
    def _holding(self, link: socket.socket) -> Iterator[socket.socket]:
        self._sockets.add(link)
        try:
            yield link
        finally:
            self._sockets.discard(link)
            link.close()

    def _run(self) -> None:
        loop = self._loop
        loop.run_forever()
        loop.run_until_complete(asyncio.sleep(0))  # jobs that have just come become tasks
        while tasks := asyncio.all_tasks(loop):
            for task in tasks:
                task.cancel()
            loop.run_until_complete(asyncio.wait(tasks, timeout=0.05))
        for link in self._sockets:
            link.close()
        loop.close()

    def _abandon(self) -> None:
        """In a forked child. Its copies of the sockets would hide the parent's death."""
        self._is_closed = True
        for link in self._sockets:
            link.close()
        # Never freed: finalizing the parent's jobs here would run their `finally` blocks.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))


@contextlib.asynccontextmanager
async def _streams(link: socket.socket) -> AsyncIterator[tuple[Reader, Writer]]:
    reader, writer = await asyncio.open_connection(sock=link)
    try:
        yield reader, writer
    finally:
        writer.transport.abort()  # the kernel still delivers what has been written


def describe_failure(error: BaseException) -> str:
    """What an address did, as in "10.0.0.2:24063 refused"."""
    number = getattr(error, "errno", None)
    if number == errno.ECONNREFUSED:
        return "refused"
    if number in (errno.ENETUNREACH, errno.EHOSTUNREACH):
        return "has no route"
    return f"failed ({os.strerror(number)})" if number not in (None, errno.ETIMEDOUT) else SILENT


_open_loops: "weakref.WeakSet[EventLoop]" = weakref.WeakSet()


def _abandon_loops() -> None:
    for loop in _open_loops:
        loop._abandon()
    _open_loops.clear()


if sys.platform == "linux":
    os.register_at_fork(after_in_child=_abandon_loops)
