"""What the conformance suite found."""

import collections
from dataclasses import dataclass
from typing import Literal

Status = Literal["passed", "failed", "unsupported"]


@dataclass(frozen=True)
class Result:
    """One op on one dtype, or one case that cuts across dtypes, on all the ranks."""

    op: str
    dtype: str | None
    status: Status
    #: The first thing that went wrong, or the backend's reason for not supporting it.
    detail: str = ""


@dataclass(frozen=True)
class Report:
    """Every rank gets the same report."""

    backend: str
    world_size: int
    results: tuple[Result, ...]

    @property
    def failures(self) -> tuple[Result, ...]:
        return tuple(result for result in self.results if result.status == "failed")

    @property
    def passed(self) -> bool:
        """Whether nothing failed. What the backend declares as unsupported is no failure."""
        return not self.failures

    def __bool__(self) -> bool:
        return self.passed  # so that a bare `assert report` cannot pass by mistake

    def __str__(self) -> str:
        counts = collections.Counter(result.status for result in self.results)
        totals = ", ".join(f"{count} {status}" for status, count in sorted(counts.items()))
        lines = [f"{self.backend} at world size {self.world_size}: {totals}"]
        for failure in self.failures:
            dtype = f" on {failure.dtype}" if failure.dtype else ""
            lines.append(f"  {failure.op}{dtype}: {failure.detail}")
        return "\n".join(lines)
