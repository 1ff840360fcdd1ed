"""Calls that are made while `make_fx`, `jit.trace` or fake tensors capture a program.

Those tracers see only torch's operators. So a call is recorded as an operator that takes its
tensors and a JSON recipe of its other arguments, and that makes the real call when it runs.
"""

import itertools
import json
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._base import torch_internals as internals
from .._base.arithmetic import AnyReduceOp, ReduceOp, as_reduce_op
from .._base.errors import CommError, UnsupportedError
from .._base.torch_internals import count_dispatch_modes, is_jit_tracing
from .work import Callback, Handle

#: Makes a call of the op with this name and these arguments, on one group.
Replay = Callable[..., Any]

_WAIT = "wait"
_groups: "weakref.WeakValueDictionary[int, Replay]" = weakref.WeakValueDictionary()
_started: dict[int, Handle] = {}
_numbers = itertools.count()


def is_capturing() -> bool:
    if count_dispatch_modes():
        keys = internals.DispatchModeKey
        if any(internals.get_dispatch_mode(key) is not None for key in (keys.PROXY, keys.FAKE)):
            return True
    return is_jit_tracing()  # type: ignore[no-any-return]


def capture(replay: Replay, ranks: Sequence[int], op: str, arguments: Sequence[Any]) -> Any:
    """Returns what the call would. `arguments` end with `async_op`; `ranks` are the group's."""
    async_op, sender = arguments[-1], None
    if op.startswith("recv") and not async_op:
        _, _, peer, group_peer, _ = arguments
        if peer is None and group_peer is None:
            raise UnsupportedError(f"a traced {op} cannot learn its peer; name one")
        sender = peer if group_peer is None else ranks[group_peer]
    tensors: list[Tensor] = []

    def encode(value: Any) -> dict[str, Any]:
        if isinstance(value, Tensor):
            tensors.append(value)
            return {"tensor": len(tensors) - 1}
        if isinstance(value, AnyReduceOp):
            return {"op": as_reduce_op(value).name}
        raise TypeError(f"{op} cannot be traced with the argument {value!r}")

    _groups[id(replay)] = replay
    number = next(_numbers)
    recipe = json.dumps([op, number, id(replay), arguments], default=encode)
    _record(recipe, tensors)
    return CapturedWork(op, tensors, number) if async_op else sender


class CapturedWork(Handle):
    def __init__(self, name: str, tensors: list[Tensor], number: int) -> None:
        super().__init__(name, tensors)
        self._number = number

    def wait_for(self, seconds: float | None) -> bool:
        _record(json.dumps([_WAIT, self._number, None, []]), self.result)
        return True

    def is_completed(self) -> bool:
        raise UnsupportedError(f"a traced {self.name} cannot be polled; call wait()")

    def when_done(self, callback: Callback) -> None:
        self.wait()
        callback(None)


def _record(recipe: str, tensors: list[Tensor]) -> None:
    operators = torch.ops.commbackend
    with torch.no_grad():
        (operators.call_in_jit if is_jit_tracing() else operators.call)(recipe, tensors)


def _run(recipe: str, tensors: list[Tensor]) -> None:
    def decode(value: dict[str, Any]) -> Any:
        return tensors[value["tensor"]] if "tensor" in value else ReduceOp[value["op"]]

    op, number, group, arguments = json.loads(recipe, object_hook=decode)
    if op == _WAIT:
        if work := _started.pop(number, None):
            work.wait()
    elif group not in _groups:
        raise CommError(f"the group of this traced {op} has been destroyed")
    elif isinstance(work := _groups[group](op, *arguments), Handle):
        _started[number] = work


_library = torch.library.Library("commbackend", "FRAGMENT")
_library.define("call(str recipe, Tensor(a!)[] tensors) -> ()")
# The JIT would drop a call whose tensors nothing reads, as with a send.
_library.define("call_in_jit(str recipe, Tensor[] tensors) -> ()", alias_analysis="CONSERVATIVE")
for _name in ("call", "call_in_jit"):
    _library.impl(_name, _run, "CompositeExplicitAutograd")
torch.library.register_fake("commbackend::call", lambda recipe, tensors: None, lib=_library)
torch.fx.node.has_side_effect(torch.ops.commbackend.call.default)
