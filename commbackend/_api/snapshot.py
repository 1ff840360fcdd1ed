"""A copy of a training run's state between two steps, from which any rank can take the run up."""

import functools
import pickle
import random
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.tree import Tree
from .._group.backend import Backend


class Snapshot(NamedTuple):
    #: The next step to run.
    step: int
    #: The state dicts that are the same on every rank, with their tensors on the CPU.
    replicated: list[Any]
    #: By rank, the pickle of its own state. Every rank has all, since any of them may be lost.
    per_rank: dict[int, bytes]

    def broadcast(self, world: Backend, source: int) -> "Snapshot":
        """The source's snapshot. Its tensors travel one by one, and not in the pickle."""
        is_source = world.rank == source
        outline = [_map_tensors(self, lambda tensor: tensor.to("meta")) if is_source else None]
        world.broadcast_object_list(outline, source)
        snapshot = self if is_source else _map_tensors(outline[0], _empty_on_cpu)
        device = "cpu" if "cpu" in world.device_types else world.device
        for leaf in Tree(snapshot.replicated).leaves:
            if isinstance(leaf, Tensor):
                world.broadcast(staged := leaf.to(device), source)
                leaf.copy_(staged)
        return snapshot


class TrainingState:
    """The objects that a step changes."""

    def __init__(self, module: torch.nn.Module, others: Sequence[Any]) -> None:
        for each in others:
            if not (isinstance(each, dict) or hasattr(each, "load_state_dict")):
                raise TypeError(
                    "ResilientDDP: the state must be dicts, or have state_dict and "
                    f"load_state_dict, unlike {type(each).__name__}"
                )
        kinds = (torch.nn.Module, torch.optim.Optimizer)
        self._replicated = [module, *(each for each in others if isinstance(each, kinds))]
        self._own = [each for each in others if not isinstance(each, kinds)]
        self._devices = {each.device for each in module.parameters() if each.device.type != "cpu"}

    def copy_replicated(self, earlier: list[Any]) -> list[Any]:
        """It reuses the tensors of an `earlier` copy where they fit."""
        spares = (leaf for leaf in Tree(earlier).leaves if isinstance(leaf, Tensor))

        def copy(tensor: Tensor) -> Tensor:
            spare = next(spares, None)
            if spare is None or (spare.shape, spare.dtype) != (tensor.shape, tensor.dtype):
                spare = _empty_on_cpu(tensor)
            return spare.copy_(tensor.detach())

        return _map_tensors([each.state_dict() for each in self._replicated], copy)  # type: ignore[no-any-return]

    def pickle_own(self) -> bytes:
        states = [each if isinstance(each, dict) else each.state_dict() for each in self._own]
        return pickle.dumps(
            [states, {name: get() for name, (get, _) in self._generators().items()}]
        )

    def restore(self, snapshot: Snapshot, rank: int) -> None:
        for each, state in zip(self._replicated, snapshot.replicated, strict=True):
            # An optimizer keeps the tensors that it is given, and would then change the snapshot.
            is_optimizer = isinstance(each, torch.optim.Optimizer)
            each.load_state_dict(_map_tensors(state, Tensor.clone) if is_optimizer else state)
            each.zero_grad(set_to_none=True)
        if rank not in snapshot.per_rank:  # no step has run yet
            return
        states, generator_states = pickle.loads(snapshot.per_rank[rank])
        for each, state in zip(self._own, states, strict=True):
            if isinstance(each, dict):
                each.clear()
                each.update(state)
            else:
                each.load_state_dict(state)
        for name, (_, set_state) in self._generators().items():
            if name in generator_states:
                set_state(generator_states[name])

    def _generators(self) -> dict[str, tuple[Any, Any]]:
        """The functions that get and set each global random generator's state."""
        generators: dict[str, tuple[Any, Any]] = {
            "python": (random.getstate, random.setstate),
            "torch": (torch.get_rng_state, torch.set_rng_state),
        }
        if numpy := sys.modules.get("numpy"):
            generators["numpy"] = numpy.random.get_state, numpy.random.set_state
        for device in self._devices:
            functions = torch.get_device_module(device)
            generators[str(device)] = (
                functools.partial(functions.get_rng_state, device),
                functools.partial(functions.set_rng_state, device=device),
            )
        return generators


def _empty_on_cpu(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")


def _map_tensors(data: Any, function: Callable[[Tensor], Tensor]) -> Any:
    return Tree(data).map(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf)
