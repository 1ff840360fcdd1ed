"""Each op once, with random arguments. The trial checks the tensors afterwards."""

from collections.abc import Callable, Collection

from torch import Tensor

from .._ops.table import FAMILIES, OPS
from .._ops.transfers import P2POp
from ._reference import Expected
from ._samples import Shape
from ._trial import Trial, part

Operation = Callable[[Trial], None]


def all_reduce(t: Trial) -> None:
    t.call("all_reduce", t.in_place(*t.terms(t.shape()), everywhere=True), reduces=True)


def inference_all_reduce(t: Trial) -> None:
    t.is_async = False
    t.begin("inference_all_reduce", reduces=True)
    t.group.inference_all_reduce(t.in_place(*t.terms(t.shape()), everywhere=True), t.op)


def all_reduce_coalesced(t: Trial) -> None:
    tensors = [t.in_place(*t.terms(t.shape()), everywhere=True) for _ in _several(t)]
    t.call("all_reduce_coalesced", tensors, reduces=True)


def reduce(t: Trial) -> None:
    (root, dst), (own, total) = t.root("dst"), t.terms(t.shape())
    tensor = t.in_place(own, total) if t.rank == root else t.input(own)
    t.call("reduce", tensor, **dst, reduces=True)


def reduce_scatter(t: Trial) -> None:
    terms = [t.terms(shape) for shape in _shape_per_rank(t)]
    inputs = [t.input(own) for own, _ in terms]
    t.call("reduce_scatter", t.output(terms[t.rank][1]), inputs, reduces=True)


def reduce_scatter_single(t: Trial) -> None:
    t.call("reduce_scatter_single", *_reduce_scatter_pair(t), reduces=True)


def reduce_scatter_coalesced(t: Trial) -> None:
    outputs, inputs = zip(*(_reduce_scatter_pair(t) for _ in _several(t)), strict=True)
    t.call("reduce_scatter_coalesced", outputs, inputs, reduces=True)


def broadcast(t: Trial) -> None:
    (root, src), values = t.root("src"), t.values(t.shape())
    t.call("broadcast", t.input(values) if t.rank == root else t.output(values), **src)


def gather(t: Trial) -> None:
    (root, dst), rows = t.root("dst"), t.values((t.size, *t.shape()))
    outputs = [t.output(row) for row in rows] if t.rank == root else None
    t.call("gather", t.input(rows[t.rank]), outputs, **dst)


def scatter(t: Trial) -> None:
    (root, src), rows = t.root("src"), t.values((t.size, *t.shape()))
    inputs = [t.input(row) for row in rows] if t.rank == root else None
    t.call("scatter", t.output(rows[t.rank]), inputs, **src)


def all_gather(t: Trial) -> None:
    rows = [t.values(shape) for shape in _shape_per_rank(t)]
    t.call("all_gather", [t.output(row) for row in rows], t.input(rows[t.rank]))


def all_gather_single(t: Trial) -> None:
    t.call("all_gather_single", *_all_gather_pair(t))


def all_gather_coalesced(t: Trial) -> None:
    outputs, inputs = zip(*(_all_gather_pair(t) for _ in _several(t)), strict=True)
    t.call("all_gather_coalesced", outputs, inputs)


def all_to_all(t: Trial) -> None:
    sent = [[t.values(shape) for shape in _shape_per_rank(t)] for _ in t.peers]
    outputs = [t.output(sent[peer][t.rank]) for peer in t.peers]
    t.call("all_to_all", outputs, [t.input(values) for values in sent[t.rank]])


def all_to_all_single(t: Trial) -> None:
    shape = t.shape(min_dims=1)
    sent = [t.values((t.size, *shape)) for _ in t.peers]
    received = sent[0].new_empty(sent[0].shape)
    for peer in t.peers:
        received[peer] = sent[peer][t.rank]
    output, input = t.output(received.flatten(0, 1)), t.input(sent[t.rank].flatten(0, 1))
    t.call("all_to_all_single", output, input)


def all_to_all_uneven(t: Trial) -> None:
    row = t.shape()
    counts = [[t.choices.randint(0, 3) for _ in t.peers] for _ in t.peers]
    sent = [t.values((sum(counts[peer]), *row)) for peer in t.peers]
    incoming = [counts[peer][t.rank] for peer in t.peers]
    received = sent[0].new_empty((sum(incoming), *row))
    for peer, rows in enumerate(received.split(incoming)):
        rows.copy_(sent[peer].split(counts[peer])[t.rank])
    output, input = t.output(received), t.input(sent[t.rank])
    t.call("all_to_all_single", output, input, incoming, counts[t.rank])


