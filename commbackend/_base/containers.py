"""Builds a container of a user's type with new items, whatever its constructor takes."""

import contextlib
import copy
from collections import OrderedDict, UserDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any


def refill(old: Any, keys: Sequence[Hashable], children: list[Any]) -> Any:
    """`old` is a mapping, a list, a tuple or a dataclass, and stays as it is."""
    if isinstance(old, Mapping):
        return _like_mapping(old, dict(zip(keys, children, strict=True)))
    if isinstance(old, tuple):
        return _like_tuple(old, children)
    # A copy keeps the other attributes, and needs no knowledge of the constructor.
    new = copy.copy(old)
    if isinstance(old, list):
        new[:] = children
    else:
        for name, child in zip(keys, children, strict=True):
            object.__setattr__(new, str(name), child)  # it may be frozen
    return new


def _like_tuple(old: tuple[Any, ...], children: list[Any]) -> Any:
    kind = type(old)
    try:
        new = tuple.__new__(kind, children)
    except TypeError:  # one of torch's return types
        return kind(children)
    if attributes := getattr(old, "__dict__", None):
        vars(new).update(attributes)
    return new


def _like_mapping(old: Mapping[Any, Any], items: dict[Any, Any]) -> Any:
    kind: Any = type(old)
    if kind is dict:
        return items
    ways: list[Callable[[], Any]] = [
        lambda: kind(items),
        lambda: kind(**items),
        lambda: _by_replacing_inner_dict(old, items),
    ]
    if isinstance(old, dict):
        ways.insert(0, lambda: _without_constructor(old, items))
    # A copy keeps a default_factory, a state dict's _metadata and a tokenizer's encodings. Only
    # these two promise that it does not share its items with the original.
    if isinstance(old, dict | UserDict) and getattr(old, "__dict__", None) is not old:
        ways.insert(0, lambda: _by_assignment(old, items))
    for way in ways:
        with contextlib.suppress(Exception):  # mappings refuse in many ways
            if _kept_items(new := way(), items, old):
                return new
    raise TypeError(f"cannot build a {kind.__name__} around other items; pass a dict")


def _by_assignment(old: Any, items: dict[Any, Any]) -> Any:
    if (new := copy.copy(old)) is old:
        raise TypeError("it is its own copy")
    for key, value in items.items():
        new[key] = value
    return _sync_attributes(new, old, items)


def _without_constructor(old: dict[Any, Any], items: dict[Any, Any]) -> Any:
    base: Any = OrderedDict if isinstance(old, OrderedDict) else dict
    new = base.__new__(type(old))
    for key, value in items.items():
        base.__setitem__(new, key, value)
    if (attributes := getattr(old, "__dict__", None)) is old:
        object.__setattr__(new, "__dict__", new)
    elif attributes:
        vars(new).update(attributes)
    return _sync_attributes(new, old, items)


def _by_replacing_inner_dict(old: Mapping[Any, Any], items: dict[Any, Any]) -> Any:
    new = object.__new__(type(old))
    for name, value in vars(old).items():
        is_store = isinstance(value, dict) and value.keys() == items.keys()
        vars(new)[name] = _like_mapping(value, items) if is_store else value
    return _sync_attributes(new, old, items)


def _sync_attributes(new: Any, old: Mapping[Any, Any], items: dict[Any, Any]) -> Any:
    """Updates the attributes that mirror an item, as a ModelOutput's do."""
    attributes = getattr(new, "__dict__", {})
    for key in attributes.keys() & items.keys():
        if attributes[key] is old[key]:
            attributes[key] = new[key]
    return new


def _kept_items(new: Any, items: dict[Any, Any], old: Mapping[Any, Any]) -> bool:
    """Whether the rebuild worked. `new` may wrap a value, but not lose it or keep the old one."""
    return (
        type(new) is type(old)
        and len(new) == len(items)
        and all(new[key] is value or new[key] is not old[key] for key, value in items.items())
    )
