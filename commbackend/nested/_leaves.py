"""The kinds of leaves, beside tensors: arrays, columns, values and other objects."""

import numbers
import sys
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from .._base.buffers import is_array, is_buffer
from .._base.tree import Tree


def is_tensor_like(leaf: Any) -> bool:
    """Whether it travels as a tensor."""
    return isinstance(leaf, Tensor) or (is_buffer(leaf) and not _is_text_array(leaf))


def is_number(leaf: Any) -> bool:
    return isinstance(leaf, numbers.Number) or (_is_numpy_scalar(leaf) and leaf.dtype.kind == "b")


def is_column(value: Any, is_excluded: Callable[[Any], bool] = is_tensor_like) -> bool:
    """Whether it is a batch's rows as Python objects, which is how DataLoader collates text."""
    if type(value) is tuple:
        return all(isinstance(entry, str | bytes) for entry in value)
    if type(value) is not list:
        return _is_text_array(value)
    return not any(map(is_excluded, value)) and not any(map(is_excluded, Tree(value).leaves))


def is_value(leaf: Any) -> bool:
    """Whether it is plain data, unlike a cache or any other object."""
    plain = leaf is None or isinstance(leaf, numbers.Number | str | bytes)
    return plain or _is_numpy_scalar(leaf) or is_column(leaf)


def is_empty(leaf: Any) -> bool:
    """Whether it is a column of nothing but empty containers."""
    return type(leaf) in (list, tuple) and not Tree(leaf).leaves


def join_columns(columns: Sequence[Any]) -> Any:
    if all(map(is_array, columns)):
        return sys.modules["numpy"].concatenate([c if c.ndim else c[None] for c in columns])
    rows = [row for column in columns for row in column]
    return tuple(rows) if all(type(column) is tuple for column in columns) else rows


def _is_text_array(leaf: Any) -> bool:
    """Whether it is a NumPy array of strings, objects or dates, for which torch has no dtype."""
    return is_array(leaf) and leaf.dtype.kind in "OSUTMm"


def _is_numpy_scalar(leaf: Any) -> bool:
    return isinstance(leaf, getattr(sys.modules.get("numpy"), "generic", ()))
