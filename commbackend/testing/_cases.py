"""The rows of a conformance report: every op on each dtype, then what cuts across the ops."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from .._base.arithmetic import ReduceOp
from .._base.store import poll
from .._group.backend import Backend
from . import _operations as operations
from ._operations import COLLECTIVES, IN_PLACE, MOVES, REDUCTIONS, TRANSFERS, Operation
from ._reference import Expected, reduce_ops
from ._trial import Findings, Trial


@dataclass
class Round:
    """One pass through a case, on one rank."""

    group: Backend
    findings: Findings
    seed: str
    dtypes: Sequence[torch.dtype]
    max_bytes: int
    tolerance: float
    transfers_work: bool
    _trials: int = field(default=0, init=False)

    def trial(self, **options: Any) -> Trial:
        self._trials += 1
        seed = f"{self.seed}/{self._trials}"
        return Trial(
            self.group, self.findings, seed, self.dtypes, self.max_bytes, self.tolerance, **options
        )

    def start(self, operation: Operation, **options: Any) -> Trial:
        trial = self.trial(**options)
        operation(trial)
        return trial

    def check(self, operation: Operation, **options: Any) -> None:
        self.start(operation, **options).verify()

    @property
    def transfers(self) -> Sequence[Operation]:
        return TRANSFERS if self.transfers_work and self.group.size > 1 else ()


@dataclass(frozen=True)
class Case:
    run: Callable[[Round], None]
    per_dtype: bool = False
    #: The keys of `Backend.unsupported` that rule it out.
    needs: tuple[str, ...] = ()
    min_ranks: int = 1
    host_only: bool = False
    repeats: bool = True


def _each_reduce_op(operation: Operation, r: Round) -> None:
    for op in ReduceOp:
        if op in reduce_ops(r.dtypes[0]):
            r.check(operation, op=op)


def _once(operation: Operation, r: Round) -> None:
    r.check(operation)


def meaningless_ops(r: Round) -> None:
    for dtype in r.dtypes:
        for op in (op for op in ReduceOp if op not in reduce_ops(dtype)):
            t = replace(r, dtypes=[dtype]).trial(op=op)
            with contextlib.suppress(TypeError, ValueError):
                t.call("all_reduce", t.input(t.values((3,))), reduces=True)
                t.require(False, "it has no meaning, but did not raise")
            t.verify()


def empty_and_scalar(r: Round) -> None:
    for operation in (*COLLECTIVES, *r.transfers):
        for shape in ((3, 0), ()):
            r.check(operation, shape=shape)


def sizes(r: Round) -> None:
    """Transports change their algorithm, and cut their chunks, at powers of two."""
    whole = (operations.all_reduce, operations.reduce, operations.broadcast, *r.transfers[:1])
    by_rank = (
        operations.all_gather_single,
        operations.reduce_scatter_single,
        operations.all_to_all_single,
    )
    rare = (operations.gather, operations.scatter, operations.all_gather, operations.reduce_scatter)
    for power in range(4, r.max_bytes.bit_length()):
        for step in (-1, 0, 1):
            dtype = r.dtypes[(3 * power + step) % len(r.dtypes)]
            sized = replace(r, seed=f"{r.seed}/{power}{step:+}", dtypes=[dtype])
            shape = (2**power // dtype.itemsize + step,)
            fits = 2**power * r.group.size <= r.max_bytes
            extra = (*by_rank, rare[(3 * power + step) % len(rare)]) if fits else ()
            for operation in (*whole, *extra):
                sized.check(operation, shape=shape, plain=power > 16)


def aliasing(r: Round) -> None:
    for operation in IN_PLACE:
        for plain in (True, True, False):
            r.check(operation, plain=plain)
        r.check(operation, plain=True, shape=(r.max_bytes // 64 // r.group.size + 1,))


def call_order(r: Round) -> None:
    """Many calls in flight, blocking and async, with nothing between them to hide a race."""
    trials = [r.start(operation) for operation in COLLECTIVES * 2]
    trials += [r.start(_chain) for _ in range(3)]
    for trial in reversed(trials):
        trial.verify()


def _chain(t: Trial) -> None:
    """Each call reads what the one before it wrote."""
    rows = t.values((t.size, *t.shape()))
    root, src = t.root("src")
    tensor = t.in_place(rows[t.rank], Expected(rows[root]))
    gathered = t.output(rows[root].expand(rows.shape).contiguous())
    t.is_async = True
    t.call("broadcast", tensor, **src)
    t.is_async = t.choices.random() < 0.5
    t.call("all_gather_single", gathered, tensor)


def coalescing(r: Round) -> None:
    fusable = (
        operations.all_reduce,
        operations.broadcast,
        operations.all_gather_single,
        operations.reduce_scatter_single,
    )
    for async_ops in (False, True):
        with r.group.coalescing_manager(async_ops) as block:
            trials = [r.start(each, op=ReduceOp.SUM) for each in fusable for _ in range(5)]
            trials += [r.start(operation) for operation in (*COLLECTIVES, _chain)]
        if async_ops:
            block.wait()
        for trial in trials:
            trial.verify()


def progress(r: Round) -> None:
    """An async call ends without being waited for."""
    t = r.trial()
    tensor = t.in_place(*t.terms(t.shape()), everywhere=True)
    t.begin("all_reduce", reduces=True)
    work = r.group.all_reduce(tensor, t.op, async_op=True)
    assert work
    t.require(poll(work.is_completed, r.group.timeout), "it never ended by itself")
    t.wait_later([work])
    t.verify()
    t.require(work.get_future().wait()[0].shape == tensor.shape, "its future holds another tensor")


def barrier(r: Round) -> None:
    """The store is the witness that the late rank had arrived."""
    group = r.group
    for late, name in ((0, "barrier"), (-1, "barrier"), (-1, "monitored_barrier")):
        t = r.trial()
        key = f"barrier/{r.seed}/{late}/{name}"
        if group.rank == t.peers[late]:
            time.sleep(0.02)
        arrivals = group.store.add(f"{key}/{group.rank}", 1)
        r.findings.latest = name
        getattr(group, name)()
        if group.store.add(f"{key}/{t.peers[late]}", 0) < arrivals:
            r.findings.problems.append(f"{name} returned before rank {group.ranks[late]} came")


def subgroups(r: Round) -> None:
    """The even and the odd ranks side by side, then all but the first, in reverse order."""
    group = r.group
    memberships = [group.ranks[group.rank % 2 :: 2], *[group.ranks[:0:-1]] * (group.rank > 0)]
    with contextlib.ExitStack() as stack:
        made = [group.new_group(members, sort_ranks=False) for members in memberships]
        for subgroup in made:
            stack.callback(subgroup.destroy_process_group)
        try:
            for subgroup in made:
                inner = replace(r, group=subgroup, seed=f"{r.seed}/{subgroup.group_name}")
                for operation in (*COLLECTIVES, *inner.transfers):
                    inner.check(operation)
        except Exception:
            for subgroup in made:
                subgroup.abort()
            raise
    r.check(operations.all_reduce)


def objects(r: Round) -> None:
    group = r.group
    for length in (0, 100, min(r.max_bytes, 100_000)):
        t = r.trial()
        items = [{"rank": i, "data": t.choices.randbytes(length * (i + 1))} for i in t.peers]
        root, src = t.root("src")
        dst = t.naming("dst", root)
        is_root, own = t.rank == root, items[t.rank]
        got: dict[str, list[Any]] = {
            "all_gather_object": [None] * t.size,
            "broadcast_object_list": list(items) if is_root else [None] * t.size,
            "gather_object": [None] * t.size * is_root,
            "scatter_object_list": [None],
        }
        r.findings.latest = "an object collective"
        group.all_gather_object(got["all_gather_object"], own)
        group.broadcast_object_list(got["broadcast_object_list"], **src)
        group.gather_object(own, got["gather_object"] or None, **dst)
        group.scatter_object_list(got["scatter_object_list"], items * is_root or None, **src)
        for name, expected in zip(got, (items, items, items * is_root, [own]), strict=True):
            if got[name] != expected:
                r.findings.problems.append(f"{name} of about {length} bytes gave other objects")
        if r.transfers and t.rank < 2:
            note = [own, own] if t.rank else [None, None]
            if t.rank:
                group.send_object_list(note, group_dst=0)
            else:
                group.recv_object_list(note, group_src=1)
            if note != [items[1]] * 2:
                r.findings.problems.append(f"recv_object_list of {length} bytes gave other objects")
    rows = [t.values((2 * peer, 3)) for peer in t.peers]
    t.begin("all_gather_uneven")
    for row, gathered in zip(rows, group.all_gather_uneven(t.input(rows[t.rank])), strict=True):
        t.output(row).data.copy_(gathered)
    t.verify()


def message_order(r: Round) -> None:
    """Messages between two ranks arrive in the order of their sends, whatever their sizes."""
    trials = [r.trial(shape=(count,)) for count in (_long(r), 1, 300, 1, 1, _long(r), 2)]
    for trial in trials:
        trial.is_async = True
        operations.send_recv(trial)
    for trial in reversed(trials):
        trial.verify()


def tags(r: Round) -> None:
    """A receive takes the message with its tag, not the oldest one."""
    t = r.trial()
    before, after = (t.rank - 1) % t.size, (t.rank + 1) % t.size
    shape = t.shape(min_dims=1)
    sent = {tag: t.values((t.size, *shape)) for tag in (0, 1, 2**16 + 1, 2**31 - 3)}
    t.begin("isend and recv with tags")
    t.wait_later(
        [r.group.isend(t.input(sent[tag][t.rank]), group_dst=after, tag=tag) for tag in sent]
    )
    for tag in reversed(sent):
        r.group.recv(t.output(sent[tag][before]), group_src=before, tag=tag)
    t.verify()


def any_source(r: Round) -> None:
    for t in (r.trial(), r.trial(shape=(_long(r),))):
        (root, dst), rows = t.root("dst"), t.values((t.size, *t.shape()))
        t.begin("recv from any source")
        if t.rank != root:
            r.group.send(t.input(rows[t.rank]), **dst)
        else:
            _receive_from_all(t, rows)
        r.group.barrier()  # or a fast sender's next message could be taken
        t.verify()


def _receive_from_all(t: Trial, rows: torch.Tensor) -> None:
    waiting = {rank: rows[peer] for peer, rank in enumerate(t.group.ranks) if peer != t.rank}
    for _ in range(t.size - 1):
        tensor = torch.empty_like(rows[0], device=t.group.device)
        if t.is_async:
            work = t.group.irecv(tensor)
            work.wait()
            sender = work.source_rank()
        else:
            sender = t.group.recv(tensor)
        t.require(sender in waiting, f"it names rank {sender} as the sender")
        if sender is not None and sender in waiting:
            t.output(waiting.pop(sender)).data.copy_(tensor)


def pending_transfers(r: Round) -> None:
    """A send or receive whose partner is late holds up neither collectives nor other transfers."""
    for sends_first in (True, False):
        t = r.trial(plain=True)
        before, after = (t.rank - 1) % t.size, (t.rank + 1) % t.size
        rows = t.values((t.size, max(1, r.max_bytes // t.dtype.itemsize // t.size)))
        steps = [
            functools.partial(r.group.isend, t.input(rows[t.rank]), group_dst=after),
            functools.partial(r.group.irecv, t.output(rows[before]), group_src=before),
        ]
        for step in steps if sends_first else reversed(steps):
            t.begin(step.func.__name__)
            t.wait_later([step()])
            r.check(operations.all_reduce)
        t.verify()


def _long(r: Round) -> int:
    return r.max_bytes // 64 // r.group.size + 1


def _per_dtype(run: Callable[..., None], ops: Iterable[Operation], **facts: Any) -> dict[str, Case]:
    return {op.__name__: Case(functools.partial(run, op), per_dtype=True, **facts) for op in ops}


CASES: dict[str, Case] = {
    **_per_dtype(_each_reduce_op, REDUCTIONS),
    **_per_dtype(_once, MOVES),
    **_per_dtype(_once, [operations.send_recv], needs=("p2p",), min_ranks=2),
    **_per_dtype(_once, [operations.batch_isend_irecv], needs=("p2p",)),
    "barrier": Case(barrier, repeats=False),
    "objects": Case(objects),
    "meaningless_ops": Case(meaningless_ops, repeats=False),
    "empty_and_scalar": Case(empty_and_scalar),
    "sizes": Case(sizes, repeats=False),
    "aliasing": Case(aliasing),
    "call_order": Case(call_order),
    "progress": Case(progress),
    "coalescing": Case(coalescing),
    "subgroups": Case(subgroups, min_ranks=2),
    "message_order": Case(message_order, needs=("p2p",), min_ranks=2),
    "tags": Case(tags, needs=("p2p", "tags"), min_ranks=2),
    "any_source": Case(any_source, needs=("p2p", "any_source"), min_ranks=2),
    # On an accelerator a transfer holds up its stream, as it does in torch.distributed.
    "pending_transfers": Case(pending_transfers, needs=("p2p",), min_ranks=2, host_only=True),
}
