"""The functional collectives as torch operators, with their shapes and gradients.

A compiler sees each as a black box. It makes an ordinary call when it runs, so the switches and
the errors are those of any other call.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._base import torch_internals as internals
from .._base.arithmetic import ReduceOp, as_reduce_op
from .._base.errors import CommError
from .._group.backend import SUM, Backend
from .._group.state import state_of
from .._runtime.session import current
from . import functions
from .world import resolve

_library = torch.library.Library("commbackend", "FRAGMENT")
_TORCH_OPS = tuple((getattr(dist.ReduceOp, op.name), op.name) for op in ReduceOp)


# An operator's arguments must be plain values. The compiler traces these two functions.


def group_key(group: Any) -> tuple[str, int]:
    """The name by which an operator finds the group, and its size."""
    if isinstance(group, dist.device_mesh.DeviceMesh) and group.ndim == 1:
        group = group.get_group()
    if isinstance(group, dist.ProcessGroup):
        return f"torch:{group.group_name}", group.size()
    backend = resolve(group)
    if backend.rank < 0:
        raise ValueError(f"this rank is not in group {backend.group_name!r}, so it has no result")
    return "world" if group is None else f"id:{id(backend)}", backend.size


def op_name(op: Any) -> str:
    if isinstance(op, ReduceOp):
        return op.name
    for theirs, name in _TORCH_OPS:
        if op is theirs:
            return name
    return as_reduce_op(op).name


def _find(key: str) -> Backend:
    kind, _, name = key.partition(":")
    if kind == "world":
        return resolve(None)
    if kind == "torch":
        return resolve(internals.group_named(name))
    for group in current.session.groups:
        if id(group) == int(name):
            return resolve(group)  # type: ignore[arg-type]
    raise CommError("the group of this call has been destroyed")


def _define(
    schema: str,
    result: Callable[..., Tensor],
    fill: Callable[..., object],
    gradient: Callable[..., Tensor],
) -> Callable[..., Tensor]:
    """`result` allocates, `fill` communicates, and `gradient` maps the result's to the input's.

    Each takes the operator's arguments: `fill` after the group and the result, and `gradient` after
    the result's gradient.
    """
    name = schema.partition("(")[0]
    _library.define(schema)
    operator = getattr(torch.ops.commbackend, name).default
    key_at = schema.partition("str group")[0].count(",")

    def run(*arguments: Any) -> Tensor:
        group, output = _find(arguments[key_at]), result(*arguments)
        fill(group, output, *arguments)
        state_of(group).flush_block()  # the caller will use the result before a block ends
        return output

    def remember(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        ctx.arguments = inputs[1:]
        linear = "str op" not in schema or inputs[1] in ("SUM", "AVG")
        ctx.save_for_backward(None if linear else inputs[0])

    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return gradient(grad, *ctx.saved_tensors, *ctx.arguments), *[None] * len(ctx.arguments)

    _library.impl(name, run, "CompositeExplicitAutograd")
    # The compiler must neither reorder calls, nor drop one whose result only the peers need.
    fake = internals.keep_in_order(operator, result)
    torch.library.register_fake(operator, lambda *given: fake(*given), lib=_library)
    torch.library.register_autograd(operator, backward, setup_context=remember, lib=_library)
    return operator  # type: ignore[no-any-return]


def _copy(tensor: Tensor, *arguments: Any) -> Tensor:
    return tensor.new_empty(tensor.shape).copy_(tensor)


def _rows(tensor: Tensor, count: int) -> Tensor:
    return tensor.new_empty(count, *tensor.shape[1:])


def _to_inputs(spread: Callable[[str], Tensor], tensor: Tensor, op: str, key: str) -> Tensor:
    """A reduction's gradient. `spread(op)` is that of the linear reduction `op`."""
    if op in ("SUM", "AVG"):
        return spread(op)
    if op == "PRODUCT":  # the product of the other ranks' values
        zero = tensor == 0
        factor = torch.where(zero, 1, tensor)
        others = all_reduce(factor, op, key) / factor
        return spread("SUM") * others.conj() * (all_reduce(zero.int(), "SUM", key) == zero)
    wins = tensor == all_reduce(tensor, op, key)  # ranks that tie share it, as in torch.amax
    return spread("SUM") * wins / all_reduce(wins.int(), "SUM", key)


def _reduce_into(group: Backend, output: Tensor, tensor: Tensor, dst: int, key: str) -> None:
    group.reduce(output, dst)
    if group.ranks[group.rank] != dst:
        state_of(group).flush_block()
        output.zero_()


all_reduce: Callable[..., Tensor] = _define(
    "all_reduce(Tensor tensor, str op, str group) -> Tensor",
    _copy,
    lambda group, output, tensor, op, key: group.all_reduce(output, ReduceOp[op]),
    lambda grad, tensor, op, key: _to_inputs(
        lambda linear: all_reduce(grad, linear, key), tensor, op, key
    ),
)
all_gather: Callable[..., Tensor] = _define(
    "all_gather(Tensor tensor, str group, SymInt size) -> Tensor",
    lambda tensor, key, size: _rows(tensor, tensor.shape[0] * size),
    lambda group, output, tensor, key, size: group.all_gather_single(output, tensor),
    lambda grad, tensor, key, size: reduce_scatter(grad, "SUM", key, size),
)
reduce_scatter: Callable[..., Tensor] = _define(
    "reduce_scatter(Tensor tensor, str op, str group, SymInt size) -> Tensor",
    lambda tensor, op, key, size: _rows(tensor, tensor.shape[0] // size),
    lambda group, output, tensor, op, *_: group.reduce_scatter_single(output, tensor, ReduceOp[op]),
    lambda grad, tensor, op, key, size: _to_inputs(
        lambda linear: all_gather(grad / size if linear == "AVG" else grad, key, size),
        tensor,
        op,
        key,
    ),
)
all_to_all: Callable[..., Tensor] = _define(
    "all_to_all(Tensor tensor, SymInt[]? receive, SymInt[]? send, str group) -> Tensor",
    lambda tensor, receive, send, key: _rows(tensor, sum(receive) if receive else tensor.shape[0]),
    lambda group, output, tensor, receive, send, key: group.all_to_all_single(
        output, tensor, receive, send
    ),
    lambda grad, tensor, receive, send, key: all_to_all(grad, send, receive, key),
)
broadcast: Callable[..., Tensor] = _define(
    "broadcast(Tensor tensor, int src, str group) -> Tensor",
    _copy,
    lambda group, output, tensor, src, key: group.broadcast(output, src),
    lambda grad, tensor, src, key: _reduce(grad, src, key),
)
_reduce: Callable[..., Tensor] = _define(
    "reduce(Tensor tensor, int dst, str group) -> Tensor",
    _copy,
    _reduce_into,
    lambda grad, tensor, dst, key: broadcast(grad, dst, key),
)


def _traced_function(tensor: Tensor, op: Any = SUM, group: Any = None) -> None:
    tensor.copy_(all_reduce(tensor, op_name(op), group_key(group)[0]))


def _traced_method(self: Backend, tensor: Tensor, op: Any = SUM) -> None:
    _traced_function(tensor, op, self)


internals.compile_as(functions.inference_all_reduce, _traced_function)
internals.compile_as(Backend.inference_all_reduce, _traced_method)
