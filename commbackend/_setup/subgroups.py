"""Groups made from other groups."""

import contextlib
import dataclasses
import hashlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.distributed import PrefixStore, Store

from .._base.errors import CommError
from .._base.values import Timeout, parse_duration
from .._group.backend import OPERATIONS, Backend
from .._group.bootstrap import wait_for_meetings_end
from .._group.liveness import LivenessProbe
from .._group.state import GroupState, state_of, states_in
from .._network.options import NETWORK_OPTIONS
from .._ops.transport import Transfer
from .._runtime.session import Session, current, process
from .._runtime.work import Work, finished
from .selection import build, check_spec, choosing_store


def new_group(
    parent: Backend,
    ranks: Sequence[int] | None,
    timeout: Timeout | None,
    spec: str | None,
    name: str | None,
    sort_ranks: bool,
    device_options: Mapping[str, Any] | None = None,
) -> Backend:
    if isinstance(parent, NonMember):
        raise ValueError(f"new_group: this rank is not in group {parent.group_name!r}")
    members = _check_members(parent, parent.ranks if ranks is None else ranks, sort_ranks)
    spec_timeout = check_spec(spec).get("timeout") if spec else None
    seconds = parse_duration(timeout) if timeout is not None else spec_timeout or parent.timeout
    origin = dataclasses.replace(
        state_of(parent).origin,
        ranks=members,
        name=name or _default_name(members),
        parent=parent,
        device_options=device_options or {},
        liveness=state_of(parent).origin.liveness.asking(state_of(parent)),
    )
    store, me = _store_for(parent, members), parent.ranks[parent.rank]
    if me in members:
        return build(spec or origin.spec, store, members.index(me), seconds, origin)
    if me == 0 and not state_of(parent).origin.is_alone:
        wait_for_meetings_end(choosing_store(store), seconds, members, origin.liveness)
    return NonMember(store, -1, -1, seconds, _origin=origin)


def new_inner(owner: Backend, spec: str, group_ranks: Sequence[int], role: str) -> Backend:
    members = tuple(owner.ranks[rank] for rank in group_ranks)
    # It has no parent: its owner is still connecting.
    origin = state_of(owner).origin
    settings = {key: value for key, value in origin.settings.items() if key in NETWORK_OPTIONS}
    origin = dataclasses.replace(origin, ranks=members, parent=None, inner=True, settings=settings)
    store = PrefixStore(role, _store_for(owner, members))
    return build(spec, store, list(group_ranks).index(owner.rank), owner.timeout, origin)


def without_ranks(group: Backend, group_ranks: Sequence[int]) -> Backend:
    """A shrink for torch, which tells the survivors who they are and ends its own groups."""
    survivors = [member for rank, member in enumerate(group.ranks) if rank not in group_ranks]
    state = state_of(group)
    was_world = state.session.world is group
    retire(state, "shrink", GroupState.destroy)
    return successor(state, PrefixStore("shrink", group.store), survivors, was_world)


def retire(state: GroupState, reason: str, end: Callable[[GroupState], None]) -> None:
    """Ends a group that is being replaced, and with a world all the groups made from it."""
    # Async calls that still wait for a lost rank must end now, not when they time out.
    state.health.fail(CommError(f"group {state.group.group_name!r} has been replaced by {reason}"))
    for other in states_in(state.session) if state.session.world is state.group else []:
        other.health.fail(CommError(f"the world has been replaced by {reason}"))
    end(state)


def successor(old: GroupState, store: Store, survivors: Sequence[int], is_world: bool) -> Backend:
    """What replaces a retired group: one of these global ranks, this one among them."""
    group, origin = old.group, old.origin
    rank = survivors.index(group.ranks[group.rank])
    if not is_world:
        origin = dataclasses.replace(origin, ranks=tuple(survivors))
        return build(origin.spec, store, rank, group.timeout, origin)
    processes = dict(enumerate(map(origin.liveness.processes.get, survivors)))
    origin = dataclasses.replace(origin, ranks=tuple(processes), liveness=LivenessProbe(processes))
    if old.session is not process:  # the ranks are threads
        current.session = Session()
    world = build(origin.spec, store, rank, group.timeout, origin)
    current.session.set_world(world)
    return world


def _check_members(parent: Backend, ranks: Any, sort_ranks: bool) -> tuple[int, ...]:
    check = state_of(parent).checks["new_group"]
    members = [check.peer("rank", rank, None) for rank in ranks]
    if not members or len(set(members)) < len(members):
        raise ValueError(check.problem(f"ranks must be distinct and at least one, not {ranks}"))
    global_ranks = [parent.ranks[member] for member in members]
    return tuple(sorted(global_ranks) if sort_ranks else global_ranks)


def _store_for(parent: Backend, members: tuple[int, ...]) -> Store:
    """Numbered per set of members, so that the other ranks need not keep count."""
    counts = state_of(parent).subgroup_counts
    counts[members] += 1
    digest = hashlib.sha256(repr(members).encode()).hexdigest()[:16]
    return PrefixStore(f"{digest}.{counts[members]}", parent.store)


def _default_name(members: tuple[int, ...]) -> str:
    return str(list(members)) if len(members) <= 8 else f"[{members[0]}, ..., {members[-1]}]"


class NonMember(Backend):
    """A group as a rank outside it sees it. As in torch, its rank is -1 and calls do nothing."""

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


def _sit_out(name: str) -> Any:
    def operation(self: NonMember, *args: Any, **kwargs: Any) -> Any:
        warnings.warn(f"{name} does nothing: this rank is not in {self.group_name}", stacklevel=2)
        if name in ("batch_isend_irecv", "all_gather_uneven"):
            return []
        return -1 if name.startswith("recv") else None

    return operation


for _name in OPERATIONS:
    setattr(NonMember, _name, _sit_out(_name))
