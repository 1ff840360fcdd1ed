"""Makes sharded parameters whole for a while."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .._api.world import GroupLike
from .._base import torch_internals as internals
from ._broadcasting import broadcast
from ._peers import Peers, warn_if_outside

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


class GatheredParameter(Tensor):
    """The class of a DTensor while it is whole. It behaves as a plain tensor."""

    __slots__ = ["_local_tensor", "_spec"]  # DTensor's, or `__class__` could not be assigned
    __torch_function__ = internals.no_torch_function


@contextlib.contextmanager
def gathered_parameters(
    params: torch.nn.Module | Tensor | Iterable[Tensor],
    modifier_rank: int | None = None,
    enabled: bool = True,
    *,
    group: GroupLike = None,
) -> Iterator[None]:
    """A block in which the DTensors among `params` are whole, plain tensors.

    When it ends, rank `modifier_rank`'s values go back to the shards; without one, changes are
    dropped. Every rank of `group` passes the same parameters.
    """
    sharded = _sharded(params, modifier_rank) if enabled else []
    if not sharded or warn_if_outside("gathered_parameters", group):
        yield
        return
    peers, arguments = Peers("gathered_parameters", group), f"modifier_rank={modifier_rank}"
    if modifier_rank is not None:
        peers.root("modifier_rank", modifier_rank)
    _check_same_parameters(peers, arguments, sharded)
    with torch.no_grad():
        wholes = [_whole(param) for param in sharded]
    try:
        with contextlib.ExitStack() as stack:
            for param, whole in zip(sharded, wholes, strict=True):
                stack.enter_context(_standing_in(param, whole))
            yield
            wholes = [param.data for param in sharded]  # the body may have assigned `.data`
    except Exception as error:
        if modifier_rank is not None:  # the others must not wait for the write-back
            peers.all_agree(None)
            peers.compare(arguments, error)
        raise
    if modifier_rank is not None:
        peers.together(arguments, lambda: _check_unchanged(sharded, wholes))
        broadcast(wholes, modifier_rank, group=group)
        _write_back(sharded, wholes)


def _sharded(
    params: torch.nn.Module | Tensor | Iterable[Tensor], modifier_rank: int | None
) -> "list[DTensor]":
    # Imported late: they take a second to load.
    from torch.distributed.fsdp import FSDPModule
    from torch.distributed.tensor import DTensor

    if isinstance(params, torch.nn.Module):
        for module in params.modules():
            if isinstance(module, FSDPModule):
                module.reshard()  # after a forward it can hold copies, whose changes would be lost
        params = params.parameters()
    distinct = {id(p): p for p in ([params] if isinstance(params, Tensor) else params)}.values()
    for param in distinct:
        if not isinstance(param, Tensor):
            raise TypeError(f"gathered_parameters takes parameters, not {type(param).__name__}")
        if isinstance(param, GatheredParameter) and modifier_rank is not None:
            raise ValueError("a parameter is gathered already; give the outer block modifier_rank")
    return [param for param in distinct if isinstance(param, DTensor)]


def _check_same_parameters(peers: Peers, arguments: str, params: "list[DTensor]") -> None:
    own = [f"{p.dtype} of shape {tuple(p.shape)}, placed {p.placements}" for p in params]
    if not peers.all_agree((arguments, own)):
        lists = peers.compare(arguments, None, own)
        for index in range(max(map(len, lists))):
            values = [listed[index] if index < len(listed) else "nothing" for listed in lists]
            if len(set(values)) > 1:
                raise peers.mismatch(f"the ranks differ at sharded parameter {index}", values)


def _whole(param: "DTensor") -> Tensor:
    full = param.full_tensor().clone()  # of a replicated parameter, it is the shard itself
    return internals.make_subclass(GatheredParameter, full, param.requires_grad)  # type: ignore[no-any-return]


@contextlib.contextmanager
def _standing_in(param: Tensor, whole: Tensor) -> Iterator[None]:
    """Gives the parameter object the whole's memory, so that every module that holds it sees that.

    `torch.utils.swap_tensors` would break the next backward if an old graph is still alive.
    """

    def swap() -> None:
        internals.swap_tensor_impl(param, whole)
        param.__class__, whole.__class__ = whole.__class__, param.__class__

    for slot in GatheredParameter.__slots__:
        setattr(whole, slot, getattr(param, slot))
    swap()
    try:
        yield
    finally:
        swap()


def _check_unchanged(params: "list[DTensor]", wholes: list[Tensor]) -> None:
    for param, whole in zip(params, wholes, strict=True):
        old, new = (f"{tensor.dtype} of shape {tuple(tensor.shape)}" for tensor in (param, whole))
        if old != new:
            raise ValueError(f"a gathered parameter must stay {old}, but became {new}")


@torch.no_grad()
def _write_back(params: "list[DTensor]", wholes: list[Tensor]) -> None:
    from torch.distributed.tensor import distribute_tensor

    for param, whole in zip(params, wholes, strict=True):
        shard = distribute_tensor(whole, param.device_mesh, param.placements, src_data_rank=None)
        param.to_local().copy_(shard.to_local())
