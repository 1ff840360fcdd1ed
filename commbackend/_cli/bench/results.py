"""What a run measured, and the JSON file that keeps it."""

import dataclasses
import json
import math
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, get_type_hints

from .. import machine
from ..usage import UsageError
from .collectives import COLLECTIVES, Case

FORMAT, VERSION = "commbackend-bench", 1


@dataclass(frozen=True)
class Measurement:
    backend: str
    case: Case
    seconds: float
    #: Wrong elements over all ranks, or None if results were not checked.
    wrong: int | None

    @property
    def algbw(self) -> float:
        """In GB/s, as is `busbw`."""
        return self.case.bytes / self.seconds / 1e9

    def busbw(self, ranks: int) -> float:
        return self.algbw * COLLECTIVES[self.case.collective].bus_factor(ranks)


@dataclass(frozen=True)
class Results:
    ranks: int
    method: dict[str, Any]
    #: Facts about each backend, in the order given.
    backends: dict[str, dict[str, Any]]
    measurements: list[Measurement]
    hardware: dict[str, Any] = field(default_factory=machine.hardware)
    versions: dict[str, str] = field(default_factory=machine.versions)
    created: str = field(
        default_factory=lambda: datetime.now(timezone.utc).isoformat(timespec="seconds")
    )

    def caption(self) -> str:
        ranks = f"{self.ranks} rank{'s' * (self.ranks != 1)}"
        return f"{ranks} on {self.hardware['cpu']} ({self.hardware['cores']} cores)"

    def by_case(self) -> dict[Case, dict[str, Measurement]]:
        cases: dict[Case, dict[str, Measurement]] = {}
        for measurement in self.measurements:
            cases.setdefault(measurement.case, {})[measurement.backend] = measurement
        return cases

    def save(self, path: Path) -> None:
        rows = [
            {
                "backend": row.backend,
                **dataclasses.asdict(row.case),
                "seconds": row.seconds,
                "algbw_gb_per_s": row.algbw,
                "busbw_gb_per_s": row.busbw(self.ranks),
                "wrong": row.wrong,
            }
            for row in self.measurements
        ]
        facts = {key: value for key, value in vars(self).items() if key != "measurements"}
        document = {"format": FORMAT, "version": VERSION, **facts, "measurements": rows}
        path.write_text(json.dumps(document, indent=1) + "\n")


def load(path: Path) -> Results:
    name = repr(str(path))
    try:
        document = json.loads(path.read_bytes())
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise ValueError(f"its format is not {FORMAT!r}")
        if document["version"] != VERSION:
            text = f"{name} has format version {document['version']!r}, but this release reads"
            raise UsageError(f"{text} version {VERSION}; upgrade commbackend")
        return _results(document)
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error.strerror}") from None
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UsageError(f"{name} is not a file from `commbackend bench --json`: {cause}") from None


def _results(document: dict[str, Any]) -> Results:
    results = Results(
        _typed(document, "ranks", int),
        _typed(document, "method", dict),
        {name: dict(facts) for name, facts in _typed(document, "backends", dict).items()},
        [_measurement(row) for row in _typed(document, "measurements", list)],
        _typed(document, "hardware", dict),
        _typed(document, "versions", dict),
        _typed(document, "created", str),
    )
    if results.ranks < 1 or not results.measurements:
        raise ValueError("it has no ranks or no measurements")
    if any(row.backend not in results.backends for row in results.measurements):
        raise ValueError("it has a measurement of a backend that it does not list")
    results.caption()  # raises for missing hardware facts
    return results


def _measurement(row: dict[str, Any]) -> Measurement:
    case = Case(**{key: _typed(row, key, kind) for key, kind in get_type_hints(Case).items()})
    seconds = float(_typed(row, "seconds", int | float))
    if case.collective not in COLLECTIVES:
        raise ValueError(f"{case.collective!r} is not a collective")
    if not 0 < seconds < math.inf or not 0 <= case.bytes < 2**63:
        raise ValueError(f"{case.bytes} bytes in {seconds} seconds is not a measurement")
    return Measurement(_typed(row, "backend", str), case, seconds, _typed(row, "wrong", int | None))


def _typed(record: dict[str, Any], key: str, kind: Any) -> Any:
    if not isinstance(record[key], kind):
        raise TypeError(f"{key!r} cannot be {record[key]!r:.40}")
    return record[key]
