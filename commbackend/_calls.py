"""One class per family of collectives: how a checked call runs, and what it leaves when off."""

import abc
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor

from ._arithmetic import ReduceOp, dtype_name
from ._checks import Checks
from ._dense import (
    LazyStaging,
    Staging,
    copy_values,
    is_lazy,
    is_part_of,
    may_overlap,
    share_elements,
)
from ._lowering import plan_reduction

if TYPE_CHECKING:
    from ._observers import Watch

Tensors = Sequence[Tensor]


class Call(abc.ABC):
    """A checked call that has not run yet. An in-place op has one list as outputs and inputs."""

    family: ClassVar[str]

    op: ReduceOp | None = None
    root: int | None = None  # or the peer of a transfer; relative to the group
    off = False
    internal = False  # the framework's own exchange: never off, never queued
    may_fuse = True
    watch: "Watch | None" = None  # the observers that follow it

    def __init__(self, checks: Checks, outputs: Tensors, inputs: Tensors) -> None:
        self.name, self.outputs, self.inputs = checks.name, outputs, inputs
        self.engine = checks.engine(self.tensors)
        if outputs:
            checks.writable(outputs)

    @property
    def tensors(self) -> Tensors:
        return self.outputs if self.outputs is self.inputs else [*self.outputs, *self.inputs]

    @property
    def result(self) -> list[Tensor]:
        """The value of its future."""
        return list(self.outputs or self.inputs)

    def describe(self) -> str:
        tensors = self.inputs or self.outputs
        facts = [self.op.name] if self.op else []
        if tensors:
            facts.append(dtype_name(tensors[0].dtype))
            facts.append(f"{sum(tensor.numel() for tensor in tensors)} elements")
        if self.root is not None:
            role = "peer" if self.family == "p2p" else "root"
            facts.append(f"{role} {self.engine.ranks[self.root]}")
        return f"{self.name}({', '.join(facts)})"

    def fusion_key(self) -> Hashable:
        """Neighbours with equal keys, other than None, can become one call."""
        return None

    def run(self) -> None:
        tensors = self.tensors
        for tensor in tensors:  # inputs too: the defaults write to empty views of them
            if tensor.is_inference() and not torch.is_inference_mode_enabled():
                with torch.inference_mode():
                    return self.run()
        staging = LazyStaging() if tensors and is_lazy(tensors[0]) else Staging()
        if self.outputs is self.inputs:
            outputs = inputs = [staging.output(tensor, True) for tensor in self.outputs]
        else:
            private = self._inputs_at_risk()
            inputs = [staging.input(tensor, private) for tensor in self.inputs]
            outputs = [staging.output(tensor) for tensor in self.outputs]
        if self.off:
            self.skip(outputs, inputs)
        else:
            self.exchange(outputs, inputs)
        staging.write_back()

    @abc.abstractmethod
    def exchange(self, outputs: Tensors, inputs: Tensors) -> None:
        """Runs on the engine, with flat stand-ins for the tensors."""

    @abc.abstractmethod
    def skip(self, outputs: Tensors, inputs: Tensors) -> None:
        """Leaves the outputs defined, sending nothing."""

    def _inputs_at_risk(self) -> bool:
        return may_overlap(self.outputs, self.inputs)

    def _movable(self, tensors: Tensors) -> list[Tensor]:
        return [self.engine._movable(tensor) for tensor in tensors]


class Fusable(Call):
    """A call on one tensor, or pair of tensors, or on a list of them as one exchange per dtype."""

    coalesced = False

    def fusion_key(self) -> Hashable:
        if self.off or not self.may_fuse or not self.tensors:
            return None
        return type(self), self.op, self.root, self.engine

    def exchange(self, outputs: Tensors, inputs: Tensors) -> None:
        if not self.coalesced:
            self.exchange_alike(outputs, inputs)
            return
        for dtype in dict.fromkeys(tensor.dtype for tensor in inputs or outputs):
            self.exchange_alike(
                [tensor for tensor in outputs if tensor.dtype == dtype],
                [tensor for tensor in inputs if tensor.dtype == dtype],
            )

    @abc.abstractmethod
    def exchange_alike(self, outputs: Tensors, inputs: Tensors) -> None:
        """The exchange for tensors of one dtype."""


