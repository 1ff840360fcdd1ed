"""`commbackend run --replace`: a launcher that starts a new process for each rank that fails.

The launchers of a job know each other only through the roster in its store. Any of them can end
the job, and then all report the same first failure.
"""

import argparse
import contextlib
import signal
import time
from pathlib import Path

from torch.distributed import DistError
from torch.distributed.elastic.multiprocessing.api import SignalException

from .._base.errors import CommError
from .._base.rank_exit import take_note
from .._base.store import poll
from .._setup.replacement import FINISHED, RUNNING, Roster
from .failures import Failure, report, say
from .rank_processes import STOP_SECONDS, RankProcesses

_ENDING = "ending"
_SUCCESS = "success"
# A launcher with no rank in the world gives up once the others have been silent for this long.
_SILENCE_SECONDS = 60.0


def run_replacing(settings: argparse.Namespace, replacements: int, folder: Path) -> int:
    processes = RankProcesses(settings)
    launcher = _Launcher(processes, replacements, folder)
    try:
        launcher.start()
        while not (ending := launcher.watch()):
            time.sleep(settings.monitor_interval)
        return launcher.finish(ending, signal.SIGTERM)
    except SignalException as error:
        with contextlib.suppress(DistError):
            processes.stop(error.sigval)
            ending = f"the launcher of host {processes.host} got {error.sigval.name}"
            launcher.finish(launcher.end_job(ending), error.sigval, is_quiet=True)
        raise
    except DistError as error:
        processes.stop(signal.SIGTERM)
        cause = str(error).partition("\n")[0]
        raise CommError(f"lost the job's store, which the first launcher keeps: {cause}") from error
    finally:
        processes.stop(signal.SIGKILL)


class _Launcher:
    def __init__(self, processes: RankProcesses, replacements: int, folder: Path) -> None:
        self._processes, self._folder = processes, folder
        self._replacements, self._replaced = replacements, 0
        self._roster = Roster(processes.store)
        self._store, self._places = self._roster.store, range(processes.world_size)
        self._ticks, self._last_heard = 0, time.monotonic()

    def start(self) -> None:
        """In a job that is running already, it stands in for a launcher that has died."""
        is_running = self._roster.has_world()
        for rank in self._processes.ranks:
            lost = Failure(rank, -signal.SIGKILL, None, is_unprompted=True)
            self._roster.set_state(rank, lost.encode() if is_running else RUNNING)
            self._start(rank)

    def watch(self) -> str | None:
        """Replaces the ranks that have failed. It returns why the job must end, if it must."""
        failures = self._record(self._processes.collect(), is_unprompted=True)
        if self._store.check([_ENDING]):
            return self._store.get(_ENDING).decode()
        if failures and not self._roster.has_world():
            return self.end_job("no rank is replaced until the ranks have made commbackend's world")
        if ending := self._ending_without_world():
            return self.end_job(ending)
        for failure in failures:
            if self._replaced == self._replacements:
                return self.end_job(f"--replace {self._replacements} allows no more replacements")
            self._replaced += 1
            say(f"replacement {self._replaced} of {self._replacements}: {failure.describe()}")
            self._start(failure.rank)
        return None

    def end_job(self, reason: str) -> str:
        """Another launcher's reason stands if it came first."""
        return self._store.compare_set(_ENDING, "", reason).decode()

    def finish(self, ending: str, number: int, is_quiet: bool = False) -> int:
        self._record(self._processes.stop(number), is_unprompted=False)
        self._meet("stopped", STOP_SECONDS + 5)
        states = self._roster.states(self._places)
        self._processes.rendezvous.shutdown()
        self._meet("left", 5, waits=self._processes.host == 0)  # the store ends with this host's
        if ending == _SUCCESS or is_quiet:
            return 0
        say(f"the job has ended: {ending}")
        failures = [Failure.decode(state) for state in states if state not in (RUNNING, FINISHED)]
        return report(failures) if any(each.is_unprompted for each in failures) else 1

    def _start(self, rank: int) -> None:
        self._processes.start(rank, self._store.add(f"starts/{rank}", 1) - 1)

    def _record(self, ended: list[tuple[int, int, int]], is_unprompted: bool) -> list[Failure]:
        failures = []
        for rank, pid, code in ended:
            failure = Failure(rank, code, take_note(self._folder, pid), is_unprompted)
            self._roster.leave(rank, failure.encode() if code else FINISHED)
            failures += [failure] if code else []
        return failures

    def _ending_without_world(self) -> str | None:
        """A replacement needs a running rank to admit it, so the job is over once there is none."""
        ticks, now = self._store.add("ticks", 1), time.monotonic()
        has_member = RUNNING in self._roster.states(self._processes.ranks)
        if has_member or ticks > self._ticks + 1:
            self._last_heard = now
        self._ticks = ticks
        if has_member:
            return None
        states = self._roster.states(self._places)
        if RUNNING in states:
            is_alone = now - self._last_heard > _SILENCE_SECONDS
            return "the launchers of the other hosts have gone" if is_alone else None
        # Survivors that have shrunk the world may finish without waiting for a replacement.
        if all(states[place] == FINISHED for place in self._roster.in_latest_world(self._places)):
            return _SUCCESS
        return "no rank is left to admit a replacement"

    def _meet(self, name: str, seconds: float, waits: bool = True) -> None:
        self._store.add(name, 1)
        if waits:
            poll(lambda: self._store.add(name, 0) >= self._processes.host_count, seconds)
