"""Users' functions before and after each op."""

import dataclasses
import threading
import time
from collections.abc import Callable

import torch

from .._base.arithmetic import ReduceOp
from .._group.state import state_of
from .._ops.call import Call
from .._ops.primitives import Primitives
from .._runtime.observers import Ending, Observer
from .._runtime.session import Session
from ._log import payload_bytes


@dataclasses.dataclass(frozen=True)
class CallInfo:
    """What a hook is told about a call."""

    op: str
    #: The family that switches it off, and whether it is off.
    family: str
    off: bool
    #: The group's name, and its members' global ranks.
    group: str
    ranks: tuple[int, ...]
    reduce_op: ReduceOp | None
    #: The global rank of the root, or of a send's or receive's peer.
    root: int | None
    #: Those of its inputs, or of its outputs if it has none.
    dtype: torch.dtype | None
    shapes: tuple[tuple[int, ...], ...]
    bytes: int
    #: For `after` only: how long it took, and what it raised.
    seconds: float | None = None
    error: BaseException | None = None


Callback = Callable[[CallInfo], object]


class Hook:
    """The handle of `add_hook`. As a context manager, it is removed when the block ends."""

    def __init__(self, session: Session, before: Callback | None, after: Callback | None) -> None:
        self._session, self._observer = session, _Callbacks(before, after)
        session.attach(self._observer)

    def remove(self) -> None:
        """Calls that were made before this are still reported."""
        self._session.detach(self._observer)

    def __enter__(self) -> "Hook":
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


class _Callbacks(Observer):
    def __init__(self, before: Callback | None, after: Callback | None) -> None:
        self._before, self._after, self._thread = before, after, threading.local()

    def admit(self, group: Primitives, call: Call, deferred: bool) -> bool:
        if getattr(self._thread, "in_hook", False):
            raise ValueError(
                state_of(group).checks[call.name].problem("a hook must not communicate")
            )
        return True

    def begin(self, group: Primitives, call: Call) -> Ending | None:
        tensors = call.inputs or call.outputs
        info = CallInfo(
            op=call.name,
            family=call.family,
            off=call.off,
            group=group.group_name,
            ranks=group.ranks,
            reduce_op=call.reduce_op,
            root=call.global_root,
            dtype=tensors[0].dtype if tensors else None,
            shapes=tuple(tuple(tensor.shape) for tensor in tensors),
            bytes=payload_bytes(call),
        )
        self._call(self._before, info)
        start = time.perf_counter()

        def end(error: BaseException | None) -> None:
            seconds = time.perf_counter() - start
            try:
                self._call(self._after, dataclasses.replace(info, seconds=seconds, error=error))
            except BaseException as raised:  # the rest of a coalescing block would never run
                state_of(group).health.abort_local(f"left {call.describe()} on {raised!r}")
                raise

        return end if self._after else None

    def _call(self, callback: Callback | None, info: CallInfo) -> None:
        if callback:
            self._thread.in_hook = True
            try:
                callback(info)
            except (TimeoutError, ConnectionError) as error:
                # The framework would take these for the transport's, and look for a lost peer.
                raise RuntimeError(f"a hook of {info.op} raised {error!r}") from error
            finally:
                self._thread.in_hook = False
