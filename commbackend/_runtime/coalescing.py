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
from .engines.base import BLOCK_ENDED, BLOCK_NAME, Engine
from .fusion import BlockOwner, Flush
from .work import Deferred, Handle, finished


class Queue:
    """One thread's calls on one group. The engine `held_by` queues them until it declines one."""

    def __init__(self, owner: BlockOwner, held_by: Engine | None) -> None:
        self._owner, self._held_by = owner, held_by
        self._calls: list[Call] = []
        self._handles: dict[Call, Deferred] = {}
        #: The blocks that are open, outermost first: each with the calls before it, and its guard.
        self.open: list[tuple[Deferred, list[Call], object]] = []
        self._ended: list[Deferred] = []

    @property
    def calls(self) -> list[Call]:
        held_by, self._held_by = self._held_by, None
        for name, (*arguments, _) in held_by.take_block() if held_by else ():
            op = OPS[name]
            self._calls.append(op.check(op, self._owner.checks[name], *arguments))
        return self._calls

    def add(self, call: Call, async_op: bool) -> Handle | None:
        if isinstance(call, PointToPoint) and not async_op and call.root is None:
            text = "inside a coalescing block the sender is not known yet; pass src, or use irecv"
            raise ValueError(self._owner.checks[call.name].problem(text))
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
                    f"of group {self._owner.group.group_name!r}; call it after that block"
                )

    def drop_block(self) -> None:
        block, earlier, _ = self.open.pop()
        dropped = self._since(earlier)
        del self._calls[len(self._calls) - len(dropped) :]
        handles = [self._handles.pop(call) for call in dropped if call in self._handles]
        for handle in (*handles, block, *(() if self.open else self._ended)):
            error = CommError(f"{handle.name} never ran: an exception ended its block")
            handle.release(finished(handle.name, [], error))

    def end_block(self, async_op: bool) -> None:
        block, earlier, _ = self.open.pop()
        if self._held_by and self._owner.is_direct:
            try:
                return block.release(self._held_by.run_block(block.result, async_op))
            except CommError as error:
                block.release(finished(BLOCK_NAME, [], error))
                self._owner.health.raise_known(error)
        block.result += [tensor for call in self._since(earlier) for tensor in call.result]
        self._ended.append(block)
        if not self.open:
            self.flush(async_op)
            if not async_op:
                block.wait()

    def flush(self, async_op: bool) -> None:
        flush = Flush(self._owner, self.calls, self._handles, self._ended)
        waiting = [*self._handles.values(), *self._ended]
        self._calls, self._handles, self._ended = [], {}, []
        work = BLOCK_ENDED
        try:
            work = flush.start(async_op) or work
        except Exception as error:
            work = finished(BLOCK_NAME, [], error)
            raise
        finally:
            for handle in waiting:
                handle.release(work)

    def _since(self, earlier: list[Call]) -> list[Call]:
        before = set(earlier)
        return [call for call in self.calls if call not in before]


class _GuardedExit:
    """Notices when a block's `with` statement has ended without running its `__exit__`.

    Ctrl-C can land on the way into `__exit__`, before any `try` in it. The block would then stay
    open, and swallow all later calls. But the statement holds the only reference to the `__exit__`
    that it looked up, and drops it however it ends. A weak reference then calls `Block.abandon`.
    """

    def __init__(self) -> None:
        #: By thread, the `__exit__` that was looked up last.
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

    def __init__(self, owner: BlockOwner, queues: dict[Any, Queue], async_ops: bool) -> None:
        self._owner, self._queues, self._async_ops = owner, queues, async_ops

    @uncompiled
    def __enter__(self) -> Handle:
        # Ctrl-C lands only around calls, so no unguarded call may follow the block's opening.
        owner, block = self._owner, Deferred(BLOCK_NAME, [])
        key = get_ident(), owner.group
        guard = _exit.latest.pop(key[0], None)
        if self._queues and (queue := self._queues.get(key)):
            queue.open += [(block, queue.calls[:], guard)]
            return block
        held_by = owner.main_engine if owner.is_direct and not self._queues else None
        queue = Queue(owner, held_by)
        queue.open += [(block, [], guard)]
        self._queues[key] = queue
        if held_by:
            try:
                held_by.open_block()
            except BaseException:
                del self._queues[key]
                queue.drop_block()
                raise
        return block

    __exit__ = _exit

    @uncompiled
    def leave(self, kind: object, error: object, trace: object) -> None:
        try:
            key = get_ident(), self._owner.group
            if (queue := self._queues.get(key)) is None:  # an inner block has been abandoned
                return self._owner.health.raise_if_failed() if kind is None else None
            if len(queue.open) == 1:
                del self._queues[key]
            if kind is not None:
                queue.drop_block()
            else:
                queue.end_block(self._async_ops)
        except Exception:
            raise
        except BaseException as interrupt:  # nobody knows how much of the block has run
            self._queues.pop((get_ident(), self._owner.group), None)
            self._owner.health.abort_local(f"left {BLOCK_NAME} on {interrupt!r}")
            raise

    def abandon(self, guard: object) -> None:
        for key, queue in list(self._queues.items()):
            if any(entry[2] is guard for entry in queue.open):
                del self._queues[key]
                while queue.open:
                    queue.drop_block()
                self._owner.health.abort_local(f"was interrupted at the end of {BLOCK_NAME}")
