"""Which async calls an accelerator's backend can be handed whole, as one of its `do_` methods."""

from collections.abc import Callable
from typing import Any

from ..._ops.call import Call, Tensors

#: The name of a `do_` method, and then its arguments.
Whole = tuple[Any, ...]


def _all_to_all_single(call: Call, outs: Tensors, ins: Tensors) -> Whole:
    if call.splits:
        return "do_all_to_all", outs[0].split(call.splits[0]), ins[0].split(call.splits[1])
    return "do_all_to_all_single", outs[0], ins[0]


_WHOLE: dict[str, Callable[[Call, Tensors, Tensors], Whole]] = {
    "all_reduce": lambda c, outs, ins: ("do_all_reduce", ins[0], c.reduce_op),
    "all_reduce_coalesced": lambda c, outs, ins: ("do_all_reduce_coalesced", ins, c.reduce_op),
    "reduce": lambda c, outs, ins: ("do_reduce", ins[0], c.reduce_op, c.root),
    "reduce_scatter": lambda c, outs, ins: ("do_reduce_scatter_list", outs[0], ins, c.reduce_op),
    "reduce_scatter_single": lambda c, outs, ins: ("do_reduce_scatter", *outs, *ins, c.reduce_op),
    "reduce_scatter_coalesced": lambda c, *sides: (
        ("do_reduce_scatter_coalesced", *sides, c.reduce_op)
    ),
    "broadcast": lambda c, outs, ins: ("do_broadcast", ins[0], c.root),
    "gather": lambda c, outs, ins: ("do_gather", outs, ins[0], c.root),
    "scatter": lambda c, outs, ins: ("do_scatter", outs[0], ins, c.root),
    "all_gather": lambda c, outs, ins: ("do_all_gather_list", outs, ins[0]),
    "all_gather_single": lambda c, outs, ins: ("do_all_gather", outs[0], ins[0]),
    "all_gather_coalesced": lambda c, outs, ins: ("do_all_gather_coalesced", outs, ins),
    "all_to_all": lambda c, outs, ins: ("do_all_to_all", outs, ins),
    "all_to_all_single": _all_to_all_single,
}


def as_one_primitive(call: Call) -> Whole | None:
    """None if the framework has anything to do before or after the exchange."""
    transport, dtypes = call.transport, {tensor.dtype for tensor in call.tensors}
    if call.watch or call.off or call.timeout or transport.compares_calls or len(dtypes) != 1:
        return None
    dtype, op = dtypes.pop(), call.reduce_op
    if not (transport.can_reduce(dtype, op) if op else transport.can_move(dtype)):
        return None
    whole, sides = _WHOLE.get(call.op.name), call.flat_sides()
    return whole(call, *sides) if whole and sides else None
