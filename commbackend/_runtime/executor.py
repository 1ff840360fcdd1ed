"""Runs a group's checked collectives, each in its turn."""

import functools
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Generic, TypeVar

import torch

from .._base.dense import extent
from .._ops.call import Call
from .._ops.checks import Checks
from .._ops.primitives import Primitives
from .health import Health
from .native import NativePath, NativeWork
from .schedulers import InlineScheduler, Scheduler, ThreadScheduler
from .streams import StreamScheduler
from .work import Handle

K = TypeVar("K")
V = TypeVar("V")


class _Memo(dict[K, V], Generic[K, V]):
    def __init__(self, make: Callable[[K], V]) -> None:
        self._make = make

    def __missing__(self, key: K) -> V:
        return self.setdefault(key, self._make(key))


class Executor:
    def __init__(
        self,
        group: Primitives,
        backend_name: str,
        engines: Mapping[str, Primitives],
        native: NativePath | None,
        health: Health,
        on_load_change: Callable[[], None],
    ) -> None:
        """`engines` has the backend for each device type: `group` itself, unless it only routes."""
        self.group, self.engines, self.native, self.health = group, engines, native, health
        self._on_load_change = on_load_change
        #: By the name that a call has in messages.
        self.checks = _Memo[str, Checks](lambda name: Checks(group, name, engines, backend_name))
        self.schedulers = _Memo[Primitives, Scheduler](self._make_scheduler)
        if native:
            self.native_work = NativeWork.of_group(health, self.schedulers[engines["cpu"]])

    def start(self, call: Call) -> Handle:
        call.pin()
        job = functools.partial(self.execute, call)
        return self.schedulers[call.engine].submit(job, call.name, call.result, call.tensors)

    def execute(self, call: Call) -> None:
        """Runs a collective whose turn has come."""
        health, engine = self.health, call.engine
        if self.native:
            self.native.drain()
        if not self.native or engine is not self.engines["cpu"]:
            health.collectives += 1
            health.running = call
        try:
            if call.watch or call.off or call.timeout or engine.compares_calls or health.failure:
                with call.watch or nullcontext():
                    return health.guard(call, lambda: self._run_with_extras(call))
            try:
                call.run()
            except BaseException as error:
                health.raise_for(call, error)
        finally:
            health.running = None

    def settle(self, transfer: Call) -> None:
        """Lets the async collectives finish that conflict with a send or receive."""
        if self.native and transfer.tensors[0].is_cpu:
            self.native.settle(*extent(transfer.tensors[0]), bool(transfer.outputs))
        self.schedulers[transfer.engine].settle(transfer)

    def drain(self) -> None:
        """Waits until the async collectives have ended, on an accelerator too."""
        for engine, scheduler in list(self.schedulers.items()):
            scheduler.run(self.native.drain if self.native else lambda: None)
            if engine.async_mode == "stream":
                torch.get_device_module(engine.device).synchronize(engine.device)

    def is_busy(self) -> bool:
        return any(scheduler.load for scheduler in list(self.schedulers.values()))

    def set_timeout(self, seconds: float) -> None:
        for each in dict.fromkeys((self.group, *self.engines.values())):
            each.timeout = seconds
            each.do_set_timeout(seconds)

    def close(self) -> None:
        for scheduler in list(self.schedulers.values()):
            scheduler.close()
        if self.native:
            self.native.drain()

    def _run_with_extras(self, call: Call) -> None:
        usual, scheduler = self.group.timeout, self.schedulers[call.engine]
        if call.timeout:
            self.set_timeout(call.timeout)
        try:
            if call.watch:
                call.watch.begin(call)
            if call.off:
                call.engine.do_skip()
            elif call.engine.compares_calls:
                scheduler.in_call = True
                call.engine.do_announce(call.essence())
            call.run()
        finally:
            scheduler.in_call = False
            if call.timeout:
                self.set_timeout(usual)

    def _make_scheduler(self, engine: Primitives) -> Scheduler:
        if engine.async_mode == "thread":
            return ThreadScheduler(
                engine.do_enter_worker, self._on_load_change, self.health.abort_local
            )
        streams = engine.async_mode == "stream"
        return StreamScheduler(engine, self.health) if streams else InlineScheduler()
