"""`Op`, a row of the op table, and `Call`, a checked call of one."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from torch import Tensor

from .._base.arithmetic import ReduceOp, dtype_name
from .._base.dense import (
    LazyStaging,
    Staging,
    are_apart,
    flat_views,
    is_lazy,
    is_part_of,
    may_overlap,
    share_elements,
    writing,
)
from .._base.pins import pinned
from .checks import Checks

Tensors = Sequence[Tensor]
#: Acts on flat stand-ins for a call's outputs and inputs.
Action = Callable[["Call", Tensors, Tensors], None]


def keep_values(call: "Call", outputs: Tensors, inputs: Tensors) -> None:
    """For an in-place op that is switched off: the tensors stay as they are."""


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    #: The switch that turns it off.
    family: str
    #: Takes the op, its `Checks` and its arguments but for `async_op`, and returns a `Call`.
    check: Callable[..., "Call"]
    #: Runs its primitive.
    exchange: Action
    #: Runs in place of `exchange` when the op is switched off, to give the outputs defined values.
    leave: Action = keep_values
    #: The tensors whose sizes every rank knows and must agree on, if there are any.
    sized_by: Literal["inputs", "outputs"] | None = "inputs"
    #: Whether what one rank sends another can differ in size from pair to pair.
    uneven: bool = False
    #: Whether no rank can end it before every rank has begun it.
    meets: bool = False
    #: Whether each of its `sized_by` tensors may be this rank's part of its counterpart.
    in_place: bool = False
    #: Whether it takes lists of tensors, as many calls in one.
    coalesced: bool = False
    #: The coalesced op that neighbouring calls of it in a block become.
    fused: "Op | None" = None


class Watcher(Protocol):
    """The observers that follow a call. Leaving its `with` block ends the call."""

    def begin(self, call: "Call") -> None: ...
    def end(self, error: BaseException | None) -> None: ...
    def __enter__(self) -> object: ...
    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None: ...


class Provenance(NamedTuple):
    """Where in the program a call was made. The recorder notes it on the caller's thread."""

    line: str | None = None
    step: int = 0
    #: The number of the DDP model whose bucket it reduces, from 1.
    model: int = 0
    has_pickles: bool = False


