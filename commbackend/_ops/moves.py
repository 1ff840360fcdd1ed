"""The collectives that only move data, and the barrier."""

from collections.abc import Callable
from typing import Any

import torch

from .._base.dense import equal_parts, fill
from .call import Action, Call, Op, Tensors, for_each_dtype
from .checks import Checks
from .primitives import Primitives, movable, primitive


def _moved(act: Callable[[Primitives, Tensors, Tensors, Any], None]) -> Action:
    """An exchange of tensors of one dtype, which go as bytes if the transport does not carry it."""

    def exchange(call: Call, outputs: Tensors, inputs: Tensors) -> None:
        transport = call.transport
        if not transport.can_move((inputs or outputs)[0].dtype):
            outputs, inputs = ([movable(transport, t) for t in side] for side in (outputs, inputs))
        act(transport, outputs, inputs, call.root)

    return exchange


def _check_broadcast(op: Op, check: Checks, tensor: Any, src: Any, group_src: Any) -> Call:
    root = check.peer("src", src, group_src)
    tensors = [check.tensor(tensor, "tensor", written := check.group.rank != root)]
    return Call(op, check, tensors if written else [], tensors, root)


def _check_gather(
    op: Op, check: Checks, tensor: Any, listed: Any, dst: Any, group_dst: Any
) -> Call:
    root, tensor = check.peer("dst", dst, group_dst, default=0), check.tensor(tensor, "tensor")
    outputs = check.root_tensors(listed, "gather_list", root, tensor, written=True)
    return Call(op, check, outputs, [tensor], root)


def _check_scatter(
    op: Op, check: Checks, tensor: Any, listed: Any, src: Any, group_src: Any
) -> Call:
    root = check.peer("src", src, group_src, default=0)
    tensor = check.tensor(tensor, "tensor", written=True)
    inputs = check.root_tensors(listed, "scatter_list", root, tensor, written=False)
    return Call(op, check, [tensor], inputs, root)


def _check_all_gather(op: Op, check: Checks, tensor_list: Any, tensor: Any) -> Call:
    tensor = check.tensor(tensor, "tensor")
    outputs = check.rank_tensors(tensor_list, "tensor_list", tensor, written=True)
    return Call(op, check, outputs, [tensor])


def _check_all_gather_single(op: Op, check: Checks, output: Any, input: Any) -> Call:
    output = check.tensor(output, "output_tensor", written=True)
    input = check.tensor(input, "input_tensor")
    check.whole_of(output, "output_tensor", input, "input_tensor")
    return Call(op, check, [output], [input])


def _check_all_gather_pairs(op: Op, check: Checks, outputs: Any, inputs: Any) -> Call:
    outputs = check.tensors(outputs, "output_tensor_lists", written=True)
    inputs = check.tensors(inputs, "input_tensor_list")
    check.wholes_of(outputs, "output_tensor_lists", inputs, "input_tensor_list")
    return Call(op, check, outputs, inputs)


def _check_all_to_all(op: Op, check: Checks, outputs: Any, inputs: Any) -> Call:
    inputs = check.tensors(check.per_rank(inputs, "input_tensor_list"), "input_tensor_list")
    own = inputs[check.group.rank]
    outputs = check.rank_tensors(outputs, "output_tensor_list", own, written=True)
    check.same_dtype(inputs)
    return Call(op, check, outputs, inputs)


def _check_all_to_all_single(
    op: Op, check: Checks, output: Any, input: Any, output_sizes: Any, input_sizes: Any
) -> Call:
    output, input = check.tensor(output, "output", written=True), check.tensor(input, "input")
    if output.dtype != input.dtype:
        check.same_dtype([output, input])
    splits = check.all_to_all_splits(output, output_sizes, input, input_sizes)
    call = Call(op, check, [output], [input])
    call.splits = splits
    return call


_all_to_all = _moved(lambda t, outs, ins, _: t.do_all_to_all(outs, ins))
_all_to_all_evenly = _moved(
    lambda t, outs, ins, _: primitive(t, "do_all_to_all_single")(outs[0], ins[0])
)


