"""Coalescing blocks: queue a thread's calls on a group, then run them as few exchanges."""

import contextlib
import copy
import itertools
import threading
import time
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ._arithmetic import ReduceOp
from ._calls import AllReduce, Call, Fusable
from ._checks import Checks
from ._dense import extent, may_overlap
from ._dispatch import Dispatcher
from ._errors import CommError
from ._transfers import PointToPoint
from ._work import Callback, Work, finished


class Deferred(Work):
    """The handle of a queued call, or of a block: done when its stages are, once it has any."""

    def __init__(self, name: str, result: list[Tensor]) -> None:
        super().__init__(name, result)
        # A stage can add later ones while it runs: the flush starts the block's transfers.
        self.stages: list[Work] = []
        self.flushed = False
        self._early_callbacks: list[Callback] = []

    def is_completed(self) -> bool:
        return self.flushed and all(stage.is_completed() for stage in self.stages)

    def source_rank(self) -> int | None:
        return self.stages[-1].source_rank() if self.stages else None

    def release(self, first: Work) -> None:
        self.stages.insert(0, first)
        self.flushed = True
        for callback in self._early_callbacks:
            self._when_done(callback)

    def _wait(self, seconds: float | None) -> bool:
        if not self.flushed:
            raise CommError(
                f"{self._name} runs when its coalescing block ends; wait after the block"
            )
        deadline = None if seconds is None else time.monotonic() + seconds
        return all(
            stage._wait(None if deadline is None else max(deadline - time.monotonic(), 0.0))
            for stage in self.stages
        )

    def _when_done(self, callback: Callback, stage: int = 0) -> None:
        def go_on(error: BaseException | None) -> None:
            if error is not None or stage + 1 == len(self.stages):
                callback(error)
            else:
                self._when_done(callback, stage + 1)

        if self.flushed:
            self.stages[stage]._when_done(go_on)
        else:
            self._early_callbacks.append(callback)


class Queue:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self.calls: list[Call] = []
        self.blocks: list[Deferred] = []
        self._handles: dict[Call, Deferred] = {}

    def add(self, call: Call, async_op: bool) -> Work | None:
        if isinstance(call, PointToPoint) and not async_op and call.root is None:
            text = "inside a coalescing block the sender is not known yet; pass src, or use irecv"
            raise ValueError(Checks(self._dispatcher.group, call.name).problem(text))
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
                    f"of group {self._dispatcher.group.group_name!r}; call it after that block"
                )

    def drop(self, calls: Sequence[Call]) -> None:
        for call in calls:
            if handle := self._handles.pop(call, None):
                handle.release(_dropped(call.name))
        gone = set(calls)
        self.calls = [call for call in self.calls if call not in gone]

    def flush(self, async_op: bool) -> None:
        flush = _Flush(self._dispatcher, self.calls, self._handles, self.blocks)
        waiting = [*self._handles.values(), *self.blocks]
        self.calls, self._handles, self.blocks = [], {}, []
        work = finished("the coalescing block", [])
        try:
            work = flush.start(async_op) or work
        except Exception as error:
            work = finished("the coalescing block", [], error)
            raise
        finally:
            for handle in waiting:
                handle.release(work)


@contextlib.contextmanager
def coalescing_block(dispatcher: Dispatcher, async_ops: bool) -> Iterator[Work]:
    session, key = dispatcher.session, (threading.get_ident(), dispatcher.group)
    outermost = key not in session.queues
    queue = session.queues.setdefault(key, Queue(dispatcher))
    earlier = set(queue.calls)
    block = Deferred("the coalescing block", [])
    if outermost:
        _gate_all(dispatcher)
    try:
        yield block
    except BaseException:
        queue.drop([call for call in queue.calls if call not in earlier])
        for dropped in [block, *queue.blocks] if outermost else [block]:
            dropped.release(_dropped("the coalescing block"))
        raise
    finally:
        if outermost:
            del session.queues[key]
            _gate_all(dispatcher)
    block._result += [
        tensor for call in queue.calls if call not in earlier for tensor in call.result
    ]
    queue.blocks.append(block)
    if outermost:
        queue.flush(async_ops)
        if not async_ops:
            block.wait()


def _gate_all(dispatcher: Dispatcher) -> None:
    for group in {dispatcher.group, *dispatcher.session.groups}:
        group._dispatcher.gate_shortcuts()


def _dropped(name: str) -> Work:
    return finished(name, [], CommError(f"{name} never ran: an exception ended its block"))


