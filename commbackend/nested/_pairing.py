"""Pairs the ranks' leaves by path, or raises on all of them. They first compare just a hash."""

import reprlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.arithmetic import dtype_name
from .._base.buffers import as_tensor, like
from .._base.dense import PLAIN_TENSORS, is_freed, without_subclass
from .._base.tree import Path, Tree, show_path
from ._leaves import is_column, is_tensor_like
from ._peers import Peers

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
    #: Which lists are one leaf, whose length can differ between the ranks.
    is_column: Callable[[Any], bool] = is_column


class _Leaf(NamedTuple):
    dtype: torch.dtype
    shape: Shape
    wire: str


class _Other(NamedTuple):
    """A leaf that does not travel as a tensor. It pairs with any other such."""

    text: str


torch.serialization.add_safe_globals([_Leaf, _Other])  # so that `weights_only` loads a report

# What a report says of a path: a leaf's facts, or words for a container or an unusable leaf.
_Entry = _Leaf | _Other | str


class Pairing:
    """This rank's tensors in an order that all ranks share, with every rank's shapes."""

    tensors: list[Tensor]
    #: By rank, then by leaf.
    shapes: list[list[Shape]]
    #: The leaves that are neither tensors nor arrays. Every rank has them at the same paths.
    others: dict[Path, Any]

    def __init__(self, peers: Peers, arguments: str, data: Any, rule: Rule) -> None:
        self._peers, self._rule, self.others = peers, rule, {}
        self._order: list[int] | None = None
        #: By leaf, unless all are ordinary tensors: a tensor, what is wrong with it, or None.
        self._views: list[Tensor | str | None] | None = None
        failure, facts = None, None
        try:
            self._tree = Tree(data, rule.is_column)
            facts = self._inspect()
        except Exception as error:
            failure = error
        if not peers.all_agree(facts and (arguments, facts)):
            self._pair_by_path(
                peers.compare(arguments, failure, failure is None and self._report())
            )

    def share_others(self, is_sent: Callable[[Any], bool]) -> dict[Path, list[Any]]:
        """Every rank's leaf at each path of `others` at which all of them send theirs."""
        if not self.others:
            return {}
        sent = self._peers.share({path: x for path, x in self.others.items() if is_sent(x)})
        paths = (path for path in sent[0] if all(path in of_rank for of_rank in sent))
        return {path: [of_rank[path] for of_rank in sent] for path in paths}

    def rebuild(self, results: Sequence[Any], others: Mapping[Path, Any] = {}) -> Any:
        """The caller's structure, around a result for each of `tensors`, and for some `others`."""
        tree = self._tree
        results = results if self._order is None else [results[index] for index in self._order]
        if self._views is None:
            return tree.rebuild(results)
        remaining = iter(results)
        return tree.rebuild(
            others.get(path, leaf) if view is None else _restore(leaf, view, next(remaining))
            for path, leaf, view in zip(tree.paths(), tree.leaves, self._views, strict=True)
        )

    def _inspect(self) -> object:
        """Facts that are equal where leaves pair up by position, or None if a leaf is unusable."""
        leaves, kinds = self._tree.leaves, None
        if not _all_ordinary(leaves, self._rule.in_place):
            self._views = views = [_view(leaf, self._rule.in_place) for leaf in leaves]
            if any(isinstance(view, str) for view in views):
                return None
            kinds = [view is None for view in views]
            rows = zip(self._tree.paths(), leaves, kinds, strict=True)
            self.others = {path: leaf for path, leaf, is_other in rows if is_other}
            leaves = [view for view in views if view is not None]
        shapes: list[Shape] = [leaf.shape for leaf in leaves]
        self.tensors, self.shapes = leaves, [shapes] * self._peers.size
        devices = [leaf.device for leaf in leaves]
        wires = {device: self._peers.wire(device).type for device in set(devices)}
        routes = set(wires.values())
        routing = list(routes) if len(routes) == 1 else [wires[device] for device in devices]
        dtypes = [leaf.dtype for leaf in leaves]
        # Unlike a string's, the hash of integers is the same in every process.
        return self._tree.outline, self.others and kinds, dtypes, hash(tuple(shapes)), routing

    def _report(self) -> dict[Path, _Entry]:
        leaves = self._tree.leaves
        entries = map(self._describe, leaves, self._views or leaves)
        return {path: f"a {kind}" if kind else next(entries) for path, kind in self._tree.walk()}

    def _describe(self, leaf: Any, view: Tensor | str | None) -> _Entry:
        if isinstance(view, Tensor):
            return _Leaf(view.dtype, tuple(view.shape), self._peers.wire(view.device).type)
        return view or _Other(show_leaf(leaf))

    def _pair_by_path(self, reports: list[dict[Path, _Entry]]) -> None:
        peers = self._peers
        columns: dict[Path, list[_Leaf]] = {}
        for path in dict.fromkeys(path for report in reports for path in report):
            entries = [report.get(path, "nothing") for report in reports]
            if all(isinstance(entry, _Other) for entry in entries):
                continue
            if entries.count(entries[0]) < len(entries):
                entries = self._reconcile(path, entries)
            if isinstance(entries[0], _Leaf):
                columns[path] = entries  # type: ignore[assignment]
        own: dict[Path, Tensor] = {}
        for path, view in zip(self._tree.paths(), self._views or self._tree.leaves, strict=True):
            if isinstance(view, str):
                text = f"{show_path(path)} is {view}"
                raise TypeError(f"{peers.name} takes dense tensors, but on every rank {text}")
            if view is not None:
                own[path] = view
        self.tensors = [self._fit(own[path], row[peers.rank]) for path, row in columns.items()]
        self.shapes = [[row[rank].shape for row in columns.values()] for rank in range(peers.size)]
        places = {path: place for place, path in enumerate(columns)}
        self._order = [places[path] for path in own]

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
        if tensor.shape != (0,) or self._describe(tensor, tensor) == agreed:
            return tensor
        same_wire = self._peers.wire(tensor.device).type == agreed.wire
        device = tensor.device if same_wire else self._peers.own_device(agreed.wire)
        return torch.empty(agreed.shape, dtype=agreed.dtype, device=device)


def _view(leaf: Any, in_place: bool) -> Tensor | str | None:
    if not is_tensor_like(leaf):
        return None
    try:
        tensor = leaf if isinstance(leaf, Tensor) else as_tensor(leaf, in_place)
    except (TypeError, ValueError) as error:
        return str(error)
    return why_unsendable(tensor, in_place) or without_subclass(tensor)


def _restore(leaf: Any, view: object, result: Any) -> Any:
    """A result, or a list of them, in the leaf's own type."""
    if isinstance(leaf, Tensor):
        return result
    if isinstance(result, list):
        return [like(leaf, each) for each in result]
    return leaf if result is view else like(leaf, result)


def show_leaf(leaf: Any) -> str:
    return "None" if leaf is None else f"{reprlib.repr(leaf)}, of type {type(leaf).__name__}"


def why_unsendable(leaf: Tensor, in_place: bool = False) -> str | None:
    """For an error message, what kind of tensor this is. None if it can be sent."""
    kind = type(leaf)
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


def _all_ordinary(leaves: list[Any], in_place: bool) -> bool:
    """A quick test that all are tensors that can be sent. If False, each must be checked."""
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
    if not isinstance(entry, _Leaf):
        return entry if isinstance(entry, str) else entry.text
    place = "" if entry.wire == "cpu" else f" on {entry.wire}"
    return f"{dtype_name(entry.dtype)} of shape {entry.shape}{place}"
