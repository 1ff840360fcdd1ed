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
from ._journal import payload_bytes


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
#: The fields of a `CallInfo`.
Facts = dict[str, object]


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


class _Thread(threading.local):
    in_hook = False


class _Callbacks(Observer):
    def __init__(self, before: Callback | None, after: Callback | None) -> None:
        self._before, self._after, self._thread = before, after, _Thread()

    def admit(self, group: Primitives, call: Call, deferred: bool) -> bool:
        if self._thread.in_hook:
            raise ValueError(
                state_of(group).checks[call.name].problem("a hook must not communicate")
            )
        return True

    def begin(self, group: Primitives, call: Call) -> Ending | None:
        facts, after = _describe(group, call), self._after
        if self._before:
            self._call(self._before, facts, group, call)
        if not after:
            return None

        def end(error: BaseException | None) -> None:
            outcome = {"seconds": time.perf_counter() - start, "error": error}
            self._call(after, facts | outcome, group, call)

        start = time.perf_counter()
        return end

    def _call(self, callback: Callback, facts: Facts, group: Primitives, call: Call) -> None:
        thread = self._thread
        info = object.__new__(CallInfo)  # a frozen class's constructor costs more than a call
        info.__dict__.update(facts)
        try:
            thread.in_hook = True
            callback(info)
        except BaseException as error:  # the peers would wait for this call, or for a block's next
            state_of(group).health.abort_local(f"left {call} on {error!r}")
            if isinstance(error, TimeoutError | ConnectionError):
                # The framework would take these for the transport's, and look for a lost peer.
                raise RuntimeError(f"a hook of {info.op} raised {error!r}") from error
            raise
        finally:
            thread.in_hook = False


def _describe(group: Primitives, call: Call) -> Facts:
    tensors = call.inputs or call.outputs
    return {
        "op": call.name,
        "family": call.family,
        "off": call.off,
        "group": group.group_name,
        "ranks": group.ranks,
        "reduce_op": call.reduce_op,
        "root": call.global_root,
        "dtype": tensors[0].dtype if tensors else None,
        "shapes": tuple([tuple(tensor.shape) for tensor in tensors]),
        "bytes": payload_bytes(call),
    }
