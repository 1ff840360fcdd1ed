"""`DirectGroup`: torch's process group, less the dispatcher where that would add nothing.

The dispatcher costs ten times what a small exchange does. So a call on plain tensors that nothing
watches goes straight to the bridge, and every other goes torch's own way, to `TorchBackend`.
"""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .._base import torch_internals as internals
from .._base.errors import CommError
from .._base.torch_internals import (
    count_dispatch_modes,
    graphs_take_pending_work,
    is_profiling,
    uncompiled,
)
from .._group.state import state_of
from .backend import TorchBackend, last_made
from .base_group import PythonGroup
from .bridge import METHODS, Bridge
from .native import add_native_methods
from .work import FinishedWork, for_join

_CUSTOM = dist.ProcessGroup.BackendType.CUSTOM


class DirectGroup(PythonGroup):
    def __init__(self, bridge: Bridge, store: dist.Store) -> None:
        self.bridge, self.backend = bridge, bridge.backend
        super().__init__(store, self.backend.rank, self.backend.size)
        self._methods: dict[str, Any] = {name: getattr(bridge, name) for name in METHODS}
        self._backends = {kind: TorchBackend(bridge, kind) for kind in self.backend.device_types}
        internals.set_default_backend(self, _CUSTOM)
        for kind, backend in self._backends.items():
            internals.register_backend_on(self, torch.device(kind), _CUSTOM, backend)
        self.bound_device_id = bridge.bound_device()
        # torch asks for the backend of its `device_id`, even of a group that serves only the CPU.
        if (asked := bridge.state.origin.device_options.get("device_id")) is not None:
            self._backends.setdefault(asked.type, backend)
        self._native_methods = add_native_methods(self, bridge)

    def __repr__(self) -> str:
        return f"<torch process group on {self.backend!r}>"

    def _get_backend(self, device: torch.device) -> Any:
        """torch keeps one backend for all the devices, and asks it what only a device's knows."""
        return self._backends.get(device.type) or internals.backend_on(self, device)

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: Any = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: Any = None,
    ) -> "DirectGroup | None":
        """torch's own would return a group without the direct path."""
        name = group_name or f"{self.group_name}:split:{list(ranks)}"
        if not (bridge := self.bridge.split(ranks, timeout, opts, name)):
            return None
        group = DirectGroup(bridge, dist.PrefixStore(f"{name}/", self.get_group_store()))
        internals.set_group_name(group, name)
        internals.set_group_description(group, group_desc or f"{self.group_desc}:split")
        return group

    def register_pre_hook(self, *arguments: Any, **keywords: Any) -> None:
        self.go_torchs_way()
        super().register_pre_hook(*arguments, **keywords)

    def register_post_hook(self, *arguments: Any, **keywords: Any) -> None:
        self.go_torchs_way()
        super().register_post_hook(*arguments, **keywords)

    def go_torchs_way(self) -> None:
        """From now on, every call passes torch's dispatcher."""
        self._methods = dict.fromkeys(METHODS)
        for name in self._native_methods:
            vars(self).pop(name, None)


def _direct(name: str) -> Callable[..., dist.Work]:
    is_all_reduce = name == "allreduce"

    def call(self: DirectGroup, *arguments: Any, **keywords: Any) -> Any:
        if not (count_dispatch_modes() or is_profiling()) and (method := self._methods[name]):
            try:
                work = method(*arguments, **keywords) if keywords else method(*arguments)
            except Exception as error:
                if isinstance(error, CommError) or state_of(self.backend).health.failure:
                    raise
                # Nothing was sent. It may be a subclass, a meta tensor or another overload, which
                # torch deals with. If it is a mistake, the backend raises this error again.
            else:
                if type(work) is FinishedWork:
                    return work
                for tensor in work.outputs if graphs_take_pending_work() else ():
                    internals.register_work(tensor, work)
                return for_join(work) if is_all_reduce else work
        last_made.work = None
        work = getattr(dist.ProcessGroup, name)(self, *arguments, **keywords)
        ours = vars(last_made).pop("work", None)
        if ours and not internals.HAS_WHOLE_BACKENDS:
            return for_join(ours) if is_all_reduce else ours
        return work

    return internals.as_override(call, name)


# Not under the old names: torch's C++ maps those to the new, and would try both in a circle.
for _name in METHODS:
    setattr(DirectGroup, _name, uncompiled(_direct(_name)))
