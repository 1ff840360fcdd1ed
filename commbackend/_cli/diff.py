"""Find the first call at which two recorded runs differ."""

import argparse
import textwrap
from collections.abc import Iterator

from tabulate import tabulate

from .._status.finding import printable
from .._status.report import name_spans
from ..recorder._diff import Comparison, Difference, Finding, Kind
from ..recorder._entries import Entry, Trait
from ..recorder._folder import Recording
from .recording import add_ignore_flag, progress, reading_recordings
from .usage import parse_path

_MOST_PARAMETERS = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("first", metavar="A", type=parse_path, help="a folder from run --record")
    parser.add_argument("second", metavar="B", type=parse_path, help="another one")
    add_ignore_flag(parser)


@reading_recordings
def run(arguments: argparse.Namespace) -> int:
    runs = Recording(arguments.first), Recording(arguments.second)
    comparison = Comparison(*runs, arguments.ignore)
    with progress(len(comparison.ranks)) as bar:
        finding = comparison.run(
            lambda share: bar.update(min(share, len(comparison.ranks) - bar.n))
        )
    if finding.difference:
        print(_describe(finding, finding.difference, runs))
    else:
        verdict = "are equal" if _is_conclusive(finding, runs) else "agree as far as is known"
        print(f"The runs {verdict}: {finding.calls:,} calls on {name_spans(comparison.ranks)}.")
    for note in _notes(finding, runs):
        print(f"Note: {printable(note)}.")
    return int(finding.difference is not None or not _is_conclusive(finding, runs))


def _is_conclusive(finding: Finding, runs: tuple[Recording, Recording]) -> bool:
    return finding.is_whole and not finding.undigested and runs[0].ranks == runs[1].ranks


def _describe(finding: Finding, difference: Difference, runs: tuple[Recording, Recording]) -> str:
    ranks, call = name_spans([difference.rank, *finding.others]), difference.call
    line = f", at {call.line}" if call.line else ""
    heading = f"The runs first differ on {ranks} in step {call.step}{line}."
    if difference.kind in (Kind.INPUT, Kind.OUTPUT):
        rows = [["call", _call(call)]]
    else:
        pairs = zip(runs, difference.calls, strict=True)
        rows = [[f"in {run.folder}", _placed(each) if each else "no call"] for run, each in pairs]
    if names := finding.parameters:
        more = f" and {len(names) - _MOST_PARAMETERS} more" if names[_MOST_PARAMETERS:] else ""
        rows.append(["DDP's bucket", ", ".join(names[:_MOST_PARAMETERS]) + more])
    if finding.previous:
        rows.append(["the call before", _placed(finding.previous)])
    rows = [[*map(printable, row)] for row in rows]
    table = textwrap.indent(tabulate(rows, tablefmt="plain", disable_numparse=True), "  ")
    return "\n\n".join([printable(heading), table, printable(_cause(difference, ranks, runs))])


def _cause(difference: Difference, ranks: str, runs: tuple[Recording, Recording]) -> str:
    if difference.kind is Kind.INPUT:
        return (
            f"The input differs. The cause is the computation or the data of {ranks}, which had "
            "received the same in both runs up to this call."
        )
    if difference.kind is Kind.OUTPUT:
        first, second = (run.header.backend for run in runs)
        backends = f" The backends were {first} and {second}." if first != second else ""
        return (
            "The inputs are equal, but the outputs differ. The cause is the transport, or the "
            f"layout of the ranks.{backends}"
        )
    if difference.kind is Kind.ENDING:
        return "The call ended well in only one run. The other failed, hung or was killed in it."
    if None in difference.calls:
        shorter = runs[difference.calls.index(None)].folder
        return (
            f"The calls differ. The run in {shorter} took another path, or ended before this one."
        )
    return "The calls differ. The program took another path, or its tensors have other sizes."


def _notes(finding: Finding, runs: tuple[Recording, Recording]) -> Iterator[str]:
    for run in runs:
        if run.missing:
            yield f"{run.folder} lacks {name_spans(run.missing)}; copy in the files from every host"
    if not finding.is_whole:
        yield "a recording reached its limit, so only the first calls were compared"
    if finding.undigested:
        yield f"{finding.undigested:,} calls have no digests, so their data was not compared"
    if call := finding.pickles:
        yield (
            f"the pickles sent in step {call.step} at {call.line} differ. That does not count, "
            "since equal objects can have different pickles"
        )


def _call(call: Entry) -> str:
    number = f", call {call.number}" if call.number else ""
    state = " [unfinished]" if call.end is None else " [failed]" * bool(call.traits & Trait.FAILED)
    return f"{call.describe()}{state}{number} on group {call.group_name!r}"


def _placed(call: Entry) -> str:
    return f"{_call(call)}, in step {call.step}" + (f" at {call.line}" if call.line else "")
