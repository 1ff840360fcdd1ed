"""Groups made from other groups."""

import contextlib
import dataclasses
import hashlib
import inspect
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.distributed import PrefixStore, Store

from ._backend import Backend
from ._checks import Checks
from ._dispatch import Dispatcher
from ._meeting import outstay
from ._objects import ObjectCollectives
from ._primitives import Transfer
from ._selection import build, check_spec, choosing_store
from ._values import Timeout, parse_duration
from ._work import Work, finished


def new_group(
    parent: Backend,
    ranks: Sequence[int] | None,
    timeout: Timeout | None,
    spec: str | None,
    name: str | None,
    sort_ranks: bool,
) -> Backend:
    if isinstance(parent, NonMember):
        raise ValueError(f"new_group: this rank is not in group {parent.group_name!r}")
    members = _check_members(parent, parent.ranks if ranks is None else ranks, sort_ranks)
    spec_timeout = check_spec(spec).get("timeout") if spec else None
    seconds = parse_duration(timeout) if timeout is not None else spec_timeout or parent.timeout
    origin = dataclasses.replace(
        parent._origin, ranks=members, name=name or _default_name(members), parent=parent
    )
    store, me = _store_for(parent, members), parent.ranks[parent.rank]
    if me in members:
        return build(spec or origin.spec, store, members.index(me), seconds, origin)
    if me == 0:
        outstay(choosing_store(store), seconds)
    return NonMember(store, -1, -1, seconds, _origin=origin)


def new_inner(owner: Backend, spec: str, group_ranks: Sequence[int], role: str) -> Backend:
    members = tuple(owner.ranks[rank] for rank in group_ranks)
    # It has no parent: its owner is still connecting.
    origin = dataclasses.replace(owner._origin, ranks=members, parent=None, inner=True, settings={})
    store = PrefixStore(role, _store_for(owner, members))
    return build(spec, store, list(group_ranks).index(owner.rank), owner.timeout, origin)


def _check_members(parent: Backend, ranks: Any, sort_ranks: bool) -> tuple[int, ...]:
    check = Checks(parent, "new_group")
    members = [check.peer("rank", rank, None) for rank in ranks]
    if not members or len(set(members)) < len(members):
        raise ValueError(check.problem(f"ranks must be distinct and at least one, not {ranks}"))
    global_ranks = [parent.ranks[member] for member in members]
    return tuple(sorted(global_ranks) if sort_ranks else global_ranks)


def _store_for(parent: Backend, members: tuple[int, ...]) -> Store:
    """Numbered per set of members, so that the other ranks need not keep count."""
    parent._subgroup_counts[members] += 1
    digest = hashlib.sha256(repr(members).encode()).hexdigest()[:16]
    return PrefixStore(f"{digest}.{parent._subgroup_counts[members]}", parent.store)


def _default_name(members: tuple[int, ...]) -> str:
    return str(list(members)) if len(members) <= 8 else f"[{members[0]}, ..., {members[-1]}]"


class NonMember(Backend):
    """A group as a rank outside it sees it. As in torch, its rank is -1 and calls do nothing."""

    def _connect(self) -> None:
        assert self.parent
        self._dispatcher = Dispatcher(self, self.parent._dispatcher.session)

    def do_connect(self) -> None:
        """There is nobody to meet."""

    def do_isend(self, tensor: Tensor, dst: int, tag: int) -> Transfer:
        raise AssertionError("unreachable: every operation sits out")

    def do_irecv(self, tensor: Tensor, src: int | None, tag: int) -> Transfer:
        raise AssertionError("unreachable: every operation sits out")

    def abort(self) -> None:
        """The members' group is not this rank's to end."""

    def shrink(self, timeout: Timeout | None = None) -> Backend:
        return self

    def symmetric_empty(self, shape: Any, dtype: Any = None, device: Any = None) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=device)

    def coalescing_manager(self, async_ops: bool = False) -> AbstractContextManager[Work]:
        return contextlib.nullcontext(finished("the coalescing block", []))


def operation_names() -> Iterator[str]:
    """The methods of `Backend` that communicate."""
    for cls in (Backend, ObjectCollectives):
        for name, member in vars(cls).items():
            builds = name in ("coalescing_manager", "shrink", "symmetric_empty")
            if inspect.isfunction(member) and not builds and not name.startswith(("_", "new_")):
                yield name


def _sit_out(name: str) -> Any:
    def operation(self: NonMember, *args: Any, **kwargs: Any) -> Any:
        warnings.warn(f"{name} does nothing: this rank is not in {self.group_name}", stacklevel=2)
        return {"recv": -1, "batch_isend_irecv": []}.get(name)

    return operation


for _name in operation_names():
    setattr(NonMember, _name, _sit_out(_name))
