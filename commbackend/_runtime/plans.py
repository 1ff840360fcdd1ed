"""A program repeats its calls. What the general path found for one holds for the next like it.

A plan keeps that: the primitive to call, and a guard that tells in one step whether other tensors
have the same type, device, dtype, shape, strides and flags.
"""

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


class _Plan:
    def __init__(
        self,
        executor: Executor,
        call: Call,
        arguments: Sequence[Any],
        check: Callable[[Sequence[Any]], Call],
        repeat: Repeat | None,
    ) -> None:
        engine, self.repeat, self._check = call.engine, repeat, check
        tensors = arguments[: call.op.tensor_count]
        #: Where its root is among the arguments, or 0. True and 1.0 find the plan of 1.
        self.root_at = next((at for at, each in enumerate(arguments[:-1]) if type(each) is int), 0)
        self.fits: Callable[..., bool] = guard_for(tensors)
        self.scheduler, self.bytes = executor.schedulers[engine], [t.nbytes for t in tensors]
        self.is_inference = torch.is_inference_mode_enabled()
        self._executor, self._reduces = executor, call.reduce_op is not None
        self._health = executor.health
        self._primitive = getattr(engine, call.op.primitive)
        self._rest = tuple(value for value in (call.reduce_op, call.root) if value is not None)
        self._count, self._is_flat = len(tensors), all(t.stride() == (1,) for t in tensors)
        self._text = call.describe()
        self._announce, self._essence = engine.compares_calls and engine.do_announce, call.essence()

    def run(self, arguments: Sequence[Any]) -> None:
        """`Executor.execute`, without a `Call`."""
        health = self._health
        if health.failure or (self._reduces and flushes_denormals()):
            return self._executor.execute(self._check(arguments))
        health.collectives += 1
        health.running = self._text
        try:
            if self._announce:
                self.scheduler.in_call = True
                self._announce(self._essence)
            if not (self._count and self._is_flat):
                self._primitive(*map(_flat, arguments[: self._count]), *self._rest)
            elif self._count == 1:
                self._primitive(arguments[0].data, *self._rest)
            else:
                self._primitive(arguments[0].data, arguments[1].data, *self._rest)
        except BaseException as error:
            self.scheduler.in_call, health.running = False, None
            health.raise_for(self._check(arguments), error)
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
            plan = _Plan(executor, call, arguments, check, observed(call) if observed else None)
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
        if plan.root_at and type(arguments[plan.root_at]) is not int:
            return general(*arguments)
        if count:  # the tensors must have memory, and none in common
            start = tensors[0].data_ptr()
            if start <= ABOVE_OFFSETS or tensors[0].is_inference() is not plan.is_inference:
                return general(*arguments)
        if count == 2:
            other = tensors[1].data_ptr()
            unfit = other <= ABOVE_OFFSETS or -plan.bytes[1] < other - start < plan.bytes[0]
            if unfit or tensors[1].is_inference() is not plan.is_inference:
                return general(*arguments)
        if plan.repeat:
            return plan.repeat(*arguments)
        return plan.scheduler.run(plan.run, arguments)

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
