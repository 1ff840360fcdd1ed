"""Builds the group that a config string asks for, with every rank reaching the same choice."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch.distributed import PrefixStore, Store

from .._base.errors import BackendUnavailableError, ConfigError, NoRouteError, name_ranks
from .._base.values import parse_bool, parse_duration
from .._debug.comparison import DebugChecks
from .._debug.connecting import reporting
from .._debug.reporter import report_on
from .._group.backend import Backend
from .._group.bootstrap import StoreBootstrap
from .._group.state import Origin, state_of
from .._network.options import NETWORK_OPTIONS
from .._runtime.session import current
from . import environment, replaying
from .config import AUTO, Choice, parse_spec
from .registry import backend_class, backend_names, own_priority, unavailable_reason
from .router import DeviceRouter

logger = logging.getLogger("commbackend")

#: Options that the framework handles, on every backend.
COMMON_OPTIONS: Mapping[str, Callable[[str], Any]] = {
    "timeout": parse_duration,
    **NETWORK_OPTIONS,
    **dict.fromkeys(environment.DEBUG_OPTIONS, parse_bool),
}
#: What records a job in the file that COMMBACKEND_TRACE names. The recorder adds itself.
tracers: list[Callable[[Backend, Path], None]] = []
#: The same for COMMBACKEND_RECORD.
recorders: list[Callable[[Backend, environment.RecordSettings], None]] = []


def check_spec(spec: str) -> dict[str, Any]:
    """Raises for whatever is wrong with `spec` before any peer is met; gives its settings."""
    settings: dict[str, Any] = {}
    for choice in parse_spec(spec):
        if choice.name == AUTO:
            settings |= choice.parse_options(COMMON_OPTIONS)
            continue
        cls = backend_class(choice.name)
        settings |= _parse_options(choice, cls)[1]
        if choice.device not in (None, *cls.device_types):
            types = " and ".join(cls.device_types)
            raise ConfigError(f"{choice.name} takes {types} tensors, so not {choice.device!r}")
    return settings


def _parse_options(choice: Choice, cls: type[Backend]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The backend's own, and the common ones. A plugin may have its own `interface` or `ports`."""
    kept = cls.option_parsers.keys() & NETWORK_OPTIONS.keys()
    common = {key: parse for key, parse in COMMON_OPTIONS.items() if key not in kept}
    own = choice.parse_options({**cls.option_parsers, **common})
    return own, {key: own.pop(key) for key in common if key in own}


def build(spec: str, store: Store, rank: int, timeout: float, origin: Origin) -> Backend:
    """Every member calls this together, with a store that no other group uses."""
    if replaying.stand_in:
        return replaying.stand_in.build(store, rank, timeout, origin)
    is_root = not origin.inner and origin.parent is None
    inherited = {**(environment.debug_settings() if is_root else {}), **origin.settings}
    origin = dataclasses.replace(origin, spec=spec, settings=inherited | check_spec(spec))
    status = reporting("connecting", origin.ranks[rank], origin.ranks, store, origin.liveness.waits)
    with (
        status if is_root else contextlib.nullcontext(),
        StoreBootstrap(
            choosing_store(store), rank, origin.ranks, origin.name, timeout, origin.liveness
        ) as bootstrap,
    ):
        origin = dataclasses.replace(origin, liveness=origin.liveness.within(bootstrap.cause))
        is_jobs_own = is_root and not origin.link_session
        if is_jobs_own:
            environment.apply_switches(current.session)
        recording = environment.record_settings() if is_jobs_own else None
        trace = environment.trace_path(check=origin.ranks[rank] == 0) if is_jobs_own else None
        group = _Selection(bootstrap, store, origin).build()
    if is_root:
        report_on(state_of(group))
    if recording:
        for recorder in recorders:
            recorder(group, recording)
    if trace:
        for tracer in tracers:
            tracer(group, trace)
    if debugging := _debugging(origin):
        checks = DebugChecks(debugging["debug_sites"], debugging["debug_finite"])
        state_of(group).own_observers.append(checks)
        state_of(group).refresh()
    return group


def _debugging(origin: Origin) -> dict[str, bool]:
    """The debug options, or none if debug mode is off. An inner group's owner does the checks."""
    options = {
        key: origin.settings.get(key, default) for key, default in environment.DEBUG_OPTIONS.items()
    }
    on = origin.settings.get("debug", options["debug_finite"]) and not origin.inner
    return options | {"debug": True} if on else {}


def choosing_store(store: Store) -> Store:
    return PrefixStore("choose", store)


