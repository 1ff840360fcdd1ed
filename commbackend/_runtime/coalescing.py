"""Coalescing blocks: queue a thread's calls on a group, and run them when the outermost ends."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from threading import get_ident
from typing import Any

from .._base.dense import may_overlap
from .._base.errors import CommError
from .._base.torch_internals import uncompiled
from .._ops.call import Call
from .._ops.table import OPS
from .._ops.transfers import PointToPoint
from .executor import Executor
from .fusion import Flush
from .native import NativePath
from .p2p import P2PEngine
from .work import Deferred, Handle, finished

_BLOCK = "the coalescing block"
_ENDED = finished(_BLOCK, [])


class Queue:
    """One thread's calls on one group. The native path keeps them, until it declines one."""

    def __init__(self, executor: Executor, p2p: P2PEngine, native: NativePath | None) -> None:
        self._executor, self._p2p, self._native = executor, p2p, native
        self._calls: list[Call] = []
        self._handles: dict[Call, Deferred] = {}
        #: The blocks that are open, outermost first: each with the calls before it, and its guard.
        self.open: list[tuple[Deferred, list[Call], object]] = []
        self._ended: list[Deferred] = []

    @property
    def calls(self) -> list[Call]:
        native, self._native = self._native, None
        for name, (*arguments, _) in native.take_block() if native else ():
            op = OPS[name]
            self._calls.append(op.check(op, self._executor.checks[name], *arguments))
        return self._calls

    def add(self, call: Call, async_op: bool) -> Handle | None:
        if isinstance(call, PointToPoint) and not async_op and call.root is None:
            text = "inside a coalescing block the sender is not known yet; pass src, or use irecv"
            raise ValueError(self._executor.checks[call.name].problem(text))
        self.calls.append(call)
        if async_op:
            self._handles[call] = Deferred(call.name, call.result)
        return self._handles.get(call)

    def refuse_overtaking(self, call: Call) -> None:
        """`call` is on another group, so it would run ahead of this queue."""
        for queued in self.calls:
            if may_overlap(queued.outputs, call.tensors) or may_overlap(
                queued.tensors, call.outputs
            ):
                raise ValueError(
                    f"{call.name} shares memory with a queued {queued.name} in the block "
                    f"of group {self._executor.group.group_name!r}; call it after that block"
                )

    def drop_block(self) -> None:
        block, earlier, _ = self.open.pop()
        dropped = self._since(earlier)
        del self._calls[len(self._calls) - len(dropped) :]
        handles = [self._handles.pop(call) for call in dropped if call in self._handles]
        for handle in (*handles, block, *(() if self.open else self._ended)):
            error = CommError(f"{handle.name} never ran: an exception ended its block")
            handle.release(finished(handle.name, [], error))

    def end_block(self, async_op: bool, natively: bool) -> bool:
        """Returns whether the native path ran it, which leaves the queue as it was made."""
        block, earlier, _ = self.open.pop()
        if natively and self._native:
            try:
                pending = self._native.run_block(block.result, async_op)
            except CommError as error:
                block.release(finished(_BLOCK, [], error))
                self._executor.health.raise_known(error)
            block.release(self._executor.native_work(pending) if pending else _ENDED)
            return True
        block.result += [tensor for call in self._since(earlier) for tensor in call.result]
        self._ended.append(block)
        if not self.open:
            self.flush(async_op)
            if not async_op:
                block.wait()
        return False

    def flush(self, async_op: bool) -> None:
        flush = Flush(self._executor, self._p2p, self.calls, self._handles, self._ended)
        waiting = [*self._handles.values(), *self._ended]
        self._calls, self._handles, self._ended = [], {}, []
        work = _ENDED
        try:
            work = flush.start(async_op) or work
        except Exception as error:
            work = finished(_BLOCK, [], error)
            raise
        finally:
            for handle in waiting:
                handle.release(work)

    def _since(self, earlier: list[Call]) -> list[Call]:
        before = set(earlier)
        return [call for call in self.calls if call not in before]


class _GuardedExit:
    """A block's `__exit__`, whose loss shows that its `with` statement is over.

    Python can take Ctrl-C on the way into a function, before any `try` in it. The block would then
    stay open, and swallow all later calls. But the statement holds the only reference to the
    `__exit__` that it looked up just before `__enter__`, and drops that however it ends.
    """

    def __init__(self) -> None:
        #: By thread.
        self.latest: dict[int, weakref.ref[Any]] = {}

    def __get__(self, block: "Block | None", kind: "type[Block]") -> Callable[..., None]:
        if block is None:
            return kind.leave
        leave = functools.partial(kind.leave, block)  # a method would be dropped before it runs
        self.latest[get_ident()] = weakref.ref(leave, block.abandon)
        return leave


_exit = _GuardedExit()


class Block(contextlib.ContextDecorator):
    """A group's `coalescing_manager`. One serves every thread and depth."""

    def __init__(
        self,
        executor: Executor,
        p2p: P2PEngine,
        queues: dict[Any, Queue],
        is_native: Callable[[], bool],
        async_ops: bool,
    ) -> None:
        self._executor, self._p2p, self._queues = executor, p2p, queues
        self._is_native, self._async_ops = is_native, async_ops
        #: A native queue to use again: making one costs as much as a small call.
        self._spare: Queue | None = None

    @uncompiled
    def __enter__(self) -> Handle:
        # Python takes Ctrl-C only around calls, so there is none after the block has opened.
        executor, block = self._executor, Deferred(_BLOCK, [])
        key = get_ident(), executor.group
        guard = _exit.latest.pop(key[0], None)
        if self._queues and (queue := self._queues.get(key)):
            queue.open += [(block, queue.calls[:], guard)]
            return block
        native = executor.native if not self._queues and self._is_native() else None
        if native and self._spare:
            queue, self._spare = self._spare, None
        else:
            queue = Queue(executor, self._p2p, native)
        queue.open += [(block, [], guard)]
        self._queues[key] = queue
        if native:
            try:
                native.open_block()
            except BaseException:
                del self._queues[key]
                queue.drop_block()
                raise
        return block

    __exit__ = _exit

    @uncompiled
    def leave(self, kind: object, error: object, trace: object) -> None:
        try:
            key = get_ident(), self._executor.group
            if (queue := self._queues.get(key)) is None:  # an inner block has been abandoned
                return self._executor.health.raise_if_failed() if kind is None else None
            if len(queue.open) == 1:
                del self._queues[key]
            if kind is not None:
                queue.drop_block()
            elif queue.end_block(self._async_ops, self._is_native()):
                self._spare = queue
        except Exception:
            raise
        except BaseException as interrupt:  # nobody knows how much of the block has run
            self._queues.pop((get_ident(), self._executor.group), None)
            self._executor.health.abort_local(f"left {_BLOCK} on {interrupt!r}")
            raise

    def abandon(self, guard: object) -> None:
        for key, queue in list(self._queues.items()):
            if any(entry[2] is guard for entry in queue.open):
                del self._queues[key]
                while queue.open:
                    queue.drop_block()
                self._executor.health.abort_local(f"was interrupted at the end of {_BLOCK}")
