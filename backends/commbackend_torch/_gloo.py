"""Gloo: CPU tensors over TCP, on any number of hosts."""

import ctypes
import os
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from commbackend import Backend, BackendUnavailableError, CommError, ReduceOp
from commbackend.plugin import COLLECTIVE_TAG, Transfer

from ._adapter import TorchBackend, translate
from ._gloo_links import COLLECTIVES_TAG, Links, spare_byte

# Where Gloo needs a scratch copy of a tensor, it is given no more than this.
_SCRATCH_BYTES = 8 << 20


class TorchGlooBackend(TorchBackend):
    """CPU tensors over TCP.

    Gloo's reduce_scatter is a whole all_reduce, and its gather, scatter and coalesced forms copy
    everything at once, so those are left to the framework's defaults.
    """

    priority = 10
    # Its MIN and MAX keep or drop a NaN according to which rank holds it.
    _float_ops = (ReduceOp.SUM, ReduceOp.PRODUCT)
    _integer_ops = tuple(op for op in ReduceOp if op is not ReduceOp.AVG)

    _links: Links | None = None

    @classmethod
    def unavailable_reason(cls) -> str | None:
        if dist.is_gloo_available():
            return None
        return f"torch {torch.__version__} was built without Gloo; install an official build"

    @classmethod
    def details(cls) -> Mapping[str, str]:
        return {"torch": str(torch.__version__)}

    def do_connect(self) -> None:
        try:
            # Tried first, while the peers can still be told that it is wrong.
            for interface in filter(None, os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")):
                dist.ProcessGroupGloo.create_device(interface=interface)
        except RuntimeError as error:
            raise self._unreachable(error) from error
        super().do_connect()
        peers = [rank for rank in range(self.size) if rank != self.rank]
        self._links = Links(self._group, peers, self.timeout)

    def do_abort(self, cause: CommError) -> None:
        if links := self._links:
            links.cut()

    def do_close(self) -> None:
        if links := self._links:
            links.close()
            if links.abandoned is not None and not links.abandoned.is_completed():
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._group))  # never destructed
        self._group = self._links = None

    def do_isend(self, tensor: Tensor, dst: int, tag: int) -> Transfer:
        return self._start(self._group.send, tensor, [dst], tag)

    def do_irecv(self, tensor: Tensor, src: int | None, tag: int) -> Transfer:
        if src is None:
            return self._start(self._group.recv_anysource, tensor, [], tag)
        return self._start(self._group.recv, tensor, [src], tag)

    def do_reduce(self, tensor: Tensor, op: ReduceOp, root: int) -> None:
        # Gloo leaves partial sums in every rank's tensor.
        for piece in tensor.split(_SCRATCH_BYTES // tensor.element_size()):
            super().do_reduce(piece if self.rank == root else piece.clone(), op, root)

    def do_all_gather(self, output: Tensor, input: Tensor) -> None:
        if output.nbytes > _SCRATCH_BYTES:
            Backend.do_all_gather(self, output, input)
        else:
            super().do_all_gather(output, input)

    def _create_group(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
        try:
            return dist.ProcessGroupGloo(store, rank, size, timeout)
        except RuntimeError as error:
            raise self._unreachable(error) from error

    def _unreachable(self, error: RuntimeError) -> CommError:
        me = self.ranks[self.rank]
        return BackendUnavailableError(
            f"gloo cannot connect rank {me}: {translate(error)}. "
            "Set GLOO_SOCKET_IFNAME to a network interface that reaches every rank",
            [me],
        )

    def _translate(self, error: RuntimeError) -> Exception:
        return self._open_links().explain(error)

    def _wait(self, work: Any) -> None:
        self._open_links().wait_for_collective(work)

    def _start(
        self, post: Callable[..., Any], tensor: Tensor, peer: list[int], tag: int
    ) -> Transfer:
        if not tensor.numel():  # Gloo refuses an empty receive from any source
            tensor = spare_byte()
        try:
            work = post([tensor], *peer, COLLECTIVES_TAG if tag == COLLECTIVE_TAG else tag)
        except RuntimeError as error:
            raise self._translate(error) from error
        return self._open_links().watch(work, any_source=not peer)

    def _open_links(self) -> Links:
        if self._links is None:
            raise ConnectionError("the group has been closed")
        return self._links