class _Flush:
    """Runs a queue's calls in order, joining the neighbours that give the same result joined."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        calls: Sequence[Call],
        handles: dict[Call, Deferred],
        blocks: Sequence[Deferred],
    ) -> None:
        self._dispatcher, self._calls = dispatcher, calls
        self._handles, self._blocks = handles, blocks
        self._started: list[tuple[Call, Work]] = []

    def start(self, async_op: bool) -> Work | None:
        engines = {call.engine for call in self._calls}
        schedulers = [self._dispatcher.scheduler(engine) for engine in engines]
        if len(schedulers) != 1:  # several devices have no common background to run in
            for scheduler in schedulers:
                scheduler.run(lambda: None)
            self._run()
        elif async_op:
            uses = [tensor for call in self._calls for tensor in call.tensors]
            job = schedulers[0].submit(self._run, "the coalescing block", [], uses)
            if transfers := [call for call in self._calls if isinstance(call, PointToPoint)]:
                postponed = self._dispatcher.courier.postponed
                postponed[job] = transfers
                job._when_done(lambda error: postponed.__delitem__(job))
            return job
        else:
            schedulers[0].run(self._run)
        return None

    def _run(self) -> None:
        # Ranks share the collectives but not the transfers between them, so the collectives alone
        # decide the runs, and a transfer cuts the run that it falls into.
        before: dict[Call, list[PointToPoint]] = {}
        transfers: list[PointToPoint] = []
        for call in self._calls:
            if isinstance(call, PointToPoint):
                transfers.append(call)
            else:
                before[call], transfers = transfers, []
        for _, members in itertools.groupby(before, lambda call: call.fusion_key() or call):
            run = list(members)
            self._transfer(before[run[0]])
            cuts = self._agree_on_cuts(run, [bool(before[call]) for call in run])
            for start, end in itertools.pairwise([0, *cuts, len(run)]):
                if start:
                    self._transfer(before[run[start]])
                self._await_transfers(run[start:end])
                self._dispatcher.execute(_fuse(run[start:end]))
        self._transfer(transfers)

    def _agree_on_cuts(self, run: Sequence[Call], after_transfer: Sequence[bool]) -> list[int]:
        """Where a call must wait for an earlier one, on any rank: overlaps can differ by rank."""
        if len(run) == 1:
            return []
        cut, start = [False] * len(run), 0
        for index, depends_on in enumerate(_latest_conflicts(run)):
            if index and (after_transfer[index] or depends_on >= start):
                cut[index], start = True, index
        engine = run[0].engine
        if engine.async_mode == "thread":  # elsewhere, reading the answer would stall the device
            marks = torch.tensor(cut, dtype=torch.uint8, device=engine.device)
            agreement = AllReduce(
                Checks(self._dispatcher.group, "coalescing"), [marks], ReduceOp.MAX
            )
            agreement.internal = True
            self._dispatcher.execute(agreement)
            cut = marks.tolist()
        return [index for index, mark in enumerate(cut) if mark]

    def _transfer(self, calls: Sequence[PointToPoint]) -> None:
        """Starts neighbouring transfers as batches, and waits for the blocking ones."""
        start = 0
        for index, depends_on in enumerate([*_latest_conflicts(calls), len(calls)]):
            if depends_on >= start and index > start:
                self._start_batch(calls[start:index])
                start = index

    def _start_batch(self, calls: Sequence[PointToPoint]) -> None:
        self._await_transfers(calls)
        started = list(zip(calls, self._dispatcher.courier.start(calls), strict=True))
        for call, work in started:
            if call in self._handles:
                self._started.append((call, work))
                for handle in (self._handles[call], *self._blocks):
                    handle.stages.append(work)
        for call, work in started:
            if call not in self._handles:
                work.wait()

    def _await_transfers(self, calls: Sequence[Call]) -> None:
        """Finishes the block's earlier transfers whose memory these calls need."""
        for transfer, work in self._started:
            for call in calls:
                needed = call.outputs if transfer.inputs else call.tensors
                if may_overlap(transfer.tensors, needed):
                    work.wait()


def _latest_conflicts(calls: Sequence[Call]) -> list[int]:
    """For each call, the last earlier one that writes what it uses or uses its output, or -1."""
    accesses = sorted(
        (*extent(tensor), index, tensors is call.outputs)
        for index, call in enumerate(calls)
        for tensors in (
            (call.outputs,) if call.outputs is call.inputs else (call.outputs, call.inputs)
        )
        for tensor in tensors
        if tensor.numel()
    )
    latest = [-1] * len(calls)
    open_accesses: list[tuple[int, int, bool]] = []
    for start, end, index, writes in accesses:
        open_accesses = [access for access in open_accesses if access[0] > start]
        for _, other, other_writes in open_accesses:
            if other != index and (writes or other_writes):
                later = max(index, other)
                latest[later] = max(latest[later], min(index, other))
        open_accesses.append((end, index, writes))
    return latest


def _fuse(calls: Sequence[Call]) -> Call:
    first = calls[0]
    if len(calls) == 1:
        return first
    assert isinstance(first, Fusable)
    fused = copy.copy(first)
    fused.name, fused.coalesced = f"{first.family}_coalesced", True
    fused.inputs = [tensor for call in calls for tensor in call.inputs]
    in_place = first.outputs is first.inputs
    fused.outputs = fused.inputs if in_place else [t for call in calls for t in call.outputs]
    return fused
