"""The primitives as calls on one of torch's process groups, whichever library is behind it."""

import abc
import functools
import re
from collections.abc import Callable
from datetime import timedelta
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.distributed import PrefixStore, Store
from torch.distributed import distributed_c10d as c10d

from commbackend import Backend, ReduceOp

# The dtypes that all three libraries carry and reduce. The framework lowers the others to these.
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGERS = (torch.uint8, torch.int8, torch.int32, torch.int64)

_TORCH_OPS = {op: c10d.ReduceOp(getattr(c10d.ReduceOp, op.name)) for op in ReduceOp}


class TorchBackend(Backend):
    """A subclass creates the process group, and says how to wait and how to send."""

    #: The reduce ops that the library gets right, for `FLOATS` and for `INTEGERS`.
    _float_ops: ClassVar[tuple[ReduceOp, ...]]
    _integer_ops: ClassVar[tuple[ReduceOp, ...]]

    _group: Any = None

    @abc.abstractmethod
    def _create_group(self, store: Store, rank: int, size: int, timeout: timedelta) -> Any:
        """One of torch's process groups, which torch.distributed knows nothing of."""

    @abc.abstractmethod
    def _wait(self, work: Any) -> None:
        """Waits for a collective, on the host or on the current stream."""

    def do_connect(self) -> None:
        # The library would wait out the whole timeout for a peer that failed before this point.
        self.share("ready")
        self._group = self._new_group("group", self.rank, self.size)

    def can_move(self, dtype: torch.dtype) -> bool:
        return dtype in FLOATS or dtype in INTEGERS

    def can_reduce(self, dtype: torch.dtype, op: ReduceOp) -> bool:
        if dtype in FLOATS:
            return op in self._float_ops
        return dtype in INTEGERS and op in self._integer_ops

    def do_all_reduce(self, tensor: Tensor, op: ReduceOp) -> None:
        self._run(self._group.allreduce, [tensor], self._reducing(c10d.AllreduceOptions, op))

    def do_reduce(self, tensor: Tensor, op: ReduceOp, root: int) -> None:
        self._run(self._group.reduce, [tensor], self._reducing(c10d.ReduceOptions, op, root))

    def do_broadcast(self, tensor: Tensor, root: int) -> None:
        self._run(self._group.broadcast, [tensor], options(c10d.BroadcastOptions, root=root))

    def do_all_gather(self, output: Tensor, input: Tensor) -> None:
        start = self._method("all_gather_single", "_allgather_base")
        self._run(start, output, input, options(c10d.AllgatherOptions))

    def do_all_to_all_single(self, output: Tensor, input: Tensor) -> None:
        start = self._method("all_to_all_single", "alltoall_base")
        self._run(start, output, input, [], [], options(c10d.AllToAllOptions))

    def _reducing(self, kind: Callable[[], Any], op: ReduceOp, root: int | None = None) -> Any:
        """The options of a reduction."""
        return options(kind, op, root)

    def _new_group(self, name: str, rank: int, size: int) -> Any:
        store, timeout = PrefixStore(name, self.store), timedelta(seconds=self.timeout)
        return self._create_group(store, rank, size, timeout)

    def _method(self, name: str, older_name: str) -> Any:
        return getattr(self._group, name, None) or getattr(self._group, older_name)

    def _run(self, start: Callable[..., Any], *arguments: Any) -> None:
        try:
            if (work := start(*arguments)) is not None:
                self._wait(work)
        except RuntimeError as error:
            raise self._translate(error) from error

    def _translate(self, error: RuntimeError) -> Exception:
        return translate(error)


@functools.cache
def options(kind: Callable[[], Any], op: ReduceOp | None = None, root: int | None = None) -> Any:
    """A call's options. It is never async to torch: the framework has chosen the stream."""
    result = kind()
    result.asyncOp = False
    if op is not None:
        result.reduceOp = _TORCH_OPS[op]
    if root is not None:
        result.rootRank = root
    return result


def translate(error: RuntimeError) -> Exception:
    """The built-in error that makes the framework look for the rank at fault."""
    if isinstance(error, torch.OutOfMemoryError):
        return MemoryError(str(error))
    # Gloo opens with a line of its own source, and closes with advice that fits no case.
    text = re.sub(r"^\[\S+:\d+\] |\. This is typically.*", "", str(error), flags=re.DOTALL)
    timed_out = re.search(r"timed out|timeout(?! caused)", text, re.IGNORECASE)
    return TimeoutError(text) if timed_out else ConnectionError(text)
