"""`BridgeGroup`: a torch ProcessGroup whose every call is a call on a `Backend`.

torch's C++ finds these methods by name, and several have had two names. Callers pass either lists
of one tensor with an options object, or a bare tensor with the root and the op as arguments.
"""

# One method here stands for several overloads of the base class.
# mypy: disable-error-code="override, assignment"

from collections.abc import Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._arithmetic import ReduceOp
from .._backend import SUM, Backend
from .._errors import CommTimeoutError
from .._work import Work, finished
from .never_off import in_object_collective, never_off
from .sparse import all_reduce_sparse
from .work import DONE, BridgeWork, all_of

NAME = "commbackend"

Tensors = Sequence[Tensor]

_OPS = {getattr(dist.ReduceOp, op.name).value: op for op in ReduceOp}


class BridgeGroup(dist.ProcessGroup):
    def __init__(self, backend: Backend, store: dist.Store) -> None:
        super().__init__(backend.rank, backend.size)  # type: ignore[call-arg]
        self.backend, self._store = backend, store
        #: Whether a DDP hook in Python has taken a future, whose callbacks may make calls.
        self.has_python_hook = False
        self._name = self._description = ""
        self._batch: list[Work] | None = None

    def __repr__(self) -> str:
        return f"<torch process group on {self.backend!r}>"

    # Reductions.

    def allreduce(self, tensors: Any, opts: Any = None, op: Any = SUM) -> dist.Work:
        if self.has_python_hook:
            self._finish_hook()
        tensor = _only(tensors)
        op, async_op = _reduction(opts, op)
        if tensor.is_sparse:
            all_reduce_sparse(self.backend, tensor, op)
            return self._handle(finished("all_reduce", [tensor]))
        return self._handle(self.backend.all_reduce(tensor, op, async_op))

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> dist.Work:
        return self._handle(self.backend.all_reduce_coalesced(tensors, *_reduction(opts)))

    def reduce(self, tensors: Any, opts: Any = None, op: Any = SUM, root: int = 0) -> dist.Work:
        root, async_op = _rooted(opts, root)
        op, _ = _reduction(None if isinstance(opts, int) else opts, op)
        return self._handle(self.backend.reduce(_only(tensors), None, op, async_op, root))

    def reduce_scatter(
        self, outputs: Any, inputs: Any, opts: Any = None, op: Any = SUM
    ) -> dist.Work:
        how = _reduction(opts, op)
        return self._handle(self.backend.reduce_scatter(_only(outputs), _only_list(inputs), *how))

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        return self._handle(self.backend.reduce_scatter_single(output, input, *_reduction(opts)))

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> dist.Work:
        backend, how = self.backend, _reduction(opts)
        if len(outputs) == len(inputs) == 1:  # as from functional collectives
            return self._handle(backend.reduce_scatter_single(outputs[0], inputs[0], *how))
        return self._handle(backend.reduce_scatter_coalesced(outputs, inputs, *how))

    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    # Moving data.

    def broadcast(self, tensors: Any, opts: Any = None, root: int = 0) -> dist.Work:
        root, async_op = _rooted(opts, root)
        backend = self._carrier()
        return self._handle(backend.broadcast(_only(tensors), backend.ranks[root], async_op))

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> dist.Work:
        if self.has_python_hook:
            self._finish_hook()
        work = self._carrier().all_gather(_only_list(outputs), _only(inputs), _is_async(opts))
        return self._handle(work)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        return self._handle(self._carrier().all_gather_single(output, input, _is_async(opts)))

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> dist.Work:
        if len(outputs) == len(inputs) == 1:
            return self.all_gather_single(outputs[0], inputs[0], opts)
        return self._handle(self.backend.all_gather_coalesced(outputs, inputs, _is_async(opts)))

    def allgather_coalesced(
        self, output_lists: Sequence[Tensors], inputs: Tensors, opts: Any = None
    ) -> dist.Work:
        """`output_lists[r][i]` gets rank r's `inputs[i]`."""
        if [len(outputs) for outputs in output_lists] != [len(inputs)] * self.backend.size:
            text = f"a list of {len(inputs)} outputs for each of the {self.backend.size} ranks"
            raise ValueError(f"all_gather_coalesced needs {text}")
        works = [
            self.backend.all_gather(outputs, input, _is_async(opts))
            for input, *outputs in zip(inputs, *output_lists, strict=True)
        ]
        return self._handle(all_of("all_gather_coalesced", [work for work in works if work]))

    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced

    def gather(self, outputs: Any, inputs: Any, opts: Any = None, root: int = 0) -> dist.Work:
        root, async_op = _rooted(opts, root)
        work = self._carrier().gather(_only(inputs), _only_list(outputs), None, async_op, root)
        return self._handle(work)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        parts: Tensors = []
        if _rooted(opts, 0)[0] == self.backend.rank:
            parts = output.view(self.backend.size, *input.shape).unbind()
        return self.gather([parts], [input], opts)

    def scatter(self, outputs: Any, inputs: Any, opts: Any = None, root: int = 0) -> dist.Work:
        root, async_op = _rooted(opts, root)
        work = self._carrier().scatter(_only(outputs), _only_list(inputs), None, async_op, root)
        return self._handle(work)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> dist.Work:
        return self._handle(self.backend.all_to_all(outputs, inputs, _is_async(opts)))

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        opts: Any = None,
    ) -> dist.Work:
        splits = [
            sizes if len(sizes) else None for sizes in (output_split_sizes, input_split_sizes)
        ]
        work = self.backend.all_to_all_single(output, input, splits[0], splits[1], _is_async(opts))
        return self._handle(work)

    alltoall_base = all_to_all_single

    def barrier(self, opts: Any = None) -> dist.Work:
        limit = getattr(opts, "timeout", timedelta())  # negative unless it was set
        timeout = limit if limit > timedelta() else None
        try:
            return self._handle(self.backend.barrier(_is_async(opts), timeout=timeout))
        except CommTimeoutError as error:  # at a barrier, the late rank is often only busy
            remedy = "To wait longer, pass a timeout to init_process_group or new_group."
            raise CommTimeoutError(f"{error}\n{remedy}", error.ranks) from None

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        self.backend.monitored_barrier(timeout, wait_all_ranks)

    def send(self, tensors: Tensors, dstRank: int, tag: int) -> dist.Work:
        return self._handle(self._carrier().isend(_only(tensors), None, tag, dstRank))

    def recv(self, tensors: Tensors, srcRank: int | None, tag: int) -> dist.Work:
        return self._handle(self._carrier().irecv(_only(tensors), None, tag, srcRank))

    def recv_anysource(self, tensors: Tensors, tag: int) -> dist.Work:
        return self.recv(tensors, None, tag)

    # torch's coalescing manager fuses the calls that it can by itself. The rest start as they
    # come: it does not close its block on an exception, and they would be left queued for ever.

    def _start_coalescing(self, device: torch.device) -> None:
        self._batch = []

    def _end_coalescing(self, device: torch.device) -> dist.Work:
        works, self._batch = self._batch or [], None
        return self._handle(all_of("the coalescing block", works))

    # Identity and lifetime. ProcessGroup leaves these to its C++ backends, and we have none.

    def size(self) -> int:
        """In Python, as the compiler of torch 2.8 takes a subclass for an ordinary object."""
        return self.backend.size

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> dist.Store:
        return self._store

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device(kind) for kind in self.backend.device_types]

    def _get_backend(self, device: torch.device) -> Any:
        """torch asks only what its C++ backend can do besides the ops."""
        return SimpleNamespace(
            name=self.getBackendName,
            supports_splitting=False,
            supports_coalescing=False,
            supports_tensor_alloc=lambda device: False,
        )

    def abort(self) -> None:
        self.backend.abort()

    def shutdown(self) -> None:
        self.backend.destroy_process_group()

    def _finish_hook(self) -> None:
        """Lets one bucket's callbacks make their calls before the next bucket makes any.

        They run on another thread, so the order would otherwise differ from rank to rank.
        """
        if torch._C._current_autograd_node() is None:
            return
        for engine, scheduler in list(self.backend._dispatcher._schedulers.items()):
            if engine.async_mode == "thread":
                scheduler.run(lambda: None)

    def _carrier(self) -> Backend:
        """The backend, for an op that torch's object collectives are made of."""
        backend = self.backend
        return (
            never_off(backend) if backend._dispatcher._off and in_object_collective() else backend
        )

    def _handle(self, work: Work | None) -> dist.Work:
        if work is None:
            return DONE
        if self._batch is not None:
            self._batch.append(work)
        return BridgeWork(work, self)


def _only(tensors: Any) -> Any:
    if isinstance(tensors, Tensor):
        return tensors
    if len(tensors) != 1:
        raise ValueError(f"a call takes one tensor from each rank, not {len(tensors)}")
    return tensors[0]


def _only_list(lists: Any) -> Any:
    return _only(lists) if lists and not isinstance(lists[0], Tensor) else lists


def _is_async(opts: Any) -> bool:
    return getattr(opts, "asyncOp", True)


def _reduction(opts: Any, op: Any = SUM) -> tuple[Any, bool]:
    """The op, and whether the call is async."""
    try:
        theirs = opts.reduceOp
    except AttributeError:
        return op if opts is None else opts, True
    return _OPS.get(theirs.op.value, theirs), opts.asyncOp


def _rooted(opts: Any, root: int) -> tuple[int, bool]:
    """The root's rank within the group, and whether the call is async."""
    if opts is None or isinstance(opts, int):
        return root if opts is None else opts, True
    return opts.rootRank, opts.asyncOp
