"""A survey as text."""

import statistics

from tabulate import tabulate

from ..._status.finding import printable
from .findings import Survey, latency_text, rate_text

# A column for each host would not fit on a screen beyond this.
_MOST_COLUMNS = 6


def render(survey: Survey) -> str:
    hosts = survey.hosts
    if len(hosts) == 1:
        return f"Every rank is on {printable(hosts[0].name)}, so there is no link to measure."
    verdicts = [finding.text for finding in survey.findings]
    lines = "\n".join(verdicts or ["No link is blocked or slow."]).splitlines()
    heading = f"{len(hosts)} hosts" + (f" on {survey.backend}" if survey.backend else "")
    table = _by_link(survey) if len(hosts) <= _MOST_COLUMNS else _by_host(survey)
    return "\n\n".join([heading, table, "\n".join(map(printable, lines))])


def _by_link(survey: Survey) -> str:
    names = [printable(host.name) for host in survey.hosts]
    cells = dict.fromkeys(survey.blocked, "blocked") | {
        (link.sender, link.receiver): (
            f"{latency_text(link.latency_seconds)}, {rate_text(link.bytes_per_second)}"
        )
        for link in survey.links
    }
    rows = [
        [printable(str(host)), *(cells.get((sender, to), "-") for to in range(len(names)))]
        for sender, host in enumerate(survey.hosts)
    ]
    return tabulate(rows, ["from", *(f"to {name}" for name in names)], disable_numparse=True)


def _by_host(survey: Survey) -> str:
    rows = []
    for index, host in enumerate(survey.hosts):
        sent = [link for link in survey.links if link.sender == index]
        received = [link for link in survey.links if link.receiver == index]
        row = [printable(str(host)), str(len(sent)), str(sum(index in p for p in survey.blocked))]
        if sent:
            row.append(latency_text(statistics.median(link.latency_seconds for link in sent)))
            for links in (sent, received):
                row.append(rate_text(statistics.median(link.bytes_per_second for link in links)))
        rows.append(row + ["-"] * (6 - len(row)))
    headers = ["host", "peers", "blocked", "median latency", "sending", "receiving"]
    return tabulate(rows, headers, disable_numparse=True)