class AllReduce(Fusable):
    family = "all_reduce"
    op: ReduceOp

    def __init__(self, checks: Checks, tensors: Tensors, op: object) -> None:
        self.op = checks.reduce_op(op, tensors)
        super().__init__(checks, tensors, tensors)

    def exchange_alike(self, outputs: Tensors, inputs: Tensors) -> None:
        plan = plan_reduction(self.engine, outputs[0].dtype, self.op)
        outputs = plan.views(outputs)
        if self.coalesced:
            plan.engine.do_all_reduce_coalesced(outputs, plan.op)
        else:
            plan.engine.do_all_reduce(outputs[0], plan.op)
        plan.finish(outputs)

    def skip(self, outputs: Tensors, inputs: Tensors) -> None:
        """The tensors keep their values."""


class Reduce(Call):
    family = "reduce"
    op: ReduceOp
    root: int

    def __init__(self, checks: Checks, tensor: Tensor, op: object, root: int) -> None:
        tensors = [tensor]
        self.op, self.root = checks.reduce_op(op, tensors), root
        super().__init__(checks, tensors if checks.group.rank == root else [], tensors)

    def exchange(self, outputs: Tensors, inputs: Tensors) -> None:
        plan = plan_reduction(self.engine, inputs[0].dtype, self.op)
        plan.engine.do_reduce(plan.views(inputs)[0], plan.op, self.root)
        plan.finish(plan.views(outputs))

    def skip(self, outputs: Tensors, inputs: Tensors) -> None:
        """The tensor keeps its values."""


class Broadcast(Fusable):
    family = "broadcast"
    root: int

    def __init__(self, checks: Checks, tensor: Tensor, root: int) -> None:
        tensors = [tensor]
        self.root = root
        super().__init__(checks, [] if checks.group.rank == root else tensors, tensors)

    def exchange_alike(self, outputs: Tensors, inputs: Tensors) -> None:
        if self.coalesced:
            self.engine.do_broadcast_coalesced(self._movable(inputs), self.root)
        else:
            self.engine.do_broadcast(self.engine._movable(inputs[0]), self.root)

    def skip(self, outputs: Tensors, inputs: Tensors) -> None:
        """The tensor keeps its values."""


class AllGatherSingle(Fusable):
    family = "all_gather"

    def exchange_alike(self, outputs: Tensors, inputs: Tensors) -> None:
        outputs, inputs = self._movable(outputs), self._movable(inputs)
        if self.coalesced:
            self.engine.do_all_gather_coalesced(outputs, inputs)
        else:
            self.engine.do_all_gather(outputs[0], inputs[0])

    def skip(self, outputs: Tensors, inputs: Tensors) -> None:
        for output, input in zip(outputs, inputs, strict=True):
            _fill_each(self.engine._parts(output), input)

    def _inputs_at_risk(self) -> bool:
        return _at_risk_unless_in_place(self, self.inputs, self.outputs)


class AllGatherList(Call):
    family = "all_gather"

    def exchange(self, outputs: Tensors, inputs: Tensors) -> None:
        self.engine.do_all_gather_list(self._movable(outputs), self.engine._movable(inputs[0]))

    def skip(self, outputs: Tensors, inputs: Tensors) -> None:
        _fill_each(outputs, inputs[0])


class ReduceScatterSingle(Fusable):
    family = "reduce_scatter"
    op: ReduceOp

    def __init__(self, checks: Checks, outputs: Tensors, inputs: Tensors, op: object) -> None:
        self.op = checks.reduce_op(op, outputs)
        super().__init__(checks, outputs, inputs)

    def exchange_alike(self, outputs: Tensors, inputs: Tensors) -> None:
        plan = plan_reduction(self.engine, outputs[0].dtype, self.op)
        outputs, inputs = plan.views(outputs), plan.views(inputs)
        if self.coalesced:
            plan.engine.do_reduce_scatter_coalesced(outputs, inputs, plan.op)
        else:
            plan.engine.do_reduce_scatter(outputs[0], inputs[0], plan.op)
        plan.finish(outputs)

    def skip(self, outputs: Tensors, inputs: Tensors) -> None:
        for output, input in zip(outputs, inputs, strict=True):
            fill(output, self.engine._parts(input)[self.engine.rank])

    def _inputs_at_risk(self) -> bool:
        return _at_risk_unless_in_place(self, self.outputs, self.inputs)


