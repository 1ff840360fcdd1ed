"""`Companion`: our group on the host that stands beside one of torch's, under `--wrap`.

It holds the group's switches and observers, carries debug mode's comparisons, and tells
`commbackend status` how far torch's backends have come.
"""

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator
from types import FrameType
from typing import Any

import torch.distributed as dist

from .._base import torch_internals as internals
from .._base.sites import is_plumbing, look_at
from .._group.backend import Backend
from .._group.state import state_of

#: By torch's group, oldest first.
companions: dict[Any, "Companion"] = {}

# How the names of torch's functions begin that can wait for a peer.
_COLLECTIVES = ("all_", "barrier", "broadcast", "gather", "reduce", "scatter")
_TRANSFERS = ("send", "recv")


class Companion:
    def __init__(
        self, group: dist.ProcessGroup, backend: Backend, intercept: Callable[[], object]
    ) -> None:
        """`intercept` is called whenever a switch or an observer needs to see the calls."""
        self.backend, self.state = backend, state_of(backend)
        self._group: Any = group
        self._program, self._intercept = threading.get_ident(), intercept
        by_device = {d.type: internals.backend_on(group, d) for d in internals.devices_of(group)}
        self._torchs = [*{id(each): each for each in by_device.values()}.values()]
        # torch 2.16 calls its NCCL backend "nccl2", which no script asks for.
        names = {kind: each.name().removesuffix("2") for kind, each in sorted(by_device.items())}
        listed = ",".join(f"{kind}:{name}" for kind, name in names.items())
        self.state.backend_name = listed if len(self._torchs) != 1 else min(names.values())
        self.state.wrapped, self.state.on_refresh = self, self._refresh
        self.state.refresh()
        if self.state.reporter:  # its first report has named the companion's own backend
            self.state.reporter.publish()

    @property
    def wants_calls(self) -> bool:
        return bool(self.state.off or self.state.observers)

    def end(self) -> None:
        """A group must go with its last reference, since its store can hold the job's port."""
        self.state.wrapped = self.state.on_refresh = None
        self._group, self._torchs = None, []
        self.backend.destroy_process_group()

    def collectives(self) -> int:
        """torch's backends count them anyway, so a call pays nothing for this."""
        total = 0
        for backend in self._torchs:
            with contextlib.suppress(RuntimeError):  # not every backend counts
                total += internals.sequence_number_of(backend)()
        return total

    def waits(self) -> Iterator[tuple[Hashable, str, None, list[int] | None]]:
        """The call that the program's thread is in, if that is one of torch.distributed's."""
        if wait := look_at(self._wait_in, self._program):
            yield wait

    def _wait_in(
        self, frame: FrameType | None
    ) -> tuple[Hashable, str, None, list[int] | None] | None:
        if not (frame := _outermost_call(frame)):
            return None
        name, given = frame.f_code.co_name, frame.f_locals
        if (given.get("group") or dist.group.WORLD) is not self._group:
            return None
        # The mark goes with the frame, and so tells this call from the next one on the same line.
        key = given.setdefault("commbackend's mark", object())
        if name.startswith(_COLLECTIVES):
            return key, name, None, None
        side, ranks = "dst" if name.startswith("send") else "src", self.backend.ranks
        peer, group_peer = given.get(side), given.get(f"group_{side}")
        if isinstance(group_peer, int) and 0 <= group_peer < len(ranks):
            peer = ranks[group_peer]
        return key, name, None, [peer] if isinstance(peer, int) else [*ranks]

    def _refresh(self) -> None:
        if self.wants_calls:
            self._intercept()


def _outermost_call(frame: FrameType | None) -> FrameType | None:
    found = None
    while frame and is_plumbing(module := frame.f_globals.get("__name__")):
        is_torchs = module == dist.distributed_c10d.__name__
        if is_torchs and frame.f_code.co_name.startswith(_COLLECTIVES + _TRANSFERS):
            found = frame
        frame = frame.f_back
    return found
