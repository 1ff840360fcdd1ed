"""The families all_reduce, reduce and reduce_scatter."""

from collections.abc import Callable
from typing import Any

from .._base.arithmetic import ReduceOp, flushes_denormals, keeping_denormals
from .._base.dense import equal_parts, fill
from .call import Action, Call, Op, Tensors, for_each_dtype
from .checks import Checks
from .lowering import plan_reduction
from .primitives import Primitives, primitive


def _reduction(
    op: Op,
    check: Checks,
    reduce_op: Any,
    outputs: Tensors,
    inputs: Tensors,
    root: int | None = None,
) -> Call:
    checked = check.reduce_op(reduce_op, inputs)
    call = Call(op, check, outputs, inputs, root)
    call.reduce_op, call.factor = checked
    return call


def _lowered(act: Callable[[Primitives, Tensors, Tensors, ReduceOp, Any], None]) -> Action:
    """An exchange that gets round a dtype or a reduce op that the transport lacks."""

    def exchange(call: Call, outputs: Tensors, inputs: Tensors) -> None:
        transport, dtype, op = call.transport, inputs[0].dtype, call.reduce_op
        assert op
        if flushes_denormals() and inputs[0].is_cpu:  # or one rank's mode would change the result
            with keeping_denormals():
                return exchange(call, outputs, inputs)
        if transport.can_reduce(dtype, op):
            return act(transport, outputs, inputs, op, call.root)
        plan = plan_reduction(transport, dtype, op)
        outputs = plan.views(outputs)
        act(plan.transport, outputs, plan.views(inputs), plan.op, call.root)
        plan.finish(outputs)

    return exchange


def _check_all_reduce(op: Op, check: Checks, tensor: Any, reduce_op: Any) -> Call:
    tensors = [check.tensor(tensor, "tensor", written=True)]
    return _reduction(op, check, reduce_op, tensors, tensors)


def _check_all_reduce_coalesced(op: Op, check: Checks, tensors: Any, reduce_op: Any) -> Call:
    listed = [tensors] if hasattr(tensors, "__dlpack__") else tensors
    tensors = check.tensors(listed, "tensors", written=True)
    return _reduction(op, check, reduce_op, tensors, tensors)


def _check_reduce(
    op: Op, check: Checks, tensor: Any, reduce_op: Any, dst: Any, group_dst: Any
) -> Call:
    root = check.peer("dst", dst, group_dst)
    tensors = [check.tensor(tensor, "tensor", written := check.group.rank == root)]
    return _reduction(op, check, reduce_op, tensors if written else [], tensors, root)


def _check_list(op: Op, check: Checks, output: Any, input_list: Any, reduce_op: Any) -> Call:
    output = check.tensor(output, "output", written=True)
    inputs = check.rank_tensors(input_list, "input_list", output, written=False)
    return _reduction(op, check, reduce_op, [output], inputs)


def _check_single(op: Op, check: Checks, output: Any, input: Any, reduce_op: Any) -> Call:
    output, input = check.tensor(output, "output", written=True), check.tensor(input, "input")
    check.whole_of(input, "input", output, "output")
    return _reduction(op, check, reduce_op, [output], [input])


def _check_pairs(op: Op, check: Checks, outputs: Any, inputs: Any, reduce_op: Any) -> Call:
    outputs = check.tensors(outputs, "outputs", written=True)
    inputs = check.tensors(inputs, "inputs")
    check.wholes_of(inputs, "inputs", outputs, "outputs")
    return _reduction(op, check, reduce_op, outputs, inputs)


def _leave_own_part(call: Call, outputs: Tensors, inputs: Tensors) -> None:
    for output, input in zip(outputs, inputs, strict=True):
        fill(output, equal_parts(input, call.transport.size)[call.transport.rank])


ALL_REDUCE_COALESCED = Op(
    "all_reduce_coalesced",
    "all_reduce",
    _check_all_reduce_coalesced,
    for_each_dtype(
        _lowered(lambda t, outs, _, op, root: primitive(t, "do_all_reduce_coalesced")(outs, op))
    ),
    meets=True,
    coalesced=True,
)
ALL_REDUCE = Op(
    "all_reduce",
    "all_reduce",
    _check_all_reduce,
    _lowered(lambda t, outs, _, op, root: t.do_all_reduce(outs[0], op)),
    meets=True,
    fused=ALL_REDUCE_COALESCED,
)
REDUCE = Op(
    "reduce",
    "reduce",
    _check_reduce,
    _lowered(lambda t, _, ins, op, root: t.do_reduce(ins[0], op, root)),
)
REDUCE_SCATTER = Op(
    "reduce_scatter",
    "reduce_scatter",
    _check_list,
    _lowered(lambda t, outs, ins, op, _: primitive(t, "do_reduce_scatter_list")(outs[0], ins, op)),
    lambda call, outputs, inputs: fill(outputs[0], inputs[call.transport.rank]),
    uneven=True,
)
REDUCE_SCATTER_COALESCED = Op(
    "reduce_scatter_coalesced",
    "reduce_scatter",
    _check_pairs,
    for_each_dtype(
        _lowered(
            lambda t, outs, ins, op, _: primitive(t, "do_reduce_scatter_coalesced")(outs, ins, op)
        )
    ),
    _leave_own_part,
    sized_by="outputs",
    meets=True,
    in_place=True,
    coalesced=True,
)
REDUCE_SCATTER_SINGLE = Op(
    "reduce_scatter_single",
    "reduce_scatter",
    _check_single,
    _lowered(lambda t, outs, ins, op, _: t.do_reduce_scatter(outs[0], ins[0], op)),
    _leave_own_part,
    sized_by="outputs",
    meets=True,
    in_place=True,
    fused=REDUCE_SCATTER_COALESCED,
)
