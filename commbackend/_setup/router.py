"""The group behind a by-device config string: it hands each call to its device's backend."""

from collections.abc import Sequence

from torch import Tensor

from .._base.errors import CommError
from .._group.backend import Backend
from .._group.state import state_of
from .._ops.transport import Transfer


class DeviceRouter(Backend):
    """`options["transports"]` maps device types to connected backends, the host's first."""

    def do_connect(self) -> None:
        self._transports: dict[str, Backend] = self.options["transports"]
        self._first: Backend = next(iter(self._transports.values()))
        self.device, state_of(self).routes = self._first.device, self._transports
        self.device_types = tuple(self._transports)  # type: ignore[misc]

    def do_isend(self, tensor: Tensor, dst: int, tag: int) -> Transfer:
        return self._transports[tensor.device.type].do_isend(tensor, dst, tag)

    def do_irecv(self, tensor: Tensor, src: int | None, tag: int) -> Transfer:
        return self._transports[tensor.device.type].do_irecv(tensor, src, tag)

    def do_abort(self, cause: CommError) -> None:
        for transport in self._transports.values():
            transport.do_abort(cause)

    def do_close(self) -> None:
        for transport in self._transports.values():
            transport.destroy_process_group()

    def dead_ranks(self) -> Sequence[int]:
        return self._first.dead_ranks()
