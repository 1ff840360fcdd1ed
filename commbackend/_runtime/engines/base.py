"""`Engine`: how one transport's calls are ordered and run."""

import abc
import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._ops.call import Call
from ..._ops.primitives import Primitives
from ..health import Health
from ..shortcuts import Entry, ShortcutEntries
from ..work import Handle, finished

Job = Callable[..., object]

BLOCK_NAME = "the coalescing block"
#: The stage of a coalescing block's handle once all the block's calls are over.
BLOCK_ENDED = finished(BLOCK_NAME, [])
_UNWATCHED = nullcontext()


class Waiting(NamedTuple):
    """A call that is blocked, waiting for peers."""

    call: str
    seconds: float
    #: Group ranks.
    absent: list[int]


class Engine(abc.ABC):
    """A group has one for each of its transports."""

    #: How many jobs have been submitted, and have yet to end on the host.
    load = 0
    #: Set during a collective on a transport that compares calls, which must not be re-entered.
    in_call = False

    def __init__(self, transport: Primitives, health: Health, open_blocks: dict[Any, Any]) -> None:
        """`open_blocks` has an item for each coalescing block that is open in this rank."""
        self.transport, self.health = transport, health
        self._shortcuts = ShortcutEntries(transport, health, open_blocks)

    # The order of collectives.

    @abc.abstractmethod
    def run(self, job: Job, *arguments: Any) -> None:
        """Runs `job` now, after all that was submitted before."""

    @abc.abstractmethod
    def submit(self, job: Job, name: str, result: list[Tensor], uses: Sequence[Tensor]) -> Handle:
        """Starts `job`, which writes at most the tensors in `result`, and reads those in `uses`."""

    def start(self, call: Call) -> Handle:
        """Starts an async collective."""
        call.pin()
        job = functools.partial(self.execute, call)
        return self.submit(job, call.name, call.result, call.tensors)

    def execute(self, call: Call) -> None:
        """Runs a collective whose turn has come."""
        health = self.health
        health.collectives += 1
        health.running = call
        try:
            if call.watch or call.off or call.timeout or health.failure:
                return self._execute_with_extras(call)
            try:
                if self.transport.compares_calls:
                    self.in_call = True
                    self.transport.do_announce(call.signature())
                call.run()
            except BaseException as error:
                self.in_call = False
                health.raise_for(call, error)
        finally:
            self.in_call, health.running = False, None

    def settle(self, transfer: Call) -> None:  # noqa: B027
        """Lets the async collectives finish that conflict with a send or receive."""

    def drain(self) -> None:
        """Waits until the async collectives have ended, on an accelerator too."""
        self.run(lambda: None)

    # The backend's own entries. Each passes what it does not take on to `general`.

    def entry(self, op: str, general: Entry, off: bool) -> Entry:
        """For the gate. If the op is `off`, the entry sets the outputs as the general path does."""
        return general if off else self._shortcuts.entry(op, general)

    def c10d_method(
        self, name: str, general: Entry, bridge: object, handle: type, finished: type
    ) -> Entry | None:
        """A process group's method, with c10d's arguments, if the backend has its own."""
        return None

    def open_block(self) -> None:  # noqa: B027
        """Lets the entries queue this thread's collectives, until `take_block` or `run_block`."""

    def take_block(self) -> list[tuple[str, tuple[Any, ...]]]:
        """Each queued op with its arguments, for the general path to run."""
        return []

    def run_block(self, results: list[Tensor], async_op: bool) -> Handle:
        """Runs the queued calls, and adds their tensors to `results`."""
        return BLOCK_ENDED

    # What only some backends know or have.

    def waits(self) -> list[Waiting]:
        return []

    def seconds_waited(self) -> float:
        """The time that its collectives have spent waiting for peers, or 0 if that is unknown."""
        return 0.0

    def allocator(self) -> Callable[[int, torch.dtype], Tensor] | None:
        """A function that allocates flat tensors which the peers can read in place, if any."""
        return None

    # The end.

    def is_idle(self) -> bool:
        """Whether `close` would not block."""
        return True

    def close(self) -> None:  # noqa: B027
        """Lets all submitted jobs finish."""

    def wait_for_sends(self, seconds: float) -> None:  # noqa: B027
        """Waits for the sends that the backend's own entries have started."""

    def _execute_with_extras(self, call: Call) -> None:
        transport, health = self.transport, self.health
        with call.watch or _UNWATCHED:
            if health.failure:
                health.raise_if_failed()
            usual = transport.timeout
            try:
                try:
                    if call.timeout:
                        set_timeout(transport, call.timeout)
                    if call.watch:
                        call.watch.begin(call)
                    if call.off:
                        transport.do_skip()
                    else:
                        self._compare(call)
                    call.run()
                finally:
                    self.in_call = False
                    if call.timeout:
                        set_timeout(transport, usual)
            except BaseException as error:
                health.raise_for(call, error)

    def _compare(self, call: Call) -> None:
        if self.transport.compares_calls:
            self.in_call = True
            self.transport.do_announce(call.signature())


class InlineEngine(Engine):
    """For lazy tensors, on which every call returns before it has run anyway."""

    def run(self, job: Job, *arguments: Any) -> None:
        job(*arguments)

    def submit(self, job: Job, name: str, result: list[Tensor], uses: Sequence[Tensor]) -> Handle:
        job()
        return finished(name, result)


def set_timeout(transport: Primitives, seconds: float) -> None:
    transport.timeout = seconds
    transport.do_set_timeout(seconds)
