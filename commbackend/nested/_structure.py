"""Tools for nested data that do not communicate."""

import dataclasses
import functools
from collections import UserDict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, ParamSpec

import torch
from torch import Tensor

from .._base.buffers import as_tensor, is_array, like
from .._base.tree import Path, Skipped, Tree, show_path
from ._leaves import is_column, is_empty, is_tensor_like, join_columns

P = ParamSpec("P")


@dataclasses.dataclass(frozen=True)
class TensorInformation:
    """What `get_data_structure` leaves of a tensor."""

    shape: torch.Size
    dtype: torch.dtype


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Tensor)


def _as_tensor(leaf: Any) -> Tensor:
    return leaf if isinstance(leaf, Tensor) else as_tensor(leaf)


def recursively_apply(
    func: Callable[..., Any],
    data: Any,
    *args: Any,
    test_type: Callable[[Any], bool] = _is_tensor,
    error_on_other_type: bool = False,
    **kwargs: Any,
) -> Any:
    """`data` with `func(leaf, *args, **kwargs)` for each leaf that passes `test_type`.

    A dataclass that passes is a leaf; other dataclasses are containers.
    """
    tree = Tree(data, lambda x: not isinstance(x, Mapping | list | tuple) and test_type(x))
    results = []
    for index, leaf in enumerate(tree.leaves):
        if test_type(leaf):
            leaf = func(leaf, *args, **kwargs)
        elif error_on_other_type:
            where, name = show_path(tree.paths()[index]), getattr(func, "__name__", func)
            raise TypeError(f"{where} is of type {type(leaf).__name__}, which {name} does not take")
        results.append(leaf)
    return tree.rebuild(results)


def send_to_device(
    tensor: Any,
    device: torch.device | str | int,
    non_blocking: bool = False,
    skip_keys: str | Iterable[Hashable] | None = None,
) -> Any:
    """Moves tensors, and whatever else has a `to` method, except under `skip_keys` at any depth."""

    def moves_itself(value: Any) -> bool:
        # Not a BatchEncoding, whose `to` works in place and knows no skip_keys.
        return not isinstance(value, dict | UserDict) and callable(getattr(value, "to", None))

    def move(leaf: Any) -> Any:
        if isinstance(leaf, Skipped):
            return leaf.value
        if not moves_itself(leaf):
            return leaf
        try:
            return leaf.to(device, non_blocking=non_blocking)
        except TypeError:  # not every `to` takes non_blocking
            return leaf.to(device)

    skipped = {skip_keys} if isinstance(skip_keys, str) else set(skip_keys or ())
    return Tree(tensor, moves_itself, skipped).map(move)


def find_device(data: Any) -> torch.device | None:
    """The device of the first tensor, or None if there is none."""
    return next((leaf.device for leaf in Tree(data).leaves if _is_tensor(leaf)), None)


def get_shape(data: Any) -> Any:
    """`data` with each tensor's shape, as a list."""
    return recursively_apply(lambda tensor: list(tensor.shape), data)


def get_data_structure(data: Any) -> Any:
    """`data` with each tensor's shape and dtype, for `initialize_tensors`."""
    return recursively_apply(lambda tensor: TensorInformation(tensor.shape, tensor.dtype), data)


def initialize_tensors(data_structure: Any) -> Any:
    """Uninitialised tensors in place of the descriptions from `get_data_structure`."""
    return recursively_apply(
        lambda info: torch.empty(info.shape, dtype=info.dtype),
        data_structure,
        test_type=lambda leaf: isinstance(leaf, TensorInformation),
    )


def find_batch_size(data: Any) -> int:
    """The length of the first leaf, which must be a tensor or an array."""
    tree = Tree(data)
    if not tree.leaves:
        raise ValueError(f"an empty {type(data).__name__} has no batch size")
    first = tree.leaves[0]
    if (is_sized := _is_tensor(first) or is_array(first)) and first.ndim:
        return int(first.shape[0])
    where = f"the first leaf, {show_path(tree.paths()[0])},"
    if is_sized:
        raise ValueError(f"{where} is a 0-dim tensor, which has no batch size")
    raise TypeError(f"{where} is of type {type(first).__name__}; only a tensor has a batch size")


def ignorant_find_batch_size(data: Any) -> int | None:
    """`find_batch_size`, or None where that raises."""
    try:
        return find_batch_size(data)
    except (TypeError, ValueError):
        return None


