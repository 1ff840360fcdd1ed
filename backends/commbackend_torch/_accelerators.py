"""NCCL and XCCL. Calls are put on the current stream, and the host waits for none of them."""

import importlib
import importlib.metadata
import itertools
import os
import socket
import threading
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d

from commbackend import BackendUnavailableError, CommError, ReduceOp
from commbackend.plugin import Message, Transfer

from ._adapter import TorchBackend, options, translate

_EXACT_OPS = (ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX)
_IPEX = "intel_extension_for_pytorch"


class AcceleratorBackend(TorchBackend):
    """torch creates a process group's communicator at its first call.

    Each pair of ranks gets a process group of its own for sends and receives. So the other ranks
    take no part, a pending transfer holds up no collective, and a batch matches single calls.
    """

    priority = 100
    async_mode = "stream"
    unsupported: ClassVar[Mapping[str, str]] = {
        "tags": "NCCL and XCCL match messages by their order and have no tags; leave tag at 0",
        "any_source": "NCCL and XCCL cannot receive from any source; pass src",
    }
    _float_ops: ClassVar[tuple[ReduceOp, ...]] = _EXACT_OPS
    _integer_ops = _EXACT_OPS

    _aborted = False
    _fusing = False  # within a grouped call, only the whole has a work to wait for

    def do_connect(self) -> None:
        self._pairs: dict[int, Any] = {}
        self._last_receives: dict[int, Any] = {}
        # A grouped call is state of the process group, which two threads must not share.
        self._pairs_lock = threading.Lock()
        self.device = self._bind_device()
        super().do_connect()

    def do_abort(self, cause: CommError) -> None:
        if self._group is not None and not self._aborted:
            self._aborted = True
            for group in [*self._pairs.values(), self._group]:
                group.abort()

    def do_close(self) -> None:
        if self._group is not None and not self._aborted:
            for peer, pair in sorted(self._pairs.items()):
                receive = self._last_receives.get(peer)
                if receive is None or receive.is_completed():
                    pair.shutdown()
                else:  # a shutdown would wait for a send that may never come
                    pair.abort()
            self._group.shutdown()
        self._group, self._pairs, self._last_receives = None, {}, {}

    def do_isend(self, tensor: Tensor, dst: int, tag: int) -> Transfer:
        return self.do_batch([Message(True, tensor, dst, tag)])[0]

    def do_irecv(self, tensor: Tensor, src: int | None, tag: int) -> Transfer:
        return self.do_batch([Message(False, tensor, src, tag)])[0]

    def do_batch(self, messages: Sequence[Message]) -> list[Transfer]:
        def peer_of(message: Message) -> int:
            assert message.peer is not None
            return message.peer

        # A pair's first call blocks until both have made it. In ascending order no cycle can form.
        by_peer = itertools.groupby(sorted(messages, key=peer_of), peer_of)
        try:
            with self._pairs_lock:
                started = {peer: self._exchange(peer, list(batch)) for peer, batch in by_peer}
        except RuntimeError as error:
            raise translate(error) from error
        return [started[peer_of(message)] for message in messages]

    def do_all_to_all(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        self._run(self._group.alltoall, outputs, inputs, options(c10d.AllToAllOptions))

    def do_reduce_scatter(self, output: Tensor, input: Tensor, op: ReduceOp) -> None:
        start = self._method("reduce_scatter_single", "_reduce_scatter_base")
        self._run(start, output, input, options(c10d.ReduceScatterOptions, op))

    def do_all_reduce_coalesced(self, tensors: Sequence[Tensor], op: ReduceOp) -> None:
        self._fused(self.do_all_reduce, tensors, [op] * len(tensors))

    def do_broadcast_coalesced(self, tensors: Sequence[Tensor], root: int) -> None:
        self._fused(self.do_broadcast, tensors, [root] * len(tensors))

    def do_all_gather_coalesced(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        self._fused(self.do_all_gather, outputs, inputs)

    def do_reduce_scatter_coalesced(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], op: ReduceOp
    ) -> None:
        self._fused(self.do_reduce_scatter, outputs, inputs, [op] * len(inputs))

    def _bind_device(self) -> torch.device:
        kind = self.device_types[0]
        runtime = torch.get_device_module(kind)
        # A launcher can show each rank only its own device.
        index = self.local_rank % runtime.device_count()
        identity = getattr(runtime.get_device_properties(index), "uuid", None)
        host = os.environ.get("NCCL_HOSTID") or socket.gethostname()  # as NCCL tells hosts apart
        claims = self.share(f"{identity or self.local_rank} on {host}")
        for rank, claim in enumerate(claims):
            if (first := claims.index(claim)) != rank:
                pair = self.ranks[first], self.ranks[rank]
                raise BackendUnavailableError(
                    f"{self.get_backend()} needs a device for each rank, but rank {pair[0]} and "
                    f"rank {pair[1]} would share {claim}; start one rank per device",
                    pair,
                )
        runtime.set_device(index)
        return torch.device(kind, index)

    def _wait(self, work: Any) -> None:
        if not self._fusing:
            work.wait()

    def _fused(self, primitive: Callable[..., None], *columns: Sequence[Any]) -> None:
        """Calls `primitive` with each row of arguments, in one launch."""

        def calls() -> None:
            self._fusing = True
            try:
                for arguments in zip(*columns, strict=True):
                    primitive(*arguments)
            finally:
                self._fusing = False

        self._run(self._grouped, self._group, calls)

    def _grouped(self, group: Any, calls: Callable[[], None]) -> Any:
        """Makes `calls` as one grouped call, and returns its work."""
        group._start_coalescing()
        try:
            calls()
        finally:
            work = group._end_coalescing()
        return work

    def _exchange(self, peer: int, messages: Sequence[Message]) -> Transfer:
        if peer not in self._pairs:
            low, high = sorted((self.rank, peer))
            self._pairs[peer] = self._new_group(f"pair/{low}/{high}", int(self.rank == high), 2)
        pair = self._pairs[peer]

        def calls() -> None:
            for message in messages:
                post = pair.send if message.is_send else pair.recv
                post([message.tensor], int(peer > self.rank), 0)

        work = self._grouped(pair, calls)
        if not all(message.is_send for message in messages):
            self._last_receives[peer] = work
        return _StreamTransfer(work)


class _StreamTransfer(Transfer):
    def __init__(self, work: Any) -> None:
        self._work = work

    def wait(self) -> None:
        try:
            self._work.wait()
        except RuntimeError as error:
            raise translate(error) from error

    def poll(self) -> bool:
        return bool(self._work.is_completed())


class TorchNCCLBackend(AcceleratorBackend):
    """NVIDIA's GPUs, and AMD's through RCCL."""

    device_types = ("cuda",)
    _float_ops = (*_EXACT_OPS, ReduceOp.AVG)

    @classmethod
    def unavailable_reason(cls) -> str | None:
        if not dist.is_nccl_available():
            return f"torch {torch.__version__} was built without NCCL; install a CUDA or ROCm build"
        if not torch.cuda.device_count():
            return "no GPU is visible; check the driver and CUDA_VISIBLE_DEVICES"
        return None

    @classmethod
    def details(cls) -> Mapping[str, str]:
        if not dist.is_nccl_available():
            return {}
        version = ".".join(map(str, torch.cuda.nccl.version()))
        return {"nccl": version, "devices": str(torch.cuda.device_count())}

    def do_empty(self, count: int, dtype: torch.dtype) -> Tensor:
        if not count:  # the driver maps no empty range
            return super().do_empty(count, dtype)
        from torch.distributed import _symmetric_memory  # it registers operators, which takes time

        return _symmetric_memory.empty(count, dtype=dtype, device=self.device)

    def _create_group(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
        settings = dist.ProcessGroupNCCL.Options()
        settings._timeout = timeout
        return dist.ProcessGroupNCCL(store, rank, size, settings)


class TorchXCCLBackend(AcceleratorBackend):
    """Intel's GPUs, through oneCCL."""

    device_types = ("xpu",)

    @classmethod
    def unavailable_reason(cls) -> str | None:
        if not dist.is_xccl_available():
            return f"torch {torch.__version__} was built without XCCL; install an XPU build"
        if not torch.xpu.device_count():
            return "no Intel GPU is visible; check the driver and ZE_AFFINITY_MASK"
        return None

    @classmethod
    def details(cls) -> Mapping[str, str]:
        facts = {"devices": str(torch.xpu.device_count())} if dist.is_xccl_available() else {}
        return {**facts, "ipex": version} if (version := _ipex_version()) else facts

    def do_connect(self) -> None:
        if version := _ipex_version():
            try:  # before the device is first used, since it brings its own kernels for it
                importlib.import_module(_IPEX)
            except (ImportError, OSError) as error:
                text = f"{_IPEX} {version} failed to load ({error}); reinstall or remove it"
                raise BackendUnavailableError(f"xccl is unavailable: {text}") from error
        super().do_connect()

    def _create_group(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
        kind: Any = c10d.ProcessGroupXCCL
        if not hasattr(kind, "Options"):  # torch 2.8
            return kind(store, rank, size)
        settings = kind.Options()
        settings._timeout = timeout
        return kind(store, rank, size, settings)


def _ipex_version() -> str | None:
    """Of Intel's extension, if it is installed for this torch. Its last release is for 2.8."""
    try:
        version = importlib.metadata.version(_IPEX)
    except importlib.metadata.PackageNotFoundError:
        return None
    return version if version.split(".")[:2] == torch.__version__.split(".")[:2] else None
