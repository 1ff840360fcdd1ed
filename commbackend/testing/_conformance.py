"""Runs the cases on a group. The ranks compare findings through the store, not the transport."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed import PrefixStore

from .._api.world import resolve
from .._base.arithmetic import dtype_name
from .._base.errors import CommError, PeerError, UnsupportedError, name_ranks, unknown_name
from .._base.store import poll
from .._base.values import Timeout, parse_duration, parse_size
from .._group.backend import Backend
from .._group.state import state_of
from ._cases import CASES, Case, Round
from ._reference import DTYPES
from ._report import Report, Result
from ._run_ranks import run_ranks
from ._trial import Findings

_MAX_BROKEN_GROUPS = 8  # each can cost a timeout
_JOB_SECONDS = 3600


def check_backend(
    backend: str,
    world_size: int = 2,
    *,
    ops: Iterable[str] | None = None,
    dtypes: Iterable[torch.dtype | str] | None = None,
    rounds: int = 3,
    max_bytes: int | str = "4MiB",
    seed: int = 0,
    timeout: Timeout = 30,
    tolerance: float = 0.0,
) -> Report:
    """Starts `world_size` ranks on the config string `backend`, and runs `check_group` on them.

    `timeout` is how long one call may wait for a peer.
    """
    plan = Plan.of(ops, dtypes, rounds, max_bytes, seed, tolerance)
    args = (plan, parse_duration(timeout))
    return run_ranks(_check_world, world_size, backend, args=args, timeout=_JOB_SECONDS)[0]


def check_group(
    group: Backend | None = None,
    *,
    ops: Iterable[str] | None = None,
    dtypes: Iterable[torch.dtype | str] | None = None,
    rounds: int = 3,
    max_bytes: int | str = "4MiB",
    seed: int = 0,
    tolerance: float = 0.0,
) -> Report:
    """Checks `group` against a single-process reference. Every member calls this together.

    `ops` and `dtypes` choose a part of the suite. Each case runs `rounds` times with new random
    arguments. If a call raises, `group` is aborted, and the suite goes on in a new group.
    For a lossy backend, a float result may be off by `tolerance` times one plus its magnitude.
    """
    return _Suite(resolve(group), Plan.of(ops, dtypes, rounds, max_bytes, seed, tolerance)).run()


def _check_world(plan: "Plan", timeout: float) -> Report:
    return _Suite(resolve(None).new_group(timeout=timeout, group_desc="check"), plan).run()


@dataclass(frozen=True)
class Plan:
    ops: Sequence[str]
    dtypes: Sequence[torch.dtype]
    rounds: int
    max_bytes: int
    seed: int
    tolerance: float

    @classmethod
    def of(
        cls, ops: Any, dtypes: Any, rounds: int, max_bytes: int | str, seed: int, tolerance: float
    ) -> "Plan":
        if not 0 <= tolerance < 1:
            raise ValueError(f"tolerance must be from 0 to below 1, not {tolerance}")
        if rounds < 1:
            raise ValueError(f"rounds must be at least 1, not {rounds}")
        named = {dtype_name(dtype): dtype for dtype in DTYPES}
        chosen = [named[name] for name in _choose("dtype", dtypes, named)]
        return cls(
            _choose("op", ops, CASES), chosen, rounds, parse_size(max_bytes), seed, tolerance
        )

    def cells(self, group: Backend) -> Iterator[tuple[str, torch.dtype | None]]:
        for name in self.ops:
            case = CASES[name]
            if group.size >= case.min_ranks and (group.device.type == "cpu" or not case.host_only):
                yield from ((name, dtype) for dtype in (self.dtypes if case.per_dtype else [None]))


def _choose(kind: str, wanted: Any, valid: Collection[str]) -> list[str]:
    """In the suite's own order, which is then the same on every rank."""
    if wanted is None:
        return list(valid)
    entries = str(wanted).split(",") if isinstance(wanted, str | torch.dtype) else wanted
    names = [str(entry).strip().lower().removeprefix("torch.") for entry in entries]
    if not names:
        raise ValueError(f"choose at least one {kind}, or None for all")
    for name in names:
        if name not in valid:
            raise ValueError(unknown_name(kind, name, valid))
    return [name for name in valid if name in names]


class _LostError(Exception):
    """The ranks cannot go on together."""


