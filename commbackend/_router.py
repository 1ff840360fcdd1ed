"""The group behind a by-device config string: it hands each call to its device's backend."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ._backend import Backend
from ._checks import Checks
from ._errors import CommError
from ._group import Group
from ._primitives import Shortcuts, Transfer


class DeviceRouter(Backend):
    """`options["engines"]` maps device types to connected backends, the host's first."""

    def do_connect(self) -> None:
        self._engines: dict[str, Backend] = self.options["engines"]
        self._first: Backend = next(iter(self._engines.values()))
        self.device = self._first.device
        self.device_types = tuple(self._engines)  # type: ignore[misc]

    def do_isend(self, tensor: Tensor, dst: int, tag: int) -> Transfer:
        return self._engines[tensor.device.type].do_isend(tensor, dst, tag)

    def do_irecv(self, tensor: Tensor, src: int | None, tag: int) -> Transfer:
        return self._engines[tensor.device.type].do_irecv(tensor, src, tag)

    def do_abort(self, cause: CommError) -> None:
        for engine in self._engines.values():
            engine.do_abort(cause)

    def do_close(self) -> None:
        for engine in self._engines.values():
            engine.destroy_process_group()

    def dead_ranks(self) -> Sequence[int]:
        return self._first.dead_ranks()

    def shortcuts(self) -> Shortcuts:
        return self._first.shortcuts()

    def _engine_for(self, device: torch.device, checks: Checks) -> Group:
        if device.type not in self._engines:
            text = f"the tensor is on {device}, but the group's backends are {self.get_backend()}"
            raise ValueError(checks.problem(text))
        return self._engines[device.type]._engine_for(device, checks)