def send_recv(t: Trial) -> None:
    """Once round the ring, in an order that works even if a send waits for its receive."""
    rows = t.values((t.size, *t.shape()))
    before, after = (t.rank - 1) % t.size, (t.rank + 1) % t.size
    outgoing, incoming = t.input(rows[t.rank]), t.output(rows[before])
    for sends in (t.rank == 0, t.rank != 0):
        t.begin("send" if sends else "recv")
        peer = t.naming("dst", after) if sends else t.naming("src", before)
        if t.is_async:
            start: Callable[..., object] = t.group.isend if sends else t.group.irecv
            t.wait_later([start(outgoing if sends else incoming, **peer)])  # type: ignore[list-item]
        elif sends:
            t.group.send(outgoing, **peer)
        else:
            sender = t.group.recv(incoming, **peer)
            t.require(sender == t.group.ranks[before], f"it returned rank {sender} as the sender")


def batch_isend_irecv(t: Trial) -> None:
    """Every rank sends to every rank, itself included."""
    group, shape = t.group, t.shape()
    sent = [t.values((t.size, *shape)) for _ in t.peers]
    batch = []
    for peer, rank in enumerate(group.ranks):
        batch.append(P2POp(group.isend, t.input(sent[t.rank][peer]), rank))
        batch.append(P2POp(group.irecv, t.output(sent[peer][t.rank]), rank))
    t.begin("batch_isend_irecv")
    t.wait_later(group.batch_isend_irecv(batch))


def all_gather_in_place(t: Trial) -> None:
    rows = t.values((t.size, *t.shape()))
    before = t.values(tuple(rows.shape)).clone()
    before[t.rank] = rows[t.rank]
    whole = t.in_place(before, Expected(rows)).detach()
    if t.choices.random() < 0.7:
        t.call("all_gather_single", whole, whole[t.rank])
    else:
        t.call("all_gather", list(whole), whole[t.rank])


def reduce_scatter_in_place(t: Trial) -> None:
    own, total = t.terms((t.size, *t.shape()))
    after = own.clone()
    after[t.rank] = total.values[t.rank]
    whole = t.in_place(own, Expected(after, total.slack)).detach()
    t.call("reduce_scatter_single", whole[t.rank], whole, reduces=True)


def all_to_all_in_place(t: Trial) -> None:
    sent = t.values((t.size, t.size, *t.shape()))
    tensor = t.in_place(sent[t.rank], Expected(sent[:, t.rank]))
    t.call("all_to_all_single", tensor, tensor)


def _several(t: Trial) -> range:
    return range(t.choices.randint(1, 4))


def _shape_per_rank(t: Trial) -> list[Shape]:
    return [t.shape()] * t.size if t.choices.random() < 0.6 else [t.shape() for _ in t.peers]


def _joined_or_stacked(t: Trial, stacked: Tensor) -> Tensor:
    return stacked.flatten(0, 1) if t.choices.random() < 0.5 and stacked.dim() > 1 else stacked


def _all_gather_pair(t: Trial) -> tuple[Tensor, Tensor]:
    rows = t.values((t.size, *t.shape()))
    return t.output(_joined_or_stacked(t, rows)), t.input(rows[t.rank])


def _reduce_scatter_pair(t: Trial) -> tuple[Tensor, Tensor]:
    own, total = t.terms((t.size, *t.shape()))
    return t.output(part(total, t.rank)), t.input(_joined_or_stacked(t, own))


def _for_ops_of(families: Collection[str], *more: Operation) -> tuple[Operation, ...]:
    """In this file's order. No op can enter the table without its function here."""
    found = [globals()[name] for name, op in OPS.items() if op.family in families]
    return tuple(sorted([*found, *more], key=lambda each: each.__code__.co_firstlineno))


_REDUCING = {"all_reduce", "reduce", "reduce_scatter"}
REDUCTIONS = _for_ops_of(_REDUCING, inference_all_reduce)
MOVES = _for_ops_of({*FAMILIES} - _REDUCING - {"barrier", "p2p"}, all_to_all_uneven)
COLLECTIVES = REDUCTIONS + MOVES
TRANSFERS: tuple[Operation, ...] = (send_recv, batch_isend_irecv)
IN_PLACE: tuple[Operation, ...] = (
    all_gather_in_place,
    reduce_scatter_in_place,
    all_to_all_in_place,
)
