"""A job as JSON, and as a table."""

from typing import Any

from tabulate import tabulate

from .finding import Job, printable
from .report import ranks_in, spans

FORMAT, FORMAT_VERSION = "commbackend-status", 1

_HEADERS = ["rank", "process", "groups", "state", "call", "for", "waits for", "line"]


def as_json(jobs: list[Job]) -> dict[str, Any]:
    return {"format": FORMAT, "version": FORMAT_VERSION, "jobs": [*map(_describe, jobs)]}


def as_text(job: Job) -> str:
    """Ranks that are doing the same share a row."""
    facts = _describe(job)
    alike: dict[tuple[str, ...], list[dict[str, Any]]] = {}
    for rank in facts["ranks"]:
        waits = rank["waits"]
        cells = (
            printable(", ".join(group["name"] for group in rank["groups"])),
            _state(rank),
            "\n".join(printable(_call(wait)) for wait in waits),
            "\n".join(spans(wait["waits_for"]) for wait in waits),
            printable(rank["line"] or ""),
        )
        alike.setdefault(cells, []).append(rank)
    rows = []
    for (groups, state, calls, awaited, line), ranks in alike.items():
        waits = zip(*(rank["waits"] for rank in ranks), strict=False)
        seconds = "\n".join(f"{max(wait['seconds'] for wait in each):.1f} s" for each in waits)
        one = ranks[0]
        process = f"{one['host']}:{one['pid']}" if len(ranks) == 1 and one["pid"] else ""
        numbers = spans(rank["rank"] for rank in ranks)
        rows.append([numbers, printable(process), groups, state, calls, seconds, awaited, line])
    backend = "".join(f" on {group.backend}" for group in job.first.groups[:1])
    heading = f"{printable(facts['command'])}: {len(facts['ranks'])} ranks{backend}"
    return f"{heading}\n\n{tabulate(rows, _HEADERS, disable_numparse=True)}\n\n{facts['finding']}"


def _state(rank: dict[str, Any]) -> str:
    if rank["state"] != "running":
        return str(rank["state"])
    return "debugging" if rank["debugger"] else "waiting" if rank["waits"] else "running"


def _call(wait: dict[str, Any]) -> str:
    return f"{wait['call']} on {wait['group']}" if wait["group"] else str(wait["call"])


def _describe(job: Job) -> dict[str, Any]:
    culprits, sentence = job.finding()
    return {
        "command": job.first.command,
        "ranks": [_describe_rank(job, rank) for rank in job.states],
        "culprits": culprits,
        "finding": sentence,
    }


def _describe_rank(job: Job, rank: int) -> dict[str, Any]:
    report = job.reports.get(rank)
    return {
        "rank": rank,
        "state": job.states[rank],
        "host": report and report.host,
        "pid": report and report.pid,
        "line": report and report.line,
        "debugger": bool(report and report.in_debugger),
        "groups": [
            {"name": g.name, "backend": g.backend, "size": len(ranks_in(g.ranks))}
            for g in (report.groups if report else ())
        ],
        "waits": [
            {
                "call": wait.call,
                "group": wait.group and job.groups[wait.group].name,
                "seconds": round(wait.seconds, 3),
                "waits_for": job.awaited(rank, wait),
            }
            for wait in (report.waits if report else ())
        ],
    }
