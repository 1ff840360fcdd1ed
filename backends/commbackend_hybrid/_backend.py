"""`hybrid`: finds the hosts, and composes a group from `shm` within each and an engine between.

With `ucx` between the hosts, every primitive is in the C++ core. With any other engine, they are
those of `LeaderBackend`, in Python.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch

from commbackend import Backend, BackendUnavailableError, ConfigError, ReduceOp
from commbackend.plugin import parse_bool
from commbackend_shm import NativeBackend, ShmBackend, find_hosts
from commbackend_ucx import UcxBackend

from ._hosts import Hosts
from ._leaders import LeaderBackend

if not NativeBackend.unavailable_reason():
    from commbackend_shm import _core
    from commbackend_shm._memory import share_memory

logger = logging.getLogger("commbackend")


class HybridBackend(LeaderBackend, NativeBackend):
    """CPU tensors on several hosts."""

    priority = 50
    option_parsers = {"inter": str, "reproducible": parse_bool}  # noqa: RUF012

    _commbackend_native_path = NativeBackend._commbackend_native_path
    _is_native = False

    @classmethod
    def unavailable_reason(cls) -> str | None:
        reason = ShmBackend.unavailable_reason()
        return reason and f"it builds on shm, and {reason}"

    def do_connect(self) -> None:
        self._hosts = hosts = Hosts(find_hosts(self), self.rank)
        self._local = local = self._join("shm", hosts.neighbours, "local")
        assert isinstance(local, ShmBackend)
        self._agree_on_options()  # the other hosts also hear here if this one has failed
        if hosts.count == 1 and "inter" not in self.options:
            self._use_native(local._native)
            return
        inter, network = self._join_network()
        if type(network) is not UcxBackend:
            self._commbackend_native_path = None  # type: ignore[assignment]
            self._connect_leaders(inter, network)
        elif hosts.count == self.size:
            self._use_native(network._native)
        else:
            self._compose(local, network)

    def do_close(self) -> None:
        NativeBackend.do_close(self)
        LeaderBackend.do_close(self)

    def can_reduce(self, dtype: torch.dtype, op: ReduceOp) -> bool:
        if self._is_native:
            return NativeBackend.can_reduce(self, dtype, op)
        # The framework then gathers the inputs, and combines them in rank order.
        if self._reproducible and (dtype.is_floating_point or dtype.is_complex):
            return False
        return LeaderBackend.can_reduce(self, dtype, op)

    def _agree_on_options(self) -> None:
        self._reproducible = self.options.get("reproducible", False)
        answers = self.share({"reproducible": self._reproducible, "inter": "inter" in self.options})
        for rank, answer in zip(self.ranks, answers, strict=True):
            if differing := [name for name in answer if answer[name] != answers[0][name]]:
                raise ConfigError(
                    f"the hybrid option {differing[0]!r} of group {self.group_name!r} differs "
                    f"between rank {self.ranks[0]} and rank {rank}"
                )

    def _join_network(self) -> tuple[str, Backend]:
        """The config string of the engine between the hosts, and its group of all ranks."""
        if inter := self.options.get("inter"):
            return inter, self._join(inter, range(self.size), "network")
        try:
            return "ucx", self._join("ucx", range(self.size), "network")
        except BackendUnavailableError as error:
            if type(error) is not BackendUnavailableError:  # such as no route, which Gloo lacks too
                raise
            without_ucx = error
        try:
            network = self._join("gloo", range(self.size), "network")
        except BackendUnavailableError as error:
            raise type(error)(f"{without_ucx}; and {error}", without_ucx.ranks) from error
        logger.info("hybrid uses gloo between the hosts of %r: %s", self.group_name, without_ucx)
        return "gloo", network

    def _compose(self, local: ShmBackend, network: UcxBackend) -> None:
        members = self._hosts.members
        region_bytes, front_bytes = _core.HybridGroup.board_bytes(members)
        board, _ = share_memory(
            local, local.share, region_bytes, reserved_bytes=front_bytes, needed_bytes=region_bytes
        )
        self._use_native(
            _core.HybridGroup(
                local._native, network._native, board, members, self.rank, self._reproducible
            )
        )
        self.share("built")  # a worker of UCX's turns away the frames for a group that it lacks

    def _use_native(self, group: "_core.BaseGroup") -> None:
        self._native, self._is_native = group, True
        self.compares_calls = False  # type: ignore[misc]  # the core does, with no announcement


def _native_or_by_leaders(name: str) -> Callable[..., Any]:
    native, by_leaders = getattr(NativeBackend, name), getattr(LeaderBackend, name)

    @functools.wraps(native)
    def method(self: HybridBackend, *arguments: Any, **keywords: Any) -> Any:
        return (native if self._is_native else by_leaders)(self, *arguments, **keywords)

    return method


# Which base serves a group is known only once it has connected.
for _name in {*vars(NativeBackend), *vars(LeaderBackend)} - {*vars(HybridBackend)}:
    if _name.startswith(("do_", "can_")) or _name == "dead_ranks":
        setattr(HybridBackend, _name, _native_or_by_leaders(_name))
