"""What each rank does: checks and times every case on one backend."""

import contextlib
import functools
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from tqdm import tqdm

from ... import Backend
from ..._c10d.startup import start_torch
from ..._group.objects import from_each_rank
from .checking import count_wrong
from .collectives import COLLECTIVES, Case, Setting
from .results import Measurement
from .timing import Method, Timer, pinned


@dataclass(frozen=True)
class Plan:
    cases: list[Case]
    method: Method
    checks: int
    pin: bool
    through_torch: bool = False


#: Facts about the backend as it ran, and its measurements.
Outcome = tuple[dict[str, Any], list[Measurement]]


def measure(group: Backend, spec: str, plan: Plan) -> Outcome:
    """Every rank calls it, and gets the same times."""
    if plan.through_torch:
        start_torch(group)
    timer = timer_for(group, plan.method)
    hosts = from_each_rank(group, socket.gethostname())
    host = hosts[group.rank]
    pinning = pinned(group.get_backend(), hosts[: group.rank].count(host), hosts.count(host))
    tqdm.monitor_interval = 0  # no thread of its own beside the timed calls
    hidden = None if group.rank == 0 else True  # None: unless there is a terminal
    with (
        _one_torch_thread(),
        pinning if plan.pin else contextlib.nullcontext(False) as is_pinned,
        tqdm(plan.cases, spec, unit="case", leave=False, disable=hidden, miniters=1) as cases,
    ):
        measurements = [_measure_case(group, spec, case, timer, plan) for case in cases]
    facts = {
        "name": group.get_backend(),
        "device": _device_name(group.device),
        "hosts": len(set(hosts)),
        "pinned": is_pinned,
        **({"api": "torch.distributed"} if plan.through_torch else {}),
        "details": {key: str(value) for key, value in group.details().items()},
    }
    return facts, measurements


def timer_for(group: Backend, method: Method) -> Timer:
    synchronize = None if group.device.type == "cpu" else torch.accelerator.synchronize
    return Timer(method, group.barrier, lambda own: max(from_each_rank(group, own)), synchronize)


def _measure_case(group: Backend, spec: str, case: Case, timer: Timer, plan: Plan) -> Measurement:
    setting, checks = Setting(group, case, plan.through_torch), plan.checks
    call = COLLECTIVES[case.collective].prepare(setting)
    wrong = sum(count_wrong(setting, call, seed) for seed in range(checks))
    rewrite = functools.partial(call.input.fill_, 1)
    seconds = timer.seconds_per_call(call.function, call.arguments, case.bytes, rewrite)
    # As objects, so that the tally does not rest on a reduction that is under test.
    return Measurement(spec, case, seconds, sum(from_each_rank(group, wrong)) if checks else None)


def _device_name(device: torch.device) -> str:
    if device.type in ("cuda", "xpu"):
        return str(torch.get_device_module(device).get_device_name(device))
    return device.type


@contextlib.contextmanager
def _one_torch_thread() -> Iterator[None]:
    """torch's pool spins after it has rewritten a buffer, on cores that the ranks need."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
