"""Every op as one of XLA's four collectives, which all the members must call alike.

A rank's own part (padding, or picking its slice) stays outside the collective. Nothing here
imports torch-xla until the backend is used.
"""

import contextlib
import importlib.metadata
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from commbackend import (
    Backend,
    BackendUnavailableError,
    CommError,
    MismatchError,
    ReduceOp,
    UnsupportedError,
)
from commbackend.plugin import Rendezvous, Transfer, parse_bool

from ._replica_groups import parse_partition
from ._roll_call import RollCall

_NO_P2P = "XLA has no send or receive that the other replicas stay out of; use all_to_all"


class _AmongReplicas:
    """A priority only once XLA has been launched, since starting it claims the machine's chips."""

    def __get__(self, instance: object, owner: type) -> int | None:
        xla = getattr(sys.modules.get("torch_xla"), "_XLAC", None)
        is_running = xla and xla._xla_runtime_is_initialized()
        return 100 if xla and is_running and xla._xla_get_replication_devices_count() > 1 else None


class XLABackend(Backend):
    """TPUs and XLA's other devices, one replica to a rank."""

    device_types = ("xla",)
    priority = _AmongReplicas()
    async_mode = "inline"
    option_parsers: ClassVar[Mapping[str, Callable[[str], Any]]] = {
        "lazy": parse_bool,
        "pin_layout": parse_bool,
        "replica_groups": parse_partition,
    }
    unsupported: ClassVar[Mapping[str, str]] = {"p2p": _NO_P2P}

    _roll_call: RollCall | None = None

    @classmethod
    def unavailable_reason(cls) -> str | None:
        version = cls.details().get("torch-xla")
        if version is None:
            return "torch-xla is not installed; pip install 'commbackend[xla]'"
        release = ".".join(version.split(".")[:2])
        if not torch.__version__.startswith(f"{release}."):
            return f"torch-xla {version} needs torch {release}, not {torch.__version__}"
        return None

    @classmethod
    def details(cls) -> Mapping[str, str]:
        try:
            return {"torch-xla": importlib.metadata.version("torch-xla")}
        except importlib.metadata.PackageNotFoundError:
            return {}

    @classmethod
    def rendezvous(cls, timeout: float) -> Rendezvous | None:
        from . import _launch

        return _launch.rendezvous()

    def do_connect(self) -> None:
        from . import _launch
        from ._collectives import Collectives
        from ._graphs import Graphs

        self.device = _launch.device()
        if obstacle := _launch.obstacle():
            raise BackendUnavailableError(f"xla is unavailable: {obstacle}")
        self._roll_call = RollCall(self)
        self._graphs = Graphs(self.device)
        self._lazy = self.options.get("lazy", not _launch.on_cpu())
        self._run_now = not self._lazy
        groups = _launch.replica_groups(self)
        pin_layout = self.options.get("pin_layout", False)
        own = {"lazy": self._lazy, "pin_layout": pin_layout, "replica_groups": groups}
        for theirs in self.share(own):
            if differing := [f"{name}=..." for name in own if theirs[name] != own[name]]:
                text = f"the ranks of group {self.group_name!r} differ in xla({differing[0]})"
                raise MismatchError(text)
        self._collectives = Collectives(groups, self.size, self.rank, self.device, pin_layout)
        _launch.when_thread_ends(self._roll_call.leave)

    def do_abort(self, cause: CommError) -> None:
        if self._roll_call:
            self._roll_call.fail(cause)

    def do_close(self) -> None:
        if self._roll_call:
            self._roll_call.leave()

    def do_set_timeout(self, seconds: float) -> None:
        assert self._roll_call
        self._roll_call.timeout = seconds

    def do_skip(self) -> None:
        assert self._roll_call
        self._roll_call.skip()

    @contextlib.contextmanager
    def eager(self) -> Iterator[None]:
        before, self._run_now = self._run_now, True
        try:
            yield
        finally:
            self._run_now = before

    def do_isend(self, tensor: Tensor, dst: int, tag: int) -> Transfer:
        raise UnsupportedError(_NO_P2P)

    def do_irecv(self, tensor: Tensor, src: int | None, tag: int) -> Transfer:
        raise UnsupportedError(_NO_P2P)

    def do_barrier(self) -> None:
        self._meet("barrier()")

    def do_all_reduce(self, tensor: Tensor, op: ReduceOp) -> None:
        call = self._describe("all_reduce", tensor, op)
        tensor.copy_(self._exchange(call, self._collectives.all_reduce, tensor, op))

    def do_reduce(self, tensor: Tensor, op: ReduceOp, root: int) -> None:
        call = self._describe("reduce", tensor, op, root)
        total = self._exchange(call, self._collectives.all_reduce, tensor, op)
        if self.rank == root:
            tensor.copy_(total)
        else:
            self._graphs.keep(total)

    def do_reduce_scatter(self, output: Tensor, input: Tensor, op: ReduceOp) -> None:
        self._reduce_scatter(self._describe("reduce_scatter", input, op), output, input, op)

    def do_reduce_scatter_list(
        self, output: Tensor, inputs: Sequence[Tensor], op: ReduceOp
    ) -> None:
        counts = [input.numel() for input in inputs]
        call = self._describe("reduce_scatter", output, op, counts=counts)
        self._reduce_scatter(call, output, _join(inputs, max(counts)), op)

    def do_broadcast(self, tensor: Tensor, root: int) -> None:
        call = self._describe("broadcast", tensor, root=root)
        offer = tensor if self.rank == root else torch.zeros_like(tensor)
        values = self._exchange(call, self._collectives.merge, offer)
        if self.rank == root:
            self._graphs.keep(values)
        else:
            tensor.copy_(values)

    def do_broadcast_coalesced(self, tensors: Sequence[Tensor], root: int) -> None:
        # Not packed: views of one tensor cut a block where they are written, so not on the root.
        for tensor in tensors:
            self.do_broadcast(tensor, root)

    def do_all_gather(self, output: Tensor, input: Tensor) -> None:
        call = self._describe("all_gather", input)
        output.copy_(self._exchange(call, self._collectives.all_gather, input))

    def do_all_gather_list(self, outputs: Sequence[Tensor], input: Tensor) -> None:
        counts = [output.numel() for output in outputs]
        call = self._describe("all_gather", input, counts=counts)
        padded = _join([input], max(counts))
        _split(self._exchange(call, self._collectives.all_gather, padded), outputs)

    def do_gather(self, outputs: Sequence[Tensor], input: Tensor, root: int) -> None:
        call = self._describe("gather", input, root=root)
        rows = self._exchange(call, self._collectives.all_gather, input)
        if self.rank == root:
            _split(rows, outputs)
        else:
            self._graphs.keep(rows)

    def do_scatter(self, output: Tensor, inputs: Sequence[Tensor], root: int) -> None:
        call, count = self._describe("scatter", output, root=root), output.numel()
        offer = _join(inputs, count) if inputs else output.new_zeros(count * self.size)
        _take(output, self._all_to_all(call, offer), root * count)

    def do_all_to_all_single(self, output: Tensor, input: Tensor) -> None:
        output.copy_(self._all_to_all(self._describe("all_to_all_single", input), input))

    def do_all_to_all(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        # XLA's parts are all of one size, and only the hosts together know the largest.
        call = f"all_to_all({_dtype_name(inputs[0])})"
        counts = self._meet(call, [[t.numel() for t in side] for side in (inputs, outputs)])
        for src, (sends, _) in enumerate(counts):
            for dst, count in enumerate(sends):
                if count != (expected := counts[dst][1][src]):
                    pair = self.ranks[src], self.ranks[dst]
                    raise MismatchError(
                        f"{call} on group {self.group_name!r}: rank {pair[0]} sends {count} "
                        f"elements to rank {pair[1]}, which expects {expected}",
                        pair,
                    )
        rows = self._all_to_all(call, _join(inputs, max(max(sends) for sends, _ in counts)))
        _split(rows, outputs)
        if not any(output.numel() for output in outputs):
            self._graphs.keep(rows)

    def _reduce_scatter(self, call: str, output: Tensor, input: Tensor, op: ReduceOp) -> None:
        collectives = self._collectives
        if collectives.is_regular:
            total, start = self._exchange(call, collectives.reduce_scatter, input, op), 0
        else:
            total = self._exchange(call, collectives.all_reduce, input, op)
            start = self.rank * input.numel() // self.size
        _take(output, total, start)
        if not output.numel():
            self._graphs.keep(total)

    def _all_to_all(self, call: str, input: Tensor) -> Tensor:
        if self._collectives.is_regular:
            return self._exchange(call, self._collectives.all_to_all, input)
        everything = self._exchange(call, self._collectives.all_gather, input)
        by_sender = everything.view(self.size, self.size, input.numel() // self.size)
        return by_sender[:, self.rank].reshape(-1)

    def _exchange(
        self, call: str, collective: Callable[..., Tensor], input: Tensor, *arguments: Any
    ) -> Tensor:
        """The result of `collective(input, *arguments)`, which is a node in a graph if lazy."""
        is_local = self.size == 1 or not input.numel()
        if not self._run_now:
            return input if is_local else collective(input, *arguments)
        if is_local:
            self._meet(call)
            return input
        self._graphs.compute([input], and_the_rest=not self._lazy)
        self._meet(call)
        return self._graphs.run_alone(lambda: collective(input, *arguments))

    def _meet(self, call: str, note: Any = None) -> list[Any]:
        assert self._roll_call
        return self._roll_call.hold(call, note)

    def _describe(
        self,
        name: str,
        tensor: Tensor,
        op: ReduceOp | None = None,
        root: int | None = None,
        counts: Sequence[int] | None = None,
    ) -> str:
        facts = [op.name] if op else []
        facts += [_dtype_name(tensor), f"{counts or tensor.numel()} elements"]
        facts += [] if root is None else [f"root {self.ranks[root]}"]
        return f"{name}({', '.join(facts)})"


def _dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _join(parts: Sequence[Tensor], width: int) -> Tensor:
    """The parts in a row, each padded to `width` elements."""
    pieces = [piece for part in parts for piece in (part, part.new_zeros(width - part.numel()))]
    return torch.cat([piece for piece in pieces if piece.numel()] or pieces)


def _split(joined: Tensor, outputs: Sequence[Tensor]) -> None:
    """Undoes `_join`, into `outputs`."""
    for index, output in enumerate(outputs):
        _take(output, joined, index * joined.numel() // len(outputs))


def _take(output: Tensor, source: Tensor, start: int) -> None:
    if output.numel():
        output.copy_(source[start : start + output.numel()])
