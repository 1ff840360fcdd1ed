"""The ranks of one call, and the few exchanges that the nested collectives are made of."""

import functools
import hashlib
import pickle
import struct
import warnings
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

import commbackend as cb

from .._api.process import joined_world
from .._base.agreement import mismatch
from .._base.errors import name_ranks
from .._base.values import as_integer

P = ParamSpec("P")
T = TypeVar("T")

_DIGEST = struct.Struct("<4i")
_NO_DIGEST = (0, 0, 0, 0)
_UNWRITTEN = -1


def collective(function: Callable[P, T]) -> Callable[P, T]:
    """As with any call, a rank outside the group warns and gets None."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if warn_if_outside(function.__name__, kwargs.get("group")):
            return cast(T, None)
        return function(*args, **kwargs)

    return call


def warn_if_outside(name: str, group: Any) -> bool:
    if group is None or _backend_for(group) is None:
        return False
    if outside := cb.get_rank(group) < 0:
        warnings.warn(f"{name} does nothing: this rank is not in the group", stacklevel=3)
    return outside


def _backend_for(group: Any) -> cb.Backend | None:
    """The group itself, or for one of torch's the world that it is part of."""
    if isinstance(group, cb.Backend):
        return group
    # Starting the world takes every rank, so a call on a subgroup must find it started.
    return joined_world() if group is None or group is dist.group.WORLD else cb.get_world_group()


class Peers:
    """The members of `group`, for a call of the helper `name`. A lone process is a group of one."""

    def __init__(self, name: str, group: Any, weights_only: bool = False) -> None:
        self.name, self.weights_only = name, weights_only
        backend = _backend_for(group)
        self.group = backend if group is None else group
        self.rank, self.size = 0, 1
        self.ranks: Sequence[int] = (0,)
        self.device = torch.device("cpu")
        self._device_types: Sequence[str] = ()
        if backend:
            self.rank, self.size = cb.get_rank(self.group), cb.get_world_size(self.group)
            self.device, self._device_types = backend.device, backend.device_types
            self.ranks = backend.ranks
            if backend is not self.group:
                self.ranks = [cb.get_global_rank(group, rank) for rank in range(self.size)]

    def root(self, label: str, rank: int) -> int:
        """The place in the group of the global rank that an argument names."""
        rank = as_integer(rank, f"{self.name}: {label}")
        if rank not in self.ranks:
            text = f"{label} is rank {rank}, but the group's ranks are {list(self.ranks)}"
            raise ValueError(f"{self.name}: {text}")
        return self.ranks.index(rank)

    def wire(self, device: torch.device) -> torch.device:
        """Where a tensor on `device` must be to travel."""
        if device == self.device or self.size == 1:
            return device
        return self.own_device(device.type) if device.type in self._device_types else self.device

    def own_device(self, kind: str) -> torch.device:
        """This rank's device of a type, or the CPU if it has none."""
        if kind == self.device.type:
            return self.device
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        if accelerator is None or accelerator.type != kind:
            return torch.device("cpu")
        return torch.device(kind, torch.accelerator.current_device_index())

    # Agreement.

    def all_agree(self, facts: object) -> bool:
        """True if every rank passed the same facts, other than None. If not, call `compare`."""
        if self.size == 1:
            return facts is not None
        try:
            pickled = pickle.dumps((self.name, bool(self.weights_only), facts), protocol=5)
            digest = _DIGEST.unpack(hashlib.blake2b(pickled, digest_size=_DIGEST.size).digest())
        except Exception:  # a key that cannot be pickled, which `compare` reports
            facts = None
        mine = [self.rank, *(_NO_DIGEST if facts is None else digest)]
        frame = torch.tensor(mine, dtype=torch.int32, device=self.device)
        frames = frame.new_full((self.size * len(mine),), _UNWRITTEN)
        cb.all_gather_single(frames, frame, self.group)
        seen = frames.tolist()
        if seen[0] == _UNWRITTEN:
            text = "needs its result at once, so it cannot run in a coalescing block"
            raise cb.CommError(f"{self.name} {text}; it joins its tensors by itself")
        # If all_gather is switched off, the rank numbers are wrong, and the result is False.
        expected = [word for rank in range(self.size) for word in (rank, *mine[1:])]
        return facts is not None and seen == expected

    def compare(self, arguments: str, failure: Exception | None, details: Any = None) -> list[Any]:
        """Every rank's details. All raise if their calls differ, or if one has failed."""
        reports = self.share((f"{self.name}({arguments})", failure and repr(failure), details))
        calls, failures, all_details = zip(*reports, strict=True)
        if failure:
            raise failure
        if len(set(calls)) > 1:
            raise self.mismatch("the ranks made different calls", calls)
        if failed := {rank: text for rank, text in zip(self.ranks, failures, strict=True) if text}:
            lines = "".join(f"\n  rank {rank}: {text}" for rank, text in list(failed.items())[:8])
            raise cb.PeerError(f"{self.name} failed on {name_ranks(failed)}{lines}", failed)
        return list(all_details)

    def together(self, arguments: str, step: Callable[[], T]) -> T:
        """The result of a local step. If it raises on one rank, all raise."""
        failure = None
        try:
            result = step()
        except Exception as error:
            failure = error
        if not self.all_agree(None if failure else arguments):
            self.compare(arguments, failure)
        return result

    def mismatch(self, subject: str, values: Sequence[str]) -> cb.MismatchError:
        return mismatch(f"{self.name}: {subject}", self.ranks, values)

    # Traffic. Roots are places in the group.

    def share(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            cb.all_gather_object(values, value, self.group, self.weights_only)
        return values

    def broadcast_objects(self, values: list[Any], root: int) -> None:
        if self.size > 1:
            cb.broadcast_object_list(
                values, self.ranks[root], self.group, weights_only=self.weights_only
            )

    def broadcast(self, tensor: Tensor, root: int) -> None:
        if self.size > 1:
            cb.broadcast(tensor, self.ranks[root], self.group)

    def all_reduce(self, flat: Tensor, op: cb.ReduceOp) -> None:
        if self.size > 1:
            cb.all_reduce(flat, op, self.group)

    def gather(self, flat: Tensor, root: int | None) -> Tensor | None:
        """A row from each rank, on the root or, without one, on every rank."""
        if self.size == 1:
            return flat[None]
        if root not in (None, self.rank):
            cb.gather(flat, None, self.ranks[root], self.group)
            return None
        rows = flat.new_empty((self.size, flat.numel()))
        if root is None:
            cb.all_gather_single(rows.view(-1), flat, self.group)
        else:
            cb.gather(flat, rows.unbind(), self.ranks[root], self.group)
        return rows