def _all_to_all_single(call: Call, outputs: Tensors, inputs: Tensors) -> None:
    if call.splits:
        _all_to_all(call, outputs[0].split(call.splits[0]), inputs[0].split(call.splits[1]))
    else:
        _all_to_all_evenly(call, outputs, inputs)


def _barrier(call: Call, outputs: Tensors, inputs: Tensors) -> None:
    transport = call.transport
    if not call.holds_host or transport.async_mode == "thread":
        return transport.do_barrier()
    with transport.eager():
        transport.do_barrier()
    if transport.async_mode == "stream":
        runtime = torch.get_device_module(transport.device)
        passed = runtime.Event()
        passed.record(runtime.current_stream(transport.device))
        passed.synchronize()


def _leave_input_in_each(call: Call, outputs: Tensors, inputs: Tensors) -> None:
    for output in outputs:
        fill(output, inputs[0])


def _leave_input_in_each_part(call: Call, outputs: Tensors, inputs: Tensors) -> None:
    for output, input in zip(outputs, inputs, strict=True):
        _leave_input_in_each(call, equal_parts(output, call.transport.size), [input])


def _leave_what_fits(call: Call, outputs: Tensors, inputs: Tensors) -> None:
    for output, input in zip(outputs, inputs, strict=True):
        fill(output, input)


def _leave_own_entry(call: Call, outputs: Tensors, inputs: Tensors) -> None:
    fill(outputs[0], inputs[call.transport.rank] if inputs else outputs[0][:0])


# Only a coalescing block makes it.
_BROADCAST_COALESCED = Op(
    "broadcast_coalesced",
    "broadcast",
    _check_broadcast,
    for_each_dtype(
        _moved(lambda t, _, ins, root: primitive(t, "do_broadcast_coalesced")(ins, root))
    ),
    coalesced=True,
)
BROADCAST = Op(
    "broadcast",
    "broadcast",
    _check_broadcast,
    _moved(lambda t, _, ins, root: t.do_broadcast(ins[0], root)),
    fused=_BROADCAST_COALESCED,
)
GATHER = Op(
    "gather",
    "gather",
    _check_gather,
    _moved(lambda t, outs, ins, root: t.do_gather(outs, ins[0], root)),
    _leave_input_in_each,
)
SCATTER = Op(
    "scatter",
    "scatter",
    _check_scatter,
    _moved(lambda t, outs, ins, root: t.do_scatter(outs[0], ins, root)),
    _leave_own_entry,
    sized_by="outputs",
)
ALL_GATHER = Op(
    "all_gather",
    "all_gather",
    _check_all_gather,
    _moved(lambda t, outs, ins, _: primitive(t, "do_all_gather_list")(outs, ins[0])),
    _leave_input_in_each,
    sized_by="outputs",
    uneven=True,
)
ALL_GATHER_COALESCED = Op(
    "all_gather_coalesced",
    "all_gather",
    _check_all_gather_pairs,
    for_each_dtype(
        _moved(lambda t, outs, ins, _: primitive(t, "do_all_gather_coalesced")(outs, ins))
    ),
    _leave_input_in_each_part,
    meets=True,
    in_place=True,
    coalesced=True,
)
ALL_GATHER_SINGLE = Op(
    "all_gather_single",
    "all_gather",
    _check_all_gather_single,
    _moved(lambda t, outs, ins, _: t.do_all_gather(outs[0], ins[0])),
    _leave_input_in_each_part,
    meets=True,
    in_place=True,
    fused=ALL_GATHER_COALESCED,
)
ALL_TO_ALL = Op(
    "all_to_all",
    "all_to_all",
    _check_all_to_all,
    _all_to_all,
    _leave_what_fits,
    sized_by=None,
    uneven=True,
)
ALL_TO_ALL_SINGLE = Op(
    "all_to_all_single",
    "all_to_all",
    _check_all_to_all_single,
    _all_to_all_single,
    _leave_what_fits,
    sized_by=None,
    uneven=True,
)
BARRIER = Op(
    "barrier",
    "barrier",
    lambda op, check: Call(op, check, (), ()),
    _barrier,
    meets=True,
)