class Call:
    """A checked call that has not run yet. An in-place op has one list as outputs and inputs."""

    reduce_op: ReduceOp | None = None
    factor: Any = None  # PREMUL_SUM's
    root: int | None = None  # or the peer of a transfer; relative to the group
    splits: tuple[list[int], list[int]] | None = None  # the elements to receive, and to send
    holds_host = False  # on an accelerator: it returns only once the device has done it
    timeout: float | None = None  # in place of the group's
    off = False
    internal = False  # the framework's own exchange: never off, never queued
    may_fuse = True
    watch: Watcher | None = None
    note = Provenance()
    needs_outputs = False  # its watch reads them, so it must end when they are ready and untouched
    is_wrapped = False  # one of torch's own backends runs it
    sender: int | None = None  # of a receive that has ended; relative to the group
    _result: Tensors = ()  # the caller's own tensors, once stand-ins have taken their place

    def __init__(
        self, op: Op, checks: Checks, outputs: Tensors, inputs: Tensors, root: int | None = None
    ) -> None:
        self.op, self.family, self.name, self.root = op, op.family, checks.name, root
        self.outputs, self.inputs = outputs, inputs
        self.tensors = inputs if outputs is inputs else [*outputs, *inputs]
        self.transport = checks.transport(self.tensors)
        if outputs and not (len(outputs) == 1 and outputs[0].is_contiguous()):
            checks.writable(outputs)

    @property
    def result(self) -> list[Tensor]:
        """The value of its future."""
        return list(self._result or self.outputs or self.inputs)

    @property
    def sent(self) -> Tensors:
        """Its inputs, less a broadcast's buffer on the ranks that only receive."""
        receives_only = self.op.family == "broadcast" and self.root != self.transport.rank
        return () if receives_only else self.inputs

    @property
    def global_root(self) -> int | None:
        return None if self.root is None else self.transport.ranks[self.root]

    def describe(self) -> str:
        tensors = self.inputs or self.outputs
        facts = [self.reduce_op.name] if self.reduce_op else []
        if tensors:
            facts.append(dtype_name(tensors[0].dtype))
            facts.append(f"{sum(tensor.numel() for tensor in tensors)} elements")
        if self.root is not None:
            facts.append(f"{'peer' if self.family == 'p2p' else 'root'} {self.global_root}")
        return f"{self.name}({', '.join(facts)})"

    __str__ = describe

    def signature(self) -> tuple[object, ...]:
        """What is the same on every rank of a correct program, whichever form of the op it uses."""
        sized = getattr(self, self.op.sized_by) if self.op.sized_by else ()
        counts = [tensor.numel() for tensor in sized]
        if self.op.uneven and len(set(counts)) == 1:
            del counts[1:]
        dtypes = [*dict.fromkeys(dtype_name(tensor.dtype) for tensor in self.tensors)]
        return self.family, self.reduce_op and self.reduce_op.name, self.global_root, dtypes, counts

    def fusion_key(self) -> Hashable:
        """Neighbours with equal keys, other than None, can become one call."""
        if self.off or not self.may_fuse or not self.tensors or self.factor is not None:
            return None
        fused = self.op if self.op.coalesced else self.op.fused
        return fused and (fused, self.reduce_op, self.root, self.transport)

    def pin(self) -> None:
        """Keeps the tensors' memory allocated, for a call that goes on in the background."""
        if self.tensors and self.tensors[0].is_cpu and not self._result:
            self._result, in_place = self.result, self.outputs is self.inputs
            self.inputs = [*map(pinned, self.inputs)]
            self.outputs = self.inputs if in_place else [*map(pinned, self.outputs)]
            self.tensors = self.inputs if in_place else [*self.outputs, *self.inputs]

    def flat_sides(self) -> tuple[Tensors, Tensors] | None:
        """Its outputs and inputs as flat views of the caller's memory, if no copy is needed."""
        tensors = self.tensors
        views = None if tensors and is_lazy(tensors[0]) else flat_views(tensors)
        if views is None or self.factor is not None:
            return None
        if self.outputs is self.inputs:
            return views, views
        count = len(self.outputs)
        if 0 < count < len(views) and not are_apart(views) and self._inputs_at_risk():
            return None
        return views[:count], views[count:]

    def run(self) -> None:
        """Hands the op flat tensors: the caller's own memory where that will do, else copies."""
        act = self.op.leave if self.off else self.op.exchange
        if sides := self.flat_sides():
            return act(self, *sides)
        with writing(self.tensors):  # inputs too: the defaults write to empty views of them
            self._run_on_copies(act)

    def _run_on_copies(self, act: Action) -> None:
        staging = LazyStaging() if any(map(is_lazy, self.tensors)) else Staging()
        scales = self.factor is not None and not self.off
        if self.outputs is self.inputs:
            outputs = inputs = [staging.output(tensor, True) for tensor in self.outputs]
        else:
            private = scales or self._inputs_at_risk()
            inputs = [staging.input(tensor, private) for tensor in self.inputs]
            outputs = [staging.output(tensor) for tensor in self.outputs]
        for input in inputs if scales else ():
            input.mul_(self.factor)
        act(self, outputs, inputs)
        staging.write_back()

    def _inputs_at_risk(self) -> bool:
        if not may_overlap(self.outputs, self.inputs):
            return False
        if not self.op.in_place:
            return True
        parts, wholes = (self.inputs, self.outputs)[:: 1 if self.op.sized_by == "inputs" else -1]
        pairs = zip(parts, wholes, strict=True)
        in_place = all(is_part_of(part, whole, self.transport.rank) for part, whole in pairs)
        return not in_place or share_elements(wholes)


def for_each_dtype(exchange: Action) -> Action:
    """A coalesced op's exchange, from that for tensors of one dtype."""

    def exchange_each(call: Call, outputs: Tensors, inputs: Tensors) -> None:
        for dtype in dict.fromkeys(tensor.dtype for tensor in inputs):
            alike = [[t for t in side if t.dtype == dtype] for side in (outputs, inputs)]
            exchange(call, *alike)

    return exchange_each