def listify(data: Any) -> Any:
    """`data` with each tensor as nested lists of Python numbers."""
    return recursively_apply(lambda tensor: tensor.tolist(), data)


def slice_tensors(
    data: Any, tensor_slice: Any, process_index: int | None = None, num_processes: int | None = None
) -> Any:
    """`data` with `tensor[tensor_slice]` for each tensor. The other arguments are not needed."""
    return recursively_apply(lambda tensor: tensor[tensor_slice], data)


def concatenate(data: Sequence[Any], dim: int = 0) -> Any:
    """Joins the tensors that like structures have at the same path, as `gather` would."""
    trees = [Tree(entry, is_column) for entry in data]
    if not trees:
        raise ValueError("concatenate needs at least one structure")
    first = dict(trees[0].walk())
    for index, tree in enumerate(trees[1:], start=1):
        if (other := dict(tree.walk())) != first:
            path = next(p for p in first | other if first.get(p, "") != other.get(p, ""))
            one, two = (kinds.get(path, "nothing") or "leaf" for kinds in (first, other))
            text = f"at {show_path(path)}, entry 0 has: {one}; entry {index} has: {two}"
            raise ValueError(f"concatenate needs like structures, but {text}")
    by_path = [dict(zip(tree.paths(), tree.leaves, strict=True)) for tree in trees]
    return trees[0].rebuild(
        [_join([leaves[path] for leaves in by_path], dim, path) for path in by_path[0]]
    )


def _join(parts: list[Any], dim: int, path: Path) -> Any:
    if not any(map(is_tensor_like, parts)):
        if len(parts) == 1 or all(part is None for part in parts) or all(map(is_empty, parts)):
            return parts[0]
        return join_columns(parts) if all(map(is_column, parts)) else parts
    for index, part in enumerate(parts):
        if not is_tensor_like(part):
            where = f"{show_path(path)} of entry {index}"
            raise TypeError(f"concatenate takes tensors, but {where} is {type(part).__name__}")
    try:
        return like(parts[0], torch.cat([*map(_as_tensor, parts)], dim))
    except (RuntimeError, IndexError) as error:
        raise type(error)(f"concatenate failed at {show_path(path)}: {error}") from None


def pad_input_tensors(tensor: Any, batch_size: int, num_processes: int, dim: int = 0) -> Any:
    """Repeats each tensor's last entry on `dim` until the batch divides among the processes."""
    if num_processes < 1:
        raise ValueError(f"num_processes must be at least 1, not {num_processes}")
    tree, missing, results = Tree(tensor, is_column), -batch_size % num_processes, []
    for path, leaf in zip(tree.paths(), tree.leaves, strict=True):
        if is_tensor_like(leaf):
            own = _as_tensor(leaf)
            if not -own.dim() <= dim < own.dim() or own.size(dim) != batch_size:
                text = f"{show_path(path)} has shape {tuple(own.shape)}"
                raise ValueError(f"{text}, which is no batch of {batch_size} on dim {dim}")
            repeats = [own.narrow(dim, -1, 1) for _ in range(missing)]
            leaf = like(leaf, torch.cat([own, *repeats], dim))
        elif is_column(leaf) and not is_empty(leaf) and len(leaf) == batch_size:
            leaf = join_columns([leaf, *[leaf[-1:]] * missing])
        results.append(leaf)
    return tree.rebuild(results)


def convert_to_fp32(tensor: Any) -> Any:
    """Converts float16 and bfloat16 tensors to float32, and leaves the rest."""

    def is_half(leaf: Any) -> bool:
        dtype = getattr(leaf, "dtype", None)
        return (dtype is torch.float16 or dtype is torch.bfloat16) and hasattr(leaf, "float")

    return recursively_apply(lambda half: half.float(), tensor, test_type=is_half)


def convert_outputs_to_fp32(model_forward: Callable[P, Any]) -> Callable[P, Any]:
    """Wraps a function so that its results pass through `convert_to_fp32`."""

    @functools.wraps(model_forward, updated=())
    def forward(*args: P.args, **kwargs: P.kwargs) -> Any:
        return convert_to_fp32(model_forward(*args, **kwargs))

    return forward


def copy_structure(data: Any) -> Any:
    """New containers around the same leaves."""
    tree = Tree(data)
    return tree.rebuild(tree.leaves)


def flatten_list(nested_list: Iterable[Any]) -> list[Any]:
    """The entries of lists within lists, in one list. Other containers stay whole."""
    return Tree(list(nested_list), lambda value: not isinstance(value, list)).leaves