class ReduceScatterList(Call):
    family = "reduce_scatter"
    op: ReduceOp

    def __init__(self, checks: Checks, output: Tensor, inputs: Tensors, op: object) -> None:
        self.op = checks.reduce_op(op, [output])
        super().__init__(checks, [output], inputs)

    def exchange(self, outputs: Tensors, inputs: Tensors) -> None:
        plan = plan_reduction(self.engine, outputs[0].dtype, self.op)
        outputs = plan.views(outputs)
        plan.engine.do_reduce_scatter_list(outputs[0], plan.views(inputs), plan.op)
        plan.finish(outputs)

    def skip(self, outputs: Tensors, inputs: Tensors) -> None:
        fill(outputs[0], inputs[self.engine.rank])


class Gather(Call):
    family = "gather"
    root: int

    def __init__(self, checks: Checks, outputs: Tensors, input: Tensor, root: int) -> None:
        self.root = root
        super().__init__(checks, outputs, [input])

    def exchange(self, outputs: Tensors, inputs: Tensors) -> None:
        self.engine.do_gather(self._movable(outputs), self.engine._movable(inputs[0]), self.root)

    def skip(self, outputs: Tensors, inputs: Tensors) -> None:
        _fill_each(outputs, inputs[0])


class Scatter(Call):
    family = "scatter"
    root: int

    def __init__(self, checks: Checks, output: Tensor, inputs: Tensors, root: int) -> None:
        self.root = root
        super().__init__(checks, [output], inputs)

    def exchange(self, outputs: Tensors, inputs: Tensors) -> None:
        self.engine.do_scatter(self.engine._movable(outputs[0]), self._movable(inputs), self.root)

    def skip(self, outputs: Tensors, inputs: Tensors) -> None:
        fill(outputs[0], inputs[self.root] if inputs else outputs[0][:0])


class AllToAllList(Call):
    family = "all_to_all"

    def exchange(self, outputs: Tensors, inputs: Tensors) -> None:
        self.engine.do_all_to_all(self._movable(outputs), self._movable(inputs))

    def skip(self, outputs: Tensors, inputs: Tensors) -> None:
        for output, input in zip(outputs, inputs, strict=True):
            fill(output, input)


class AllToAllSingle(AllToAllList):
    def __init__(
        self,
        checks: Checks,
        output: Tensor,
        input: Tensor,
        splits: tuple[list[int], list[int]] | None,
    ) -> None:
        self.splits = splits
        super().__init__(checks, [output], [input])

    def exchange(self, outputs: Tensors, inputs: Tensors) -> None:
        if self.splits:
            super().exchange(outputs[0].split(self.splits[0]), inputs[0].split(self.splits[1]))
        else:
            self.engine.do_all_to_all_single(*self._movable([*outputs, *inputs]))


class Barrier(Call):
    family = "barrier"

    def __init__(self, checks: Checks, async_op: bool = False) -> None:
        super().__init__(checks, [], [])
        self._async_op = async_op

    def exchange(self, outputs: Tensors, inputs: Tensors) -> None:
        engine = self.engine
        engine.do_barrier()
        if engine.async_mode == "stream" and not self._async_op:
            runtime = torch.get_device_module(engine.device)
            passed = runtime.Event()
            passed.record(runtime.current_stream(engine.device))
            passed.synchronize()

    def skip(self, outputs: Tensors, inputs: Tensors) -> None:
        """Nobody waits."""


def fill(output: Tensor, input: Tensor) -> None:
    """Copies what fits of a flat input, and zeroes the rest."""
    count = min(output.numel(), input.numel())
    copy_values(output[:count], input[:count])
    if count < output.numel():
        rest = output[count:]
        (rest if is_lazy(rest) else rest.view(torch.uint8)).zero_()


def _fill_each(outputs: Tensors, input: Tensor) -> None:
    for output in outputs:
        fill(output, input)


def _at_risk_unless_in_place(call: Call, parts: Tensors, wholes: Tensors) -> bool:
    if not may_overlap(call.outputs, call.inputs):
        return False
    pairs = zip(parts, wholes, strict=True)
    in_place = all(is_part_of(part, whole, call.engine.rank) for part, whole in pairs)
    return not in_place or share_elements(wholes)
