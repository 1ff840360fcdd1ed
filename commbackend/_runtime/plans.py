"""A program repeats its calls. What the general path found for one holds for the next like it.

A plan keeps that: the primitive to call, and a guard that tells in one step whether other tensors
have the same type, device, dtype, shape, strides and flags, with no tracer or dispatch mode on.
"""

import operator
from collections.abc import Callable, Sequence, Sized
from typing import Any

import torch
from torch import Tensor

from .._base import torch_internals as internals
from .._base.arithmetic import ReduceOp, flushes_denormals
from .._base.dense import ABOVE_OFFSETS, flat_views
from .._ops.call import Call, Op
from .executor import Executor
from .native import Entry

_MOST_PLANS = 256  # for each op; a program with more shapes starts over
_CONSTANTS = (type(None), bool, int, ReduceOp)
_data = operator.attrgetter("data")


class _Plan:
    def __init__(self, executor: Executor, call: Call, tensors: Sequence[Tensor]) -> None:
        engine = call.engine
        self.fits: Callable[..., bool] = internals.guard_for(tensors)
        self.run_in_turn, self.bytes = executor.schedulers[engine].run, [t.nbytes for t in tensors]
        self.is_inference = bool(tensors) and tensors[0].is_inference()
        self._health, self._reduces = executor.health, call.reduce_op is not None
        self._primitive = getattr(engine, call.op.primitive)
        self._rest = [value for value in (call.reduce_op, call.root) if value is not None]
        self._flatten = _data if all(t.stride() == (1,) for t in tensors) else _flat
        self._announce, self._essence = engine.compares_calls and engine.do_announce, call.essence()
        self._executor = executor

    def run(self, tensors: Sequence[Tensor], check: Callable[..., Call], arguments: Any) -> None:
        health = self._health
        if health.failure or (self._reduces and flushes_denormals()):
            return self._executor.execute(check(arguments))
        health.collectives += 1
        try:
            if self._announce:
                self._announce(self._essence)
            self._primitive(*map(self._flatten, tensors), *self._rest)
        except BaseException as error:
            health.raise_for(check(arguments), error)


def planned(op: Op, executor: Executor, general: Entry, blocks: Sized) -> Entry:
    """The entry of an op that has a `primitive`, for a group with nothing to add to its calls."""
    plans: dict[object, _Plan] = {}
    count, checks = op.tensor_count, executor.checks[op.name]

    def check(arguments: Sequence[Any]) -> Call:
        return op.check(op, checks, *arguments[:-1])

    def entry(*arguments: Any) -> Any:
        if arguments[-1] or blocks:
            return general(*arguments)
        tensors = arguments[:count]
        try:
            key = (tensors[0].shape, tensors[0].dtype, arguments[count:]) if count else ()
            plan = plans.get(key)
        except (AttributeError, RuntimeError, TypeError):
            return general(*arguments)
        if plan and plan.fits(*tensors):
            previous = 0  # the tensors must have memory, and none in common
            for tensor in tensors:
                start = tensor.data_ptr()
                if start <= ABOVE_OFFSETS or tensor.is_inference() is not plan.is_inference:
                    break
                if previous and -plan.bytes[1] < start - previous < plan.bytes[0]:
                    break
                previous = start
            else:
                return plan.run_in_turn(plan.run, tensors, check, arguments)
        general(*arguments)
        if not plan and all(type(value) in _CONSTANTS for value in arguments[count:]):
            if len(plans) >= _MOST_PLANS:
                plans.clear()
            if _is_plain(tensors) and _needs_no_help(call := check(arguments)):
                plans[key] = _Plan(executor, call, tensors)
        return None

    return entry


def _flat(tensor: Tensor) -> Tensor:
    return tensor.data.view(-1)


def _is_plain(tensors: Sequence[Tensor]) -> bool:
    if internals.count_dispatch_modes() or internals.is_jit_tracing():
        return False
    dense = all(type(t) is Tensor and not t.is_xla and t.is_contiguous() for t in tensors)
    return (
        dense
        and all(t.stride() == (1,) or t.numel() > 1 for t in tensors)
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
