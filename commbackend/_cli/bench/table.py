"""Results as text, in nccl-tests' columns."""

import statistics
from collections.abc import Callable

from tabulate import tabulate

from .results import Measurement, Results

_MOST_IN_FULL = 2  # with more backends, only their times fit a terminal

_Column = Callable[[Measurement, int], str]
_TIME = "time\n(us)"
_COLUMNS: dict[str, _Column] = {
    _TIME: lambda row, ranks: f"{row.seconds * 1e6:.2f}",
    "algbw\n(GB/s)": lambda row, ranks: f"{row.algbw:.2f}",
    "busbw\n(GB/s)": lambda row, ranks: f"{row.busbw(ranks):.2f}",
    "#wrong\n": lambda row, ranks: _wrong([row]),
}


def render(results: Results) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    lines = [f"# {versions}", f"# {results.caption()}"]
    for backend, facts in results.backends.items():
        lines.append(f"# {backend}: {_describe(facts)}")
    for collective in dict.fromkeys(row.case.collective for row in results.measurements):
        lines += ["", collective, _table(results, collective)]
    return "\n".join(lines)


def _describe(facts: dict[str, object]) -> str:
    return ", ".join(
        _describe(value) if isinstance(value, dict) else f"{key}={value}"
        for key, value in facts.items()
        if value != {}
    )


def _table(results: Results, collective: str) -> str:
    first, *others = backends = list(results.backends)
    in_full = len(backends) <= _MOST_IN_FULL
    columns = _COLUMNS if in_full else {_TIME: _COLUMNS[_TIME]}
    headers = ["\nsize\n(B)", "\ncount\n(elements)", "\ntype", "\nredop", "\nroot"]
    for backend in backends:
        headers += [f"{backend if title == _TIME else ''}\n{title}" for title in columns]
    headers += ["\n#wrong"] * (not in_full) + ["\nspeed-up"] * bool(others)
    lines, speedups = [], []
    for case, rows in results.by_case().items():
        if case.collective != collective:
            continue
        root = -1 if case.root is None else case.root
        cells = [case.bytes, case.count, case.dtype or "none", case.op or "none", root]
        for backend in backends:
            row = rows.get(backend)
            cells += [column(row, results.ranks) if row else "-" for column in columns.values()]
        if not in_full:
            cells.append(_wrong(list(rows.values())))
        rivals = [rows[backend].seconds for backend in others if backend in rows]
        if rivals and first in rows:
            speedups.append(min(rivals) / rows[first].seconds)
            cells.append(_ratio(speedups[-1]))
        elif others:
            cells.append("-")
        lines.append(cells)
    text = tabulate(lines, headers, disable_numparse=True, stralign="right")
    if speedups:
        rival = others[0] if len(others) == 1 else "the fastest of the others"
        mean, worst = _ratio(statistics.geometric_mean(speedups)), _ratio(min(speedups))
        text += f"\nspeed-up of {first} over {rival}: {mean} geometric mean, {worst} worst"
    return text


def _ratio(value: float) -> str:
    return f"{value:.2f}x" if value >= 0.1 else f"{value:.2g}x"


def _wrong(rows: list[Measurement]) -> str:
    counts = [row.wrong for row in rows if row.wrong is not None]
    return str(sum(counts)) if counts else "N/A"
