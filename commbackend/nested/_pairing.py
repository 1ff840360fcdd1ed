"""Pairs the ranks' leaves by path, or raises on all of them. A digest first, details if needed."""

import reprlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.dense import is_freed
from ._peers import Peers
from ._tree import PLAIN_TENSORS, Path, Tree, show_path

Shape = tuple[int, ...]
_QUANTIZED = frozenset({torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4})
_WIDEST_ELEMENT = torch.complex128.itemsize


class Rule(NamedTuple):
    """What a collective asks of the leaves at one path, beyond one dtype."""

    #: The part of a shape that must be equal.
    common: Callable[[Shape], Hashable] = lambda shape: shape
    #: Whether `torch.tensor([])`, which says nothing of dtype or width, fits any leaf.
    allows_blank: bool = False
    #: Whether the leaves will be written to.
    in_place: bool = False


class _Leaf(NamedTuple):
    dtype: torch.dtype
    shape: Shape
    wire: str


# What a report says of a path: a tensor's facts, or words for a container or an unusable leaf.
_Entry = _Leaf | str


class Pairing:
    """This rank's tensors in an order that all ranks share, with every rank's shapes."""

    tensors: list[Tensor]
    #: By rank, then by leaf.
    shapes: list[list[Shape]]

    def __init__(self, peers: Peers, arguments: str, data: Any, rule: Rule) -> None:
        self._peers, self._rule = peers, rule
        self._order: list[int] | None = None
        failure, facts = None, None
        try:
            self._tree = Tree(data)
            facts = self._inspect()
        except Exception as error:
            failure = error
        if not peers.alike(facts and (arguments, facts)):
            self._pair_by_path(
                peers.compare(arguments, failure, failure is None and self._report())
            )

    def rebuild(self, results: Sequence[Any]) -> Any:
        """The caller's structure, around a result for each of `tensors`."""
        return self._tree.rebuild(
            results if self._order is None else [results[index] for index in self._order]
        )

    def _inspect(self) -> object:
        """Facts that are equal where leaves pair up by position, or None if a leaf is unusable."""
        leaves = self._tree.leaves
        if not _all_ordinary(leaves, self._rule.in_place):
            if any(flaw(leaf, self._rule.in_place) for leaf in leaves):
                return None
            leaves = [plain(leaf) for leaf in leaves]
        shapes: list[Shape] = [leaf.shape for leaf in leaves]
        self.tensors, self.shapes = leaves, [shapes] * self._peers.size
        devices = [leaf.device for leaf in leaves]
        wires = {device: self._peers.wire(device).type for device in set(devices)}
        routes = set(wires.values())
        routing = list(routes) if len(routes) == 1 else [wires[device] for device in devices]
        # Unlike a string's, the hash of integers is the same in every process.
        return self._tree.outline, [leaf.dtype for leaf in leaves], hash(tuple(shapes)), routing

    def _report(self) -> dict[Path, _Entry]:
        leaves = iter(self._tree.leaves)
        return {
            path: f"a {kind}" if kind else self._describe(next(leaves))
            for path, kind in self._tree.walk()
        }

    def _describe(self, leaf: Any) -> _Entry:
        return flaw(leaf, self._rule.in_place) or _Leaf(
            leaf.dtype, tuple(leaf.shape), self._peers.wire(leaf.device).type
        )

    def _pair_by_path(self, reports: list[dict[Path, _Entry]]) -> None:
        peers = self._peers
        columns: dict[Path, list[_Leaf]] = {}
        for path in dict.fromkeys(path for report in reports for path in report):
            entries = [report.get(path, "nothing") for report in reports]
            if entries.count(entries[0]) < len(entries):
                entries = self._reconcile(path, entries)
            if isinstance(entries[0], _Leaf):
                columns[path] = entries  # type: ignore[assignment]
        own_paths = self._tree.paths()
        for path, leaf in zip(own_paths, self._tree.leaves, strict=True):
            if path not in columns:
                text = f"{show_path(path)} is {flaw(leaf, self._rule.in_place)}"
                raise TypeError(f"{peers.name} takes dense tensors, but on every rank {text}")
        own = dict(zip(own_paths, self.tensors, strict=True))
        self.tensors = [self._fit(own[path], row[peers.rank]) for path, row in columns.items()]
        self.shapes = [[row[rank].shape for row in columns.values()] for rank in range(peers.size)]
        places = {path: place for place, path in enumerate(columns)}
        self._order = [places[path] for path in own_paths]

    def _reconcile(self, path: Path, entries: list[_Entry]) -> list[_Entry]:
        """Entries that differ only as the rule allows, with the blanks filled in."""
        leaves = [entry for entry in entries if isinstance(entry, _Leaf)]
        if len(leaves) == len(entries):
            if self._rule.allows_blank:
                model = next((leaf for leaf in leaves if leaf.shape != (0,)), leaves[0])
                blank = model._replace(shape=(0, *model.shape[1:]))
                leaves = [blank if leaf.shape == (0,) else leaf for leaf in leaves]
            if len({(x.dtype, self._rule.common(x.shape), x.wire) for x in leaves}) == 1:
                return list(leaves)
        subject = f"the ranks differ at {show_path(path)}"
        raise self._peers.mismatch(subject, [_show(entry) for entry in entries])

    def _fit(self, tensor: Tensor, agreed: _Leaf) -> Tensor:
        if tensor.shape != (0,) or self._describe(tensor) == agreed:
            return tensor
        same_wire = self._peers.wire(tensor.device).type == agreed.wire
        device = tensor.device if same_wire else self._peers.own_device(agreed.wire)
        return torch.empty(agreed.shape, dtype=agreed.dtype, device=device)


def flaw(leaf: Any, in_place: bool = False) -> str | None:
    """What a leaf is, if it is not a tensor that can travel."""
    kind = type(leaf)
    if not isinstance(leaf, Tensor):
        return "None" if leaf is None else f"{reprlib.repr(leaf)}, of type {kind.__name__}"
    if kind not in PLAIN_TENSORS and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return f"a {kind.__name__}, which has no memory of its own; unwrap it"
    if leaf.layout is not torch.strided or leaf.is_nested or leaf.is_quantized:
        return "a sparse, nested or quantized tensor"
    if leaf.is_meta or is_freed(leaf):
        return "a tensor without memory"
    if in_place and not leaf.is_contiguous():
        steps = zip(leaf.shape, leaf.stride(), strict=True)
        if any(size > 1 and not step for size, step in steps):
            return "an expanded tensor, which cannot be written to"
    return None


def plain(tensor: Tensor) -> Tensor:
    return tensor if type(tensor) in PLAIN_TENSORS else tensor.as_subclass(Tensor)


def _all_ordinary(leaves: list[Any], in_place: bool) -> bool:
    """A quick sign that no leaf has a `flaw`. False proves nothing."""
    try:
        return (
            PLAIN_TENSORS.issuperset(map(type, leaves))
            and min(map(Tensor.data_ptr, leaves), default=1)
            > _WIDEST_ELEMENT * max(map(Tensor.storage_offset, leaves), default=0)
            and _QUANTIZED.isdisjoint([leaf.dtype for leaf in leaves])
            and not any([leaf.is_nested for leaf in leaves])  # noqa: C419
            and (not in_place or all(map(Tensor.is_contiguous, leaves)))
        )
    except RuntimeError:  # a sparse tensor has no data_ptr
        return False


def _show(entry: _Entry) -> str:
    if isinstance(entry, str):
        return entry
    place = "" if entry.wire == "cpu" else f" on {entry.wire}"
    return f"{str(entry.dtype).removeprefix('torch.')} of shape {entry.shape}{place}"
