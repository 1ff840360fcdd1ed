"""What the backends on the C++ core share: every primitive is a call of the core's group."""

import sys
from collections.abc import Sequence

import torch
from torch import Tensor

from commbackend import Backend, CommError, ReduceOp
from commbackend._base import torch_internals as internals
from commbackend.plugin import Transfer

from ._machine import cores_of, is_crowded, kernel_id, own_placement

try:
    from . import _core

    internals.choose_native_uses(_core.torch_abi)
    _missing = None
except ImportError as error:
    _missing = f"its C++ extension did not load ({error}); reinstall with a C++20 compiler"


class NativeBackend(Backend):
    """A subclass's `do_connect` makes `_native`.

    The core's entries bypass the `do_` methods, so they serve only a class that itself defines
    `_commbackend_native_path`. A backend repeats this one's; a user's subclass of it does not.
    """

    keeps_to_ports = True

    _native: "_core.BaseGroup"

    @classmethod
    def unavailable_reason(cls) -> str | None:
        return _missing if sys.platform == "linux" else "it needs Linux; use 'gloo'"

    def _share_cores(self, hosts: Sequence[Sequence[int]]) -> tuple[list[int], float, bool]:
        """For `do_connect`: this rank's CPUs and cores, and whether its machine has too few."""
        own, host = own_placement(_core.cpu_quota()), next(h for h in hosts if self.rank in h)
        # Containers count as separate hosts, but those on one kernel share its cores.
        kernels, placements = zip(*self.share([kernel_id() or host[0], own]), strict=True)
        neighbours = [rank for rank, kernel in enumerate(kernels) if kernel == kernels[self.rank]]
        nearby = [placements[rank] for rank in neighbours]
        cores = cores_of(nearby, "all_cpus")[neighbours.index(self.rank)]
        return own["all_cpus"], cores, is_crowded(nearby)

    def do_abort(self, cause: CommError) -> None:
        self._native.abort(type(cause), str(cause).encode(errors="replace").decode(), cause.ranks)

    def do_close(self) -> None:
        if hasattr(self, "_native"):
            self._native.close()

    def do_set_timeout(self, seconds: float) -> None:
        self._native.set_timeout(seconds)

    def do_skip(self) -> None:
        self._native.skip()

    def do_enter_worker(self) -> None:
        _core.enter_worker()

    def dead_ranks(self) -> Sequence[int]:
        return self._native.dead_ranks()

    def can_move(self, dtype: torch.dtype) -> bool:
        return _core.carries(dtype)

    def can_reduce(self, dtype: torch.dtype, op: ReduceOp) -> bool:
        return _core.carries(dtype)

    def _commbackend_native_path(self) -> "_core.NativePath":
        return _core.NativePath(self._native)

    def do_all_reduce(self, tensor: Tensor, op: ReduceOp) -> None:
        self._native.run("all_reduce", tensor, op)

    def do_all_reduce_coalesced(self, tensors: Sequence[Tensor], op: ReduceOp) -> None:
        self._native.run("all_reduce_coalesced", tensors, op)

    def do_reduce(self, tensor: Tensor, op: ReduceOp, root: int) -> None:
        self._native.run("reduce", tensor, op, None, root)

    def do_broadcast(self, tensor: Tensor, root: int) -> None:
        self._native.run("broadcast", tensor, None, root)

    def do_broadcast_coalesced(self, tensors: Sequence[Tensor], root: int) -> None:
        self._native.run("broadcast_coalesced", tensors, None, root)

    def do_all_gather(self, output: Tensor, input: Tensor) -> None:
        self._native.run("all_gather_single", output, input)

    def do_all_gather_list(self, outputs: Sequence[Tensor], input: Tensor) -> None:
        self._native.run("all_gather", outputs, input)

    def do_all_gather_coalesced(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        self._native.run("all_gather_coalesced", outputs, inputs)

    def do_reduce_scatter(self, output: Tensor, input: Tensor, op: ReduceOp) -> None:
        self._native.run("reduce_scatter_single", output, input, op)

    def do_reduce_scatter_list(
        self, output: Tensor, inputs: Sequence[Tensor], op: ReduceOp
    ) -> None:
        self._native.run("reduce_scatter", output, inputs, op)

    def do_reduce_scatter_coalesced(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], op: ReduceOp
    ) -> None:
        self._native.run("reduce_scatter_coalesced", outputs, inputs, op)

    def do_gather(self, outputs: Sequence[Tensor], input: Tensor, root: int) -> None:
        self._native.run("gather", input, outputs, None, root)

    def do_scatter(self, output: Tensor, inputs: Sequence[Tensor], root: int) -> None:
        self._native.run("scatter", output, inputs, None, root)

    def do_all_to_all(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        self._native.run("all_to_all", outputs, inputs)

    def do_all_to_all_single(self, output: Tensor, input: Tensor) -> None:
        self._native.run("all_to_all_single", output, input, None, None)

    def do_barrier(self) -> None:
        self._native.run("barrier")

    def do_isend(self, tensor: Tensor, dst: int, tag: int) -> Transfer:
        return _NativeTransfer(self._native.start(True, tensor, dst, tag, False))

    def do_irecv(
        self, tensor: Tensor, src: int | None, tag: int, at_most: bool = False
    ) -> Transfer:
        source = _core.ANY_SOURCE if src is None else src
        return _NativeTransfer(self._native.start(False, tensor, source, tag, at_most))


class _NativeTransfer(Transfer):
    def __init__(self, pending: "_core.Pending") -> None:
        self._pending = pending

    def wait(self) -> int | None:
        self._pending.wait()
        return self._pending.group_source

    def poll(self) -> bool:
        return self._pending.done()
