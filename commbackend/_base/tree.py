"""The one traversal: takes nested containers apart into leaves, and builds like ones again.

torch's pytree matches exact types, so it takes a BatchEncoding or a dataclass for a leaf.
"""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .containers import refill
from .dense import PLAIN_TENSORS

MAX_DEPTH = 100
_COMMON_LEAVES = PLAIN_TENSORS | {int, float, bool, str, type(None)}

Path = tuple[Hashable, ...]


@dataclasses.dataclass
class Skipped:
    """The leaf that stands for whatever is under a skipped key."""

    value: Any


class _Node(NamedTuple):
    container: Any
    keys: Sequence[Hashable]
    #: The children that are containers themselves, by position.
    branches: "dict[int, _Node]"


class Tree:
    """`data`'s leaves, in order. `is_leaf` can claim a container as one."""

    def __init__(
        self,
        data: Any,
        is_leaf: Callable[[Any], bool] | None = None,
        skip_keys: Collection[Hashable] = (),
    ) -> None:
        self.leaves: list[Any] = []
        #: Equal for two trees whose leaves have the same paths, in the same order.
        self.outline: list[object] = []
        self._is_leaf, self._skip_keys = is_leaf, skip_keys
        self._root = self._visit(data, (), set())

    def rebuild(self, leaves: Iterable[Any]) -> Any:
        """New containers of the same types, around these leaves."""
        remaining = iter(leaves)
        return _rebuild(self._root, remaining) if self._root else next(remaining)

    def map(self, function: Callable[[Any], Any]) -> Any:
        return self.rebuild([function(leaf) for leaf in self.leaves])

    def walk(self) -> Iterator[tuple[Path, str | None]]:
        """Every path, parents first, with the kind of its container, or None for a leaf."""
        return _walk(self._root, ())

    def paths(self) -> list[Path]:
        return [path for path, kind in self.walk() if kind is None]

    def _visit(self, value: Any, path: Path, ancestors: set[int]) -> _Node | None:
        parts = None if type(value) in _COMMON_LEAVES else _take_apart(value)
        if parts is None or (self._is_leaf and self._is_leaf(value)):
            self.leaves.append(value)
            return None
        if id(value) in ancestors:
            raise ValueError(f"the structure is cyclic: {show_path(path)} contains itself")
        if len(path) == MAX_DEPTH:
            where = show_path(path[:4])
            raise ValueError(f"the structure is more than {MAX_DEPTH} levels deep, under {where}")
        keys, children = parts
        if self._skip_keys and not isinstance(keys, range):
            skip = self._skip_keys
            children = [Skipped(c) if k in skip else c for k, c in zip(keys, children, strict=True)]
        self.outline.append((len(path), len(self.leaves), path[-1:], _kind(value), keys))
        node = _Node(value, keys, {})
        if _COMMON_LEAVES.issuperset(map(type, children)):
            self.leaves += children
            return node
        ancestors.add(id(value))
        for position, child in enumerate(children):
            if branch := self._visit(child, (*path, keys[position]), ancestors):
                node.branches[position] = branch
        ancestors.remove(id(value))
        return node


def show_path(path: Path) -> str:
    return "data" + "".join(f"[{key!r}]" for key in path)


def _take_apart(value: Any) -> tuple[Sequence[Hashable], Sequence[Any]] | None:
    if isinstance(value, Mapping):  # first: a ModelOutput is a dataclass too
        return list(value.keys()), list(value.values())
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        return getattr(value, "_fields", None) or range(len(value)), value
    if dataclasses.is_dataclass(value) and not isinstance(value, type | Skipped):
        names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        return names, [getattr(value, name) for name in names]
    return None


def _kind(container: Any) -> str:
    return "mapping" if isinstance(container, Mapping) else type(container).__name__


def _walk(node: _Node | None, path: Path) -> Iterator[tuple[Path, str | None]]:
    yield path, _kind(node.container) if node else None
    if node:
        for position, key in enumerate(node.keys):
            if position in node.branches:
                yield from _walk(node.branches[position], (*path, key))
            else:
                yield (*path, key), None


def _rebuild(node: _Node, leaves: Iterator[Any]) -> Any:
    old, keys, branches = node
    if branches:
        children = [
            _rebuild(branches[position], leaves) if position in branches else next(leaves)
            for position in range(len(keys))
        ]
    else:
        children = list(itertools.islice(leaves, len(keys)))
    return refill(old, keys, children)
