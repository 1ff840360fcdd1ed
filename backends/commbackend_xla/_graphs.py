"""When a collective's graph runs: at once and alone, or with the rest of the caller's step."""

import collections
import threading
from collections.abc import Callable

import torch
import torch_xla
from torch import Tensor

_XLAC = torch_xla._XLAC

# Replicas on the CPU find each other only within one executable, so one of them compiles it and
# the others find it in the cache.
_compiling = threading.Lock()


class Graphs:
    def __init__(self, device: torch.device) -> None:
        self._device = str(device)
        self._unread: collections.deque[Tensor] = collections.deque()

    def compute(self, tensors: list[Tensor], and_the_rest: bool) -> None:
        """Gives `tensors` their values, so that a graph which reads them holds nothing else."""
        if and_the_rest:  # or each collective of a step would redo the work that led up to it
            _XLAC._xla_sync_live_tensors(self._device, [], wait=True)
        _XLAC._xla_sync_multi(tensors, [], wait=True)

    def run_alone(self, collective: Callable[[], Tensor]) -> Tensor:
        """Runs it now, leaving the caller's pending graph as it is."""
        # The token chains each collective to the one before, and would draw that one in.
        token = _XLAC._get_all_reduce_token(self._device)
        _XLAC._set_all_reduce_token(self._device, None)
        try:
            result = collective()
            with _compiling:
                _XLAC._xla_sync_multi([result], [], wait=False)
            _XLAC._xla_sync_multi([result], [], wait=True)
        finally:
            _XLAC._set_all_reduce_token(self._device, token)
        return result

    def keep(self, result: Tensor) -> None:
        """XLA drops a collective whose result this rank never reads, though its peers wait."""
        unread = self._unread
        unread.append(result)
        while unread and not _XLAC._check_tensor_need_materialization([unread[0]])[0]:
            unread.popleft()