class _Selection:
    def __init__(self, bootstrap: StoreBootstrap, store: Store, origin: Origin) -> None:
        self._bootstrap, self._store, self._origin = bootstrap, store, origin
        self._choices = parse_spec(origin.spec)
        self._obstacles = self._agree()

    def build(self) -> Backend:
        choices = self._choices
        unasked = choices[0].device is None and choices[0].name == AUTO
        if unasked:
            usable = [name for name in _automatic() if self._obstacles.get(name, "") is None]
            devices = {"cpu"}.union(*(backend_class(name).device_types for name in usable))
            choices = [dataclasses.replace(choices[0], device=device) for device in sorted(devices)]
        if len(choices) == 1:
            return self._connect(choices[0], self._origin)
        inner = dataclasses.replace(self._origin, inner=True)
        transports = {}
        with contextlib.ExitStack() as undo:
            for choice in sorted(
                choices, key=lambda choice: (choice.device != "cpu", choice.device)
            ):
                try:
                    transports[choice.device] = transport = self._connect(choice, inner)
                except BackendUnavailableError as error:
                    # More ranks than GPUs, say, must not stop a job that may only use the CPU.
                    if not unasked or choice.device == "cpu":
                        raise
                    logger.warning("auto leaves out %s: %s", choice.device, error)
                    continue
                undo.callback(transport.destroy_process_group)
            name = ",".join(
                f"{device}:{transport.get_backend()}" for device, transport in transports.items()
            )
            router = self._construct(
                DeviceRouter, "router", {"transports": transports}, self._origin, name
            )
            undo.pop_all()
        return router

    def _agree(self) -> dict[str, str | None]:
        """For each candidate, what stands in its way on any rank."""
        named = [choice.name for choice in self._choices if choice.name != AUTO]
        candidates = named if len(named) == len(self._choices) else [*named, *_automatic()]
        asked = ",".join(
            sorted(f"{c.device}:{c.name}" if c.device else c.name for c in self._choices)
        )
        origin = self._origin
        debugging = [f"{key}={value}".lower() for key, value in _debugging(origin).items()]
        request = " ".join([asked, *debugging, f"for {len(origin.ranks)} ranks"])
        answers = self._bootstrap.share([request, {n: unavailable_reason(n) for n in candidates}])
        members = dict(zip(origin.ranks, answers, strict=True))
        if any(answer[0] != request for answer in answers):
            lines = "".join(f"\n  rank {rank}: {answer[0]}" for rank, answer in members.items())
            raise ConfigError(f"the ranks of group {origin.name!r} ask for different things{lines}")
        obstacles: dict[str, str | None] = {}
        for name in candidates:
            reasons = {
                rank: answer[1].get(name, "not installed") for rank, answer in members.items()
            }
            unable = [rank for rank, reason in reasons.items() if reason is not None]
            obstacles[name] = f"on {name_ranks(unable)}: {reasons[unable[0]]}" if unable else None
        return obstacles

    def _connect(self, choice: Choice, origin: Origin) -> Backend:
        if choice.name != AUTO:
            return self._connect_named(choice, origin)
        passed_over = []
        for name in _automatic():
            if choice.device in backend_class(name).device_types:
                try:
                    ports = {key: text for key, text in choice.options.items() if key == "ports"}
                    backend = self._connect_named(Choice(choice.device, name, ports), origin)
                except NoRouteError:
                    raise
                except BackendUnavailableError as error:
                    passed_over.append(str(error))
                    continue
                why = "; ".join(passed_over) or "it has the highest priority"
                logger.info(
                    "auto chose %s for %s in group %r: %s", name, choice.device, origin.name, why
                )
                return backend
        causes = "".join(f"\n  {cause}" for cause in passed_over)
        raise BackendUnavailableError(f"no installed backend can serve {choice.device}{causes}")

    def _connect_named(self, choice: Choice, origin: Origin) -> Backend:
        if obstacle := self._obstacles[choice.name]:
            raise BackendUnavailableError(f"{choice.name} is unavailable {obstacle}")
        cls = backend_class(choice.name)
        own, common = _parse_options(choice, cls)
        # In "cpu:auto(ports=...),cuda:nccl", the user has left the accelerator out of it.
        is_limited = "ports" in (origin.settings if "cpu" in cls.device_types else common)
        if is_limited and not cls.keeps_to_ports and "ports" not in own:
            raise BackendUnavailableError(
                f"{choice.name} cannot keep to ports=, since its library picks its own ports"
            )
        own |= origin.device_options if cls.async_mode == "stream" else {}
        prefix = f"{choice.device if len(self._choices) > 1 else ''}:{choice.name}"
        backend = self._construct(cls, prefix, own, origin, choice.name)
        if choice.device not in (None, *backend.device_types):  # a wrapper knows only now
            backend.destroy_process_group()
            raise ConfigError(f"{choice.name} needs an inner backend for {choice.device} tensors")
        return backend

    def _construct(
        self, cls: type[Backend], prefix: str, options: Mapping[str, Any], origin: Origin, name: str
    ) -> Backend:
        store, bootstrap = PrefixStore(prefix, self._store), self._bootstrap
        origin = dataclasses.replace(origin, backend=name)
        return cls(
            store, bootstrap.rank, len(origin.ranks), bootstrap.timeout, options, _origin=origin
        )


def _automatic() -> list[str]:
    """The backends that `auto` considers, best first. A plugin that fails to load is not one."""
    priorities = {}
    for name in backend_names():
        try:
            priority = own_priority(backend_class(name))
        except BackendUnavailableError as error:
            logger.warning("%s", error)
            continue
        if priority is not None:
            priorities[name] = priority
    return sorted(priorities, key=lambda name: (-priorities[name], name))
