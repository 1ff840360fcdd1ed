"""The one way to wait for peers outside a transport, which ends as soon as one of them is lost.

A rank's silence proves nothing, so there are no heartbeats. A rank on this host is dead once its
process is gone. Of the others, the job's network and the groups that it is already in can tell.
"""

import contextlib
import dataclasses
import functools
import itertools
import json
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from threading import get_ident

from torch.distributed import Store

from .._base.errors import CommError, PeerError, name_ranks
from .._base.store import poll
from .._runtime.dispatcher import Dispatcher
from .network import JobNetwork

#: Where a process's number is valid, and the number. None where there is no /proc to tell.
Process = tuple[str, int] | None

_LOOK_SECONDS = 0.2
_LONGEST_CENSUS_SECONDS = 10.0
# A rank that has aborted one group may be on its way to the next.
_ABORT_GRACE_SECONDS = 2.0


def this_process() -> Process:
    return _describe(os.getpid())


def locate(store: Store) -> Process:
    """This process, under a name for its host that only those who can see each other share.

    A boot id is not enough, since machines cloned from one snapshot have the same. So the first
    process on each host leaves its number and start time in the store, and a later one takes that
    host's name only if it finds that very process running.
    """
    if (own := this_process()) is None:
        return None
    space, pid = own
    entry = json.dumps([pid, _start_time(pid)])
    for number in itertools.count():
        host = f"{space} {number}"
        first, started = json.loads(store.compare_set(f"commbackend/hosts/{host}", "", entry))
        if _start_time(first) == started:
            break
    return host, pid


def neighbours(processes: Mapping[int, Process], rank: int) -> dict[int, int]:
    """Of the ranks that `locate` has placed on this rank's host, the process numbers."""
    own = processes[rank]
    return {peer: each[1] for peer, each in processes.items() if own and each and each[0] == own[0]}


@functools.cache
def _describe(own_pid: int) -> Process:
    try:
        if os.readlink("/proc/self") != str(own_pid):  # the /proc of another namespace
            return None
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')}", own_pid
    except OSError:
        return None


@dataclasses.dataclass(frozen=True)
class LivenessProbe:
    #: By global rank, the numbers of the processes that this one can see.
    processes: Mapping[int, int | None] = dataclasses.field(default_factory=dict)
    groups: tuple[Dispatcher, ...] = ()
    #: By thread, the waits in all of a job's groups: each one's name, start and absent ranks.
    waits: dict[int, tuple[str, float, list[int]]] = dataclasses.field(default_factory=dict)
    #: For each set-up that the wait is part of: why a member gave it up, if one has.
    set_ups: tuple[Callable[[], CommError | None], ...] = ()
    network: JobNetwork = dataclasses.field(default_factory=JobNetwork)

    def within(self, set_up: Callable[[], CommError | None]) -> "LivenessProbe":
        """The same, and the word of a member that gave up this set-up at an earlier stage."""
        return dataclasses.replace(self, set_ups=(*self.set_ups, set_up))

    def asking(self, group: Dispatcher) -> "LivenessProbe":
        """The same, and what this group's transport and members know."""
        return dataclasses.replace(self, groups=(*self.groups, group))

    def wait(
        self,
        what: str,
        done: Callable[[], bool],
        seconds: float,
        ranks: Sequence[int],
        is_absent: Callable[[int], bool] = lambda rank: True,
    ) -> bool:
        """Whether `done` came true in time. It raises if one of `ranks` is lost while absent."""
        started = time.monotonic()
        next_look = next_census = started + _LOOK_SECONDS

        def done_or_lost() -> bool:
            nonlocal next_look, next_census
            if done():
                return True
            if (now := time.monotonic()) > next_look:
                next_look = now + _LOOK_SECONDS
                if dead := [*filter(is_absent, self.gone(ranks))]:
                    raise self.network.loss(what, dead)
                for set_up in self.set_ups:
                    if (given_up := set_up()) and not done():
                        raise given_up
                for cause in self._causes() if now - started > _ABORT_GRACE_SECONDS else ():
                    if blamed := [*filter(is_absent, sorted({*cause.ranks} & {*ranks}))]:
                        raise PeerError(f"{what} lost {name_ranks(blamed)}: {cause}", blamed)
                if now > next_census:  # ever more seldom, since it asks the store about each rank
                    next_census = now + min(now - started, _LONGEST_CENSUS_SECONDS)
                    self.waits[get_ident()] = what, started, [*filter(is_absent, ranks)]
            return False

        try:
            return poll(done_or_lost, seconds)
        finally:
            self.waits.pop(get_ident(), None)

    @contextlib.contextmanager
    def showing(self, what: str, awaited: list[int]) -> Iterator[None]:
        """Lists a wait of another kind for `commbackend status`."""
        self.waits[get_ident()] = what, time.monotonic(), awaited
        try:
            yield
        finally:
            self.waits.pop(get_ident(), None)

    def pids(self, ranks: Sequence[int]) -> dict[int, int]:
        """Of those of these global ranks whose processes this one can see."""
        return {rank: pid for rank in ranks if (pid := self.processes.get(rank))}

    def gone(self, ranks: Sequence[int]) -> list[int]:
        """Those of these global ranks whose processes have ended, or whose hosts have vanished."""
        pids = self.pids(ranks)
        gone = {rank for rank, pid in pids.items() if _has_ended(pid)}
        gone.update(self.network.lost(ranks))
        for state in self.groups if len(pids) < len(ranks) else ():
            if not state.health.closed:
                gone.update(state.group.ranks[rank] for rank in state.group.dead_ranks())
        return [rank for rank in ranks if rank in gone]

    def _causes(self) -> list[PeerError]:
        healths = (state.health for state in self.groups)
        causes = (health.failure or health.detector.first_cause() for health in healths)
        return [cause for cause in causes if isinstance(cause, PeerError)]


def _start_time(pid: int) -> int | None:
    """In clock ticks since boot. None if there is no such process."""
    try:
        return int(_status(pid)[19])
    except (OSError, IndexError):
        return None


def _status(pid: int) -> list[bytes]:
    """The fields of /proc/PID/stat that follow the program's name."""
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()


def _has_ended(pid: int) -> bool:
    try:
        os.kill(pid, 0)
        # A zombie: its parent has not collected it yet.
        return _status(pid)[:1] == [b"Z"]
    except OSError as error:
        return isinstance(error, ProcessLookupError)