class _Suite:
    def __init__(self, group: Backend, plan: Plan) -> None:
        if group.rank < 0:
            raise ValueError(f"this rank is not in group {group.group_name!r}")
        self._given = self._group = group
        self._plan, self._is_broken, self._broken_groups = plan, False, 0
        visit = group.store.add(f"conformance/visits/{group.rank}", 1)
        self._store = PrefixStore(f"conformance/{visit}", group.store)
        self._unsupported = state_of(group).checks["check"].transport([]).unsupported

    def run(self) -> Report:
        given, results, lost = self._given, [], None
        for name, dtype in self._plan.cells(given):
            label = dtype_name(dtype) if dtype else None
            try:
                if lost is None:
                    results.append(self._check(name, dtype, label))
                    continue
            except _LostError as error:
                lost = error
            results.append(Result(name, label, "failed", f"not checked: {lost}"))
        self._discard_own_group()
        # The first rank may host the store, so it leaves last.
        if lost is None and self._store.add("left", 1) and given.rank == 0:
            poll(lambda: self._store.add("left", 0) == given.size, given.timeout)
        return Report(given.get_backend(), given.size, tuple(results))

    def _check(self, name: str, dtype: torch.dtype | None, label: str | None) -> Result:
        case, findings = CASES[name], Findings()
        missing = next((need for need in case.needs if need in self._unsupported), None)
        raised, is_echo = "", False
        self._renew_group()
        try:
            if missing:
                _require_refusal(self._group, missing, findings)
            else:
                self._run_case(case, f"{self._plan.seed}/{name}/{label}", dtype, findings)
        except Exception as error:
            raised = f"{findings.latest or name} raised {type(error).__name__}: {error}"
            is_echo = isinstance(error, PeerError)
            self._group.abort()  # wakes the peers that wait for this rank
        mine = {"problems": findings.problems[:1], "checksums": findings.checksums}
        answers = self._compare(f"{name}/{label}", {**mine, "raised": raised, "echo": is_echo})
        self._is_broken = any(answer["raised"] for answer in answers.values())
        if problem := _first_problem(answers):
            return Result(name, label, "failed", problem)
        if missing:
            return Result(name, label, "unsupported", self._unsupported[missing])
        return Result(name, label, "passed")

    def _run_case(
        self, case: Case, seed: str, dtype: torch.dtype | None, findings: Findings
    ) -> None:
        plan, transfers = self._plan, "p2p" not in self._unsupported
        dtypes = [dtype] if dtype else plan.dtypes
        for index in range(plan.rounds if case.repeats else 1):
            limits = plan.max_bytes, plan.tolerance
            case.run(Round(self._group, findings, f"{seed}/{index}", dtypes, *limits, transfers))

    def _compare(self, cell: str, answer: Mapping[str, Any]) -> dict[int, Any]:
        """Every member's answer, by global rank."""
        given, store = self._given, self._store
        keys = {rank: f"{cell}/{rank}" for rank in given.ranks}
        try:
            store.set(keys[given.ranks[given.rank]], json.dumps(answer))
            # A peer may be waiting out the group's timeout.
            if poll(lambda: store.check(list(keys.values())), 2 * given.timeout + 5):
                return {rank: json.loads(store.get(key)) for rank, key in keys.items()}
            absent = [rank for rank, key in keys.items() if not store.check([key])]
        except RuntimeError as error:
            raise _LostError(f"the store failed during {cell}: {error}") from error
        raise _LostError(f"{name_ranks(absent)} never finished {cell}. {answer['raised']}".strip())

    def _renew_group(self) -> None:
        if not self._is_broken:
            return
        self._broken_groups += 1
        if self._broken_groups > _MAX_BROKEN_GROUPS:
            raise _LostError(f"the suite stops after {self._broken_groups} cases have raised")
        self._discard_own_group()
        try:
            self._group = self._given.new_group(self._given.ranks, sort_ranks=False)
        except CommError as error:
            raise _LostError(f"no new group could be made after a failure: {error}") from error

    def _discard_own_group(self) -> None:
        if self._group is not self._given:
            self._group.destroy_process_group()
            self._group = self._given


def _require_refusal(group: Backend, feature: str, findings: Findings) -> None:
    tensor, peer = torch.zeros(1, device=group.device), (group.rank + 1) % group.size
    try:
        if feature == "any_source":
            group.irecv(tensor)
        else:
            group.isend(tensor, group_dst=peer, tag=int(feature == "tags"))
    except UnsupportedError:
        return
    findings.problems.append(f"{feature!r} is declared as unsupported, but did not raise")


def _first_problem(answers: Mapping[int, Any]) -> str | None:
    raised = [(a["echo"], rank, a["raised"]) for rank, a in answers.items() if a["raised"]]
    wrong = [(rank, problem) for rank, answer in answers.items() for problem in answer["problems"]]
    if raised or wrong:
        rank, problem = min(raised)[1:] if raised else wrong[0]
        return f"rank {rank}: {problem}"
    seen: dict[str, tuple[int, int]] = {}
    for rank, answer in answers.items():
        for label, checksum in answer["checksums"].items():
            other, theirs = seen.setdefault(label, (rank, checksum))
            if theirs != checksum:
                return f"rank {other} and rank {rank} got different bits from {label}"
    return None
