"""`mpi`: MPI's nonblocking collectives, behind a check that the ranks' calls match."""

import array
import importlib.metadata
import importlib.util
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from commbackend import Backend, CommError, CommTimeoutError, ReduceOp
from commbackend.plugin import CallTally, Matcher, Message, Rendezvous, Transfer

from . import _rendezvous
from ._library import MESSAGE_BYTES, load, memory, messages
from ._link import Link, end_job_at_exit
from ._mailbox import Mailbox

# MPI takes a scratch copy of what it reduces.
_REDUCE_BYTES = 8 << 20
# Up to here, gathering every rank's whole tensor beats two rounds.
_GATHER_BYTES = 32 << 10

_FLOATS = {torch.float32: "FLOAT", torch.float64: "DOUBLE"}
_INTEGERS = {torch.int32: "INT32_T", torch.int64: "INT64_T"}
_FLOAT_OPS = {ReduceOp.SUM: "SUM", ReduceOp.PRODUCT: "PROD"}
_INTEGER_OPS = _FLOAT_OPS | {op: op.name for op in ReduceOp if op.value >= ReduceOp.MIN.value}
# What is left to MPI. It has no half types, and does not say what MIN and MAX do with a NaN, nor
# whether a sum of narrow integers wraps.
_NATIVE = {
    (dtype, op): (type_name, op_name)
    for dtypes, ops in ((_FLOATS, _FLOAT_OPS), (_INTEGERS, _INTEGER_OPS))
    for dtype, type_name in dtypes.items()
    for op, op_name in ops.items()
}
_REDUCED = (
    *_FLOATS,
    *_INTEGERS,
    torch.float16,
    torch.bfloat16,
    torch.uint8,
    torch.int8,
    torch.int16,
)
# As bytes these would move just as well, but a receive could not compare their dtypes.
_CARRIED = (
    *_REDUCED,
    *(torch.bool, torch.uint16, torch.uint32, torch.uint64, torch.complex64, torch.complex128),
)


class MPIBackend(Backend):
    """CPU tensors, between ranks that mpirun started. `auto` never picks it."""

    compares_calls = True

    _mailbox: Mailbox

    @classmethod
    def unavailable_reason(cls) -> str | None:
        if importlib.util.find_spec("mpi4py"):
            return None
        return "mpi4py is not installed; pip install 'commbackend[mpi]'"

    @classmethod
    def details(cls) -> Mapping[str, str]:
        return {"mpi4py": importlib.metadata.version("mpi4py")}

    @classmethod
    def rendezvous(cls, timeout: float) -> Rendezvous | None:
        return _rendezvous.find(timeout)

    def do_connect(self) -> None:
        self._tally = CallTally(self.rank)
        self._link = Link(self)
        self._mailbox = Mailbox(self._link, Matcher(self))

    def do_set_timeout(self, seconds: float) -> None:
        self._link.timeout = seconds

    def do_abort(self, cause: CommError) -> None:
        self._link.raise_alarm()
        if isinstance(cause, CommTimeoutError):
            end_job_at_exit()

    def do_close(self) -> None:
        if hasattr(self, "_mailbox"):
            self._mailbox.close()

    def do_announce(self, call: tuple[object, ...]) -> None:
        self._tally.announced = call

    def do_skip(self) -> None:
        self._tally.skip()

    def can_move(self, dtype: torch.dtype) -> bool:
        return dtype in _CARRIED

    def can_reduce(self, dtype: torch.dtype, op: ReduceOp) -> bool:
        # Declining AVG on floats makes the framework use MPI's SUM, and then divide.
        return dtype in _REDUCED and not (dtype in _FLOATS and op is ReduceOp.AVG)

    def do_isend(self, tensor: Tensor, dst: int, tag: int) -> Transfer:
        return self._mailbox.send(Message(True, tensor, dst, tag))

    def do_irecv(self, tensor: Tensor, src: int | None, tag: int) -> Transfer:
        return self._mailbox.receive(Message(False, tensor, src, tag))

    def do_batch(self, messages: Sequence[Message]) -> list[Transfer]:
        mailbox = self._mailbox
        return [mailbox.send(each) if each.is_send else mailbox.receive(each) for each in messages]

    def do_barrier(self) -> None:
        self._agree(("barrier",))

    def do_broadcast(self, tensor: Tensor, root: int) -> None:
        self._agree(("broadcast", tensor.dtype, tensor.numel(), root))
        for piece in messages(tensor):
            self._link.complete([self._link.comm.Ibcast(piece, root)], tensor)

    def do_all_gather(self, output: Tensor, input: Tensor) -> None:
        if output.nbytes > MESSAGE_BYTES:
            super().do_all_gather(output, input)
            return
        self._agree(("all_gather", input.dtype, input.numel()))
        if input.numel():
            output.view(self.size, -1)[self.rank].copy_(input)
            request = self._link.comm.Iallgather(load().IN_PLACE, memory(output))
            self._link.complete([request], output)

    def do_all_to_all(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        me, link = self.rank, self._link
        self._agree(("all_to_all",), outputs, inputs)
        requests = [
            start(piece, peer, link.collective_tag)
            for start, tensors in ((link.comm.Irecv, outputs), (link.comm.Isend, inputs))
            for peer in (*range(me + 1, self.size), *range(me))
            for piece in messages(tensors[peer])
        ]
        link.complete(requests, (outputs, inputs))
        outputs[me].copy_(inputs[me])

    def do_all_reduce(self, tensor: Tensor, op: ReduceOp) -> None:
        self._agree(("all_reduce", op.name, tensor.dtype, tensor.numel()))
        if (tensor.dtype, op) not in _NATIVE:
            self._all_reduce_by_moves(tensor, op)
            return
        mpi, link, whole = load(), self._link, memory(tensor)
        datatype, operation = (getattr(mpi, name) for name in _NATIVE[tensor.dtype, op])
        for start in range(0, len(whole), _REDUCE_BYTES):
            piece = [whole[start : start + _REDUCE_BYTES], datatype]
            link.complete([link.comm.Iallreduce(mpi.IN_PLACE, piece, operation)], tensor)

    def do_reduce(self, tensor: Tensor, op: ReduceOp, root: int) -> None:
        self._agree(("reduce", op.name, tensor.dtype, tensor.numel(), root))
        super().do_reduce(tensor, op, root)

    def do_reduce_scatter(self, output: Tensor, input: Tensor, op: ReduceOp) -> None:
        self._agree(("reduce_scatter", op.name, output.dtype, output.numel()))
        super().do_reduce_scatter(output, input, op)

    def _all_reduce_by_moves(self, tensor: Tensor, op: ReduceOp) -> None:
        part = tensor.numel() // self.size if tensor.nbytes > _GATHER_BYTES else 0
        even, rest = tensor[: part * self.size], tensor[part * self.size :]
        if part:
            own = even.view(self.size, part)[self.rank]
            super().do_reduce_scatter(own, even, op)
            self.do_all_gather(even, own)
        if rest.numel():
            super().do_all_reduce(rest, op)

    def _agree(self, call: object, *parts: Sequence[Tensor]) -> None:
        """A barrier that raises if the calls differ, where MPI could hang or give wrong numbers."""
        mpi, link = load(), self._link
        if link.broken:
            raise ConnectionError(link.broken)
        total = array.array("q", [self._tally.enter(call, *parts)])
        link.complete([link.comm.Iallreduce(mpi.IN_PLACE, [total, mpi.INT64_T])], total)
        self._tally.check(total[0], self.size)
