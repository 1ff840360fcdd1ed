"""Results as a picture: time and bus bandwidth against size, a row of panels per series."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from ..machine import size_text
from ..usage import UsageError, require_writable
from .collectives import Case
from .results import Results

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import SubFigure

FORMATS = (".png", ".svg", ".pdf")
MAX_SERIES = 20
_MARKERS = "osD^vP*X"
# Names come from users, and a `$` in one is a dollar sign.
STYLE = {"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none"}


def require_plotting(path: Path) -> None:
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise UsageError("--plot needs matplotlib: pip install 'commbackend[plot]'") from None
    if path.suffix.lower() not in FORMATS:
        raise UsageError(f"--plot writes {', '.join(FORMATS)} files, so not {str(path)!r}")
    require_writable(path)


def require_drawable(cases: Iterable[Case], path: Path) -> None:
    require_plotting(path)
    count = len(_series(cases))
    if not count:
        raise UsageError("--plot draws time against size, and a barrier has no size")
    if count > MAX_SERIES:
        text = f"--plot draws up to {MAX_SERIES} combinations of collective, type, op and root"
        raise UsageError(f"{text}, not {count}")


def draw(results: Results, path: Path) -> None:
    draw_sections({results.caption(): results}, path)


def draw_sections(sections: Mapping[str, Results], path: Path) -> None:
    """Several runs, one below the other, each under its title and with its own legend."""
    import matplotlib.style
    from matplotlib.figure import Figure

    heights = [0.9 + 3.4 * len(_series(results.by_case())) for results in sections.values()]
    with matplotlib.style.context(["default", STYLE]):
        figure = Figure(figsize=(10, sum(heights)), dpi=130, layout="constrained")
        parts = figure.subfigures(len(heights), 1, squeeze=False, height_ratios=heights)
        for (part,), (title, results) in zip(parts, sections.items(), strict=True):
            part.suptitle(title)
            _draw_section(part, results)
        figure.savefig(path)


def _draw_section(figure: "SubFigure", results: Results) -> None:
    series = _series(results.by_case())
    lines = {}
    panels = figure.subplots(len(series), 2, squeeze=False)
    for name, (times, bandwidths) in zip(series, panels, strict=True):
        for index, backend in enumerate(results.backends):
            rows = [
                row
                for row in results.measurements
                if row.backend == backend and row.case.series == name
            ]
            if not rows:
                continue
            sizes = [row.case.bytes for row in rows]
            look = {
                "color": f"C{index}",
                "marker": _MARKERS[index % len(_MARKERS)],
                "markersize": 4,
                "linewidth": 1.3 if index else 2.4,
                "zorder": 2 if index else 3,
            }
            (lines[backend],) = times.plot(sizes, [row.seconds * 1e6 for row in rows], **look)
            bandwidths.plot(sizes, [row.busbw(results.ranks) for row in rows], **look)
        times.set_yscale("log")
        bandwidths.set_ylim(bottom=0)
        _label(times, name, "time per call (µs), lower is better")
        _label(bandwidths, name, "bus bandwidth (GB/s), higher is better")
    figure.legend(
        lines.values(),
        lines.keys(),
        loc="outside lower center",
        ncols=max(1, min(len(lines), 110 // (8 + max(map(len, lines))))),
        frameon=False,
    )


def _series(cases: Iterable[Case]) -> list[str]:
    return list(dict.fromkeys(case.series for case in cases if case.bytes))


def _label(axes: "Axes", title: str, quantity: str) -> None:
    from matplotlib.ticker import NullFormatter

    axes.set_xscale("log", base=2)
    axes.set(title=title, xlabel="size", ylabel=quantity)
    # The default labels of a log axis are written in mathtext, which is off.
    axes.xaxis.set_major_formatter(lambda size, _: size_text(size))
    axes.yaxis.set_major_formatter(lambda value, _: f"{value:,.10g}")
    axes.xaxis.set_minor_formatter(NullFormatter())
    low, high = axes.get_ylim()
    if axes.get_yscale() == "log" and high < 10 * low:  # too narrow for powers of ten alone
        axes.yaxis.set_minor_formatter(lambda value, _: f"{value:,.10g}")
    else:
        axes.yaxis.set_minor_formatter(NullFormatter())
    axes.tick_params(labelsize=8)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
