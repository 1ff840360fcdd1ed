"""Show where a recorded job's time went, and who waited for whom."""

import argparse
import collections
from collections.abc import Iterator
from pathlib import Path

from tabulate import tabulate

from .._status.finding import printable
from .._status.report import spans
from ..recorder._report import Summary, Timelines, read_timelines
from ..recorder._statistics import Statistics, rows_of
from ..recorder._timeline import write_trace
from .bench.plot import STYLE, require_plotting
from .recording import progress, reading_recordings
from .usage import UsageError, parse_path, require_writable

_MOST_ROWS, _MOST_WAITERS = 8, 3
_PLOT_BINS = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="DIR_OR_TRACE", type=parse_path, help="from run --record, or --trace")
    add("--plot", metavar="FILE", type=parse_path, help="draw the waits over time")
    add("--trace", metavar="FILE", type=parse_path, help="write a recording's Perfetto trace")


@reading_recordings
def run(arguments: argparse.Namespace) -> int:
    if arguments.plot:
        require_plotting(arguments.plot)
    if arguments.trace:
        if arguments.source.is_file():
            raise UsageError(f"--trace needs a recording's folder, not {str(arguments.source)!r}")
        require_writable(arguments.trace)
    timelines = read_timelines(arguments.source)
    with progress(timelines.calls) as bar:
        summary = Summary(timelines.parts, bar.update)
    print("\n\n".join(_sections(timelines, summary)), flush=True)
    if arguments.plot:
        _draw(summary, arguments.plot)
    if arguments.trace:
        write_trace(arguments.trace, timelines.parts, timelines.missing)
    return 0


def _sections(timelines: Timelines, summary: Summary) -> Iterator[str]:
    ranks = f"{len(summary.ranks)} rank{'s' * (len(summary.ranks) != 1)}"
    missing = f" The calls of rank {spans(timelines.missing)} are missing." * bool(
        timelines.missing
    )
    yield (
        f"{timelines.calls:,} calls on {ranks} in {summary.duration / 1e9:,.3f} s. "
        f"The tables add up all ranks.{missing}"
    )
    if summary.by_size:
        yield str(Statistics(rows_of(summary.by_size), {}))
    by_line = sorted(summary.by_line.items(), key=lambda item: -item[1][2])
    if rows := [
        [printable(line), printable(op), calls, nbytes, time / 1e6]
        for (line, op), (calls, nbytes, time) in by_line
        if line
    ]:
        yield _table(rows, ["line", "op", "calls", "bytes", "time (ms)"])
    late = sorted(filter(summary.waited_for, summary.ranks), key=summary.waited_for, reverse=True)
    if late:
        headers = ["others waited for", "time (ms)", "of the run", "who waited (ms)", "mostly at"]
        yield _table([_lateness(summary, rank) for rank in late], headers)
    stuck = collections.defaultdict(list)
    for rank, call in summary.unfinished.items():
        line = f" at {call.line}" if call.line else ""
        stuck[printable(f"{call.name} on group {call.group_name!r}{line}")].append(rank)
    if stuck:
        yield _table([[spans(ranks), call] for call, ranks in stuck.items()], ["rank", "ended in"])
    if (slow := summary.straggler()) is None:
        yield "There is no straggler."
    else:
        share = _share(summary, slow)
        yield f"Rank {slow} is a straggler: the others waited for it for {share} of the run."


def _lateness(summary: Summary, rank: int) -> list[object]:
    waiters = (+summary.waiters[rank]).most_common()
    who = [f"rank {waiter}: {time / 1e6:,.1f}" for waiter, time in waiters[:_MOST_WAITERS]]
    who += [f"{len(waiters) - _MOST_WAITERS} more"] if waiters[_MOST_WAITERS:] else []
    line = printable(summary.late_at[rank].most_common(1)[0][0] or "")
    time = summary.waited_for(rank) / 1e6
    return [f"rank {rank}", time, _share(summary, rank), ", ".join(who), line]


def _share(summary: Summary, rank: int) -> str:
    """Async calls can wait at the same time, so their sum can exceed the run's length."""
    return f"{min(summary.waited_for(rank) / max(summary.duration, 1), 1):.0%}"


def _table(rows: list[list[object]], headers: list[str]) -> str:
    more = f"\nand {len(rows) - _MOST_ROWS} more" if rows[_MOST_ROWS:] else ""
    return tabulate(rows[:_MOST_ROWS], headers, floatfmt=",.3f", intfmt=",") + more


def _draw(summary: Summary, path: Path) -> None:
    """A row for each rank, which is dark where the others waited for it."""
    import matplotlib.style
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    waits = [*zip(summary.arrivals, summary.lasts, summary.longest, strict=True)]
    origin = min((arrival - longest for arrival, _, longest in waits), default=0)
    width = max(summary.arrivals, default=origin) - origin
    step = width // _PLOT_BINS + 1
    shares = [[0.0] * _PLOT_BINS for _ in range(max(summary.ranks, default=0) + 1)]
    for arrival, last, longest in waits:
        start, end = arrival - longest - origin, arrival - origin
        for index in range(start // step, end // step + 1):
            overlap = min(end, (index + 1) * step) - max(start, index * step)
            shares[last][index] += 100 * overlap / step
    with matplotlib.style.context(["default", STYLE]):
        figure = Figure(figsize=(10, 2 + min(len(shares), 24) / 4), dpi=130, layout="constrained")
        axes = figure.subplots()
        extent = (0, step * _PLOT_BINS / 1e9, len(shares) - 0.5, -0.5)
        image = axes.imshow(shares, cmap="Reds", vmin=0, vmax=100, aspect="auto", extent=extent)
        image.set_interpolation("nearest")
        axes.set(title="Who kept the others waiting", xlabel="time (s)", ylabel="rank")
        axes.yaxis.set_major_locator(MaxNLocator(integer=True))
        figure.colorbar(image, label="% of the time")
        figure.savefig(path)
