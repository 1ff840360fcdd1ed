"""A program repeats its calls. What the general path found for one holds for the next like it.

A plan keeps that: the primitive to call, and a guard that tells in one step whether other tensors
have the same type, device, dtype, shape, strides and flags.
"""

import operator
from collections.abc import Callable, Sequence, Sized
from typing import Any

import torch
from torch import Tensor

from .._base.arithmetic import ReduceOp, flushes_denormals
from .._base.dense import ABOVE_OFFSETS, flat_views, is_lazy
from .._base.torch_internals import count_dispatch_modes, guard_for, is_jit_tracing
from .._ops.call import Call, Op
from .executor import Executor
from .native import Entry
from .observers import Repeat

# For each op: how many sizes it keeps plans for, before it starts over, and how many for each size.
_MOST_SIZES, _MOST_ALIKE = 256, 4
_CONSTANTS = {type(None), bool, int, ReduceOp}
_data = operator.attrgetter("data")


class _Plan:
    def __init__(
        self, executor: Executor, call: Call, tensors: Sequence[Tensor], repeat: Repeat | None
    ) -> None:
        engine, self.repeat = call.engine, repeat
        self.fits: Callable[..., bool] = guard_for(tensors)
        self.scheduler, self.bytes = executor.schedulers[engine], [t.nbytes for t in tensors]
        self.is_inference = torch.is_inference_mode_enabled()
        self._executor, self._reduces = executor, call.reduce_op is not None
        self._health = executor.health
        self._primitive = getattr(engine, call.op.primitive)
        self._rest = [value for value in (call.reduce_op, call.root) if value is not None]
        self._flatten = _data if all(t.stride() == (1,) for t in tensors) else _flat
        self._text = call.describe()
        self._announce, self._essence = engine.compares_calls and engine.do_announce, call.essence()

    def run(self, tensors: Sequence[Tensor], check: Callable[..., Call], arguments: Any) -> None:
        """`Executor.execute`, without a `Call`."""
        health = self._health
        if health.failure or (self._reduces and flushes_denormals()):
            return self._executor.execute(check(arguments))
        health.collectives += 1
        health.running = self._text
        try:
            if self._announce:
                self.scheduler.in_call = True
                self._announce(self._essence)
            if len(tensors) == 1:
                self._primitive(self._flatten(tensors[0]), *self._rest)
            else:
                self._primitive(*map(self._flatten, tensors), *self._rest)
        except BaseException as error:
            self.scheduler.in_call, health.running = False, None
            health.raise_for(check(arguments), error)
        self.scheduler.in_call, health.running = False, None


def planned(
    op: Op,
    executor: Executor,
    general: Entry,
    blocks: Sized,
    observed: Callable[[Call], Repeat] | None = None,
) -> Entry:
    """The entry of an op that has a `primitive`.

    `observed` gives what runs the calls like a given one, if the group has observers.
    """
    plans: dict[object, list[_Plan]] = {}
    count, checks = op.tensor_count, executor.checks[op.name]

    def check(arguments: Sequence[Any]) -> Call:
        return op.check(op, checks, *arguments[:-1])

    def learn(key: object, tensors: Sequence[Tensor], arguments: Sequence[Any]) -> None:
        if _is_plain(tensors) and _needs_no_help(call := check(arguments)):
            if len(plans) >= _MOST_SIZES:
                plans.clear()
            plan = _Plan(executor, call, tensors, observed(call) if observed else None)
            plans.setdefault(key, []).append(plan)

    def entry(*arguments: Any) -> Any:
        if arguments[-1] or blocks or count_dispatch_modes() or is_jit_tracing():
            return general(*arguments)
        tensors = arguments[:count]
        try:
            alike = plans.get(key := (count and tensors[0].nbytes, arguments[count:]), ())
        except (AttributeError, RuntimeError, TypeError):  # the general path says what is wrong
            return general(*arguments)
        for plan in alike:
            if plan.fits(*tensors):
                break
        else:
            general(*arguments)
            if len(alike) < _MOST_ALIKE and _CONSTANTS.issuperset(map(type, arguments[count:])):
                learn(key, tensors, arguments)
            return None
        previous = 0  # the tensors must have memory, and none in common
        for tensor in tensors:
            start = tensor.data_ptr()
            overlaps = previous and -plan.bytes[1] < start - previous < plan.bytes[0]
            if overlaps or start <= ABOVE_OFFSETS or tensor.is_inference() != plan.is_inference:
                return general(*arguments)
            previous = start
        if plan.repeat:
            return plan.repeat(*arguments)
        return plan.scheduler.run(plan.run, tensors, check, arguments)

    return entry


def _flat(tensor: Tensor) -> Tensor:
    return tensor.data.view(-1)


def _is_plain(tensors: Sequence[Tensor]) -> bool:
    dense = all(type(t) is Tensor and not is_lazy(t) and t.is_contiguous() for t in tensors)
    return (
        dense
        and all(
            t.numel() > 1 or (t.numel() and (not t.dim() or t.stride() == (1,))) for t in tensors
        )
        and all(t.is_inference() == torch.is_inference_mode_enabled() for t in tensors)
        and flat_views(tensors) is not None
    )


def _needs_no_help(call: Call) -> bool:
    engine = call.engine
    if not call.tensors:  # a barrier on an accelerator has more to do
        return engine.async_mode == "thread"
    dtype = call.tensors[0].dtype
    able = engine.can_reduce(dtype, call.reduce_op) if call.reduce_op else engine.can_move(dtype)
    return able and not call.splits
