"""Runs a coalescing block's calls as few exchanges.

The C++ core must make the same exchanges: some ranks may run a block there, and others here.
"""

import copy
import itertools
from collections.abc import Mapping, Sequence
from typing import Protocol

import torch

from .._base.arithmetic import ReduceOp
from .._base.dense import extent, is_freed, may_overlap
from .._ops.call import Call
from .._ops.checks import ChecksByName
from .._ops.primitives import Primitives
from .._ops.reductions import ALL_REDUCE
from .._ops.transfers import PointToPoint
from .engines.base import BLOCK_NAME, Engine
from .health import Health
from .transfers import Transfers
from .work import Deferred, Handle


class BlockOwner(Protocol):
    """What a coalescing block needs of its group's runtime."""

    group: Primitives
    health: Health
    checks: ChecksByName
    engines: Mapping[Primitives, Engine]
    transfers: Transfers
    main_engine: Engine
    is_direct: bool


class Flush:
    """Runs a queue's calls in order, and fuses neighbours wherever that changes no result."""

    def __init__(
        self,
        owner: BlockOwner,
        calls: Sequence[Call],
        handles: dict[Call, Deferred],
        blocks: Sequence[Deferred],
    ) -> None:
        self._owner, self._calls = owner, calls
        self._handles, self._blocks = handles, blocks
        self._started: list[tuple[Call, Handle]] = []

    def start(self, async_op: bool) -> Handle | None:
        health = self._owner.health
        for call in self._calls:
            if any(map(is_freed, call.tensors)):
                health.abort_local(f"freed a tensor of a queued {call.name} before its block's end")
                health.raise_if_failed()
            if async_op or call in self._handles:
                call.pin()
        engines = [*{self._owner.engines[call.transport] for call in self._calls}]
        if len(engines) != 1:  # several devices have no common background to run in
            for engine in engines:
                engine.run(lambda: None)
            self._run()
        elif async_op:
            uses = [tensor for call in self._calls for tensor in call.tensors]
            job = engines[0].submit(self._run, BLOCK_NAME, [], uses)
            job.describe_timeout = health.describe_timeout
            if transfers := [call for call in self._calls if isinstance(call, PointToPoint)]:
                postponed = self._owner.transfers.postponed
                postponed[job] = transfers
                job.when_done(lambda error: postponed.__delitem__(job))
            return job
        else:
            engines[0].run(self._run)
        return None

    def _run(self) -> None:
        # All ranks have the same collectives, but not the same sends and receives. So only the
        # collectives are grouped into runs to fuse, and a transfer inside a run then splits it.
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
                self._owner.engines[run[0].transport].execute(_fuse(run[start:end]))
        self._transfer(transfers)

    def _agree_on_cuts(self, run: Sequence[Call], after_transfer: Sequence[bool]) -> list[int]:
        """Where a call must wait for an earlier one, on any rank: overlaps can differ by rank."""
        if len(run) == 1:
            return []
        cut, start = [False] * len(run), 0
        for index, depends_on in enumerate(_latest_conflicts(run)):
            if index and (after_transfer[index] or depends_on >= start):
                cut[index], start = True, index
        transport = run[0].transport
        if transport.async_mode == "thread":  # elsewhere, reading the answer would stall the device
            marks = torch.tensor(cut, dtype=torch.uint8, device=transport.device)
            checks = self._owner.checks["coalescing"]
            agreement = ALL_REDUCE.check(ALL_REDUCE, checks, marks, ReduceOp.MAX)
            agreement.internal = True
            self._owner.engines[transport].execute(agreement)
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
        started = list(zip(calls, self._owner.transfers.start(calls), strict=True))
        for call, work in started:
            work.describe_timeout = self._owner.health.describe_timeout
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
    fused = copy.copy(first)
    fused.op = first.op.fused or first.op
    fused.name = fused.op.name
    fused.inputs = [tensor for call in calls for tensor in call.inputs]
    in_place = first.outputs is first.inputs
    fused.outputs = fused.inputs if in_place else [t for call in calls for t in call.outputs]
    fused.tensors = fused.inputs if in_place else [*fused.outputs, *fused.inputs]
    return fused
