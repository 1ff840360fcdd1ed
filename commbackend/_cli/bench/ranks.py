"""Where the ranks come from: started here, or by the launcher that started this process."""

import os
from dataclasses import dataclass

from ... import get_world_group, init
from ..._setup.launchers import find_launcher
from ...testing import run_ranks
from ...testing._launch import MAX_RANKS
from ..usage import UsageError
from .measuring import Outcome, Plan, measure

DEFAULT_RANKS = 2
_RUN_SECONDS = 7 * 86400  # a sweep may take what it needs; each call has the group's timeout


@dataclass(frozen=True)
class Ranks:
    size: int
    #: How many share this host's memory.
    local_size: int
    #: Whether this process is one of them.
    launched: bool = False
    #: Whether this process is the one that prints and writes.
    reports: bool = True

    def measure(self, spec: str, plan: Plan) -> Outcome:
        if not self.launched:
            return run_ranks(_measure, self.size, spec, args=(spec, plan), timeout=_RUN_SECONDS)[0]
        world = init(spec)
        try:
            return measure(world, spec, plan)
        finally:
            world.destroy_process_group()


def find_ranks(asked: int | None) -> Ranks:
    launcher = find_launcher()
    rank, size, local_size = map(_number, (launcher.rank, launcher.size, launcher.local_size))
    if rank is None or not size or (size == 1 and asked):
        size = asked or DEFAULT_RANKS
        if size > MAX_RANKS:
            raise UsageError(f"--ranks starts up to {MAX_RANKS} ranks; for {size}, use torchrun")
        return Ranks(size, size)
    if asked not in (None, size):
        raise UsageError(f"--ranks is {asked}, but the launcher started {size} ({launcher.size})")
    return Ranks(size, local_size or 1, launched=True, reports=rank == 0)


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    return int(text) if text.isdecimal() else None


def _measure(spec: str, plan: Plan) -> Outcome:
    return measure(get_world_group(), spec, plan)
