"""Show where each rank of a running job is, and who holds the others up."""

import argparse
import json
import os
import socket
import sys
import time
from datetime import timedelta
from typing import Any
from urllib.parse import urlparse

from . import sources
from .display import as_json, as_text
from .finding import Job

_REFRESH_SECONDS = 1.0
_STORE_SECONDS = 5.0
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "pid",
        nargs="?",
        type=int,
        help="the process of a rank or of its launcher (default: all of your jobs on this host)",
    )
    parser.add_argument(
        "--store",
        type=_parse_store,
        metavar="HOST:PORT",
        help="the job's store, or its file://, to see the ranks on other hosts",
    )
    parser.add_argument("--watch", action="store_true", help="refresh every second, until Ctrl-C")
    parser.add_argument("--json", action="store_true", help="print one line of JSON instead")


def run(arguments: argparse.Namespace) -> int:
    store = arguments.store and _connect(arguments.store)
    while True:
        jobs = _find_jobs(arguments.pid, store)
        if arguments.json:
            print(json.dumps(as_json(jobs)), flush=True)
        else:
            clear = _CLEAR_SCREEN if arguments.watch and sys.stdout.isatty() else ""
            text = "\n\n".join(map(as_text, jobs)) or _nothing_found(arguments.pid, store)
            print(clear + text, flush=True)
        if not arguments.watch:
            return 0 if jobs else 1
        time.sleep(_REFRESH_SECONDS)


def _find_jobs(pid: int | None, store: Any) -> list[Job]:
    try:
        posted = sources.in_store(store) if store else []
    except RuntimeError as error:
        raise ConnectionError(f"the job's store has gone: {error}") from None
    by_job: dict[str, list[sources.Sighting]] = {}
    wanted = {each.report.job for each in posted if each.report}
    for sighting in (*posted, *sources.on_this_host(sources.processes())):
        assert sighting.report
        by_job.setdefault(sighting.report.job, []).append(sighting)
        if not posted and (pid is None or pid in sources.ancestry(sighting.report.pid)):
            wanted.add(sighting.report.job)
    return [Job(sightings, bool(store)) for job, sightings in by_job.items() if job in wanted]


def _nothing_found(pid: int | None, store: Any) -> str:
    text = "None of your jobs on this host" if pid is None else f"No job under process {pid}"
    elsewhere = ", and no rank has told the store that it is idle" if store else ""
    return f"{text} has a commbackend group{elsewhere}."


def _parse_store(text: str) -> str | tuple[str, int]:
    """A file's path, or a host and a port."""
    text = text.strip()
    if text.lower().startswith("file://"):
        return text[len("file://") :]
    try:
        url = urlparse(text if "://" in text else f"tcp://{text}")
        if url.scheme == "tcp" and url.hostname and url.port:
            return url.hostname, url.port
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is neither HOST:PORT nor file://PATH")


def _connect(place: str | tuple[str, int]) -> Any:
    # Tried first, since torch would make the file, or retry the port with a stack trace each time.
    if isinstance(place, str):
        os.stat(place)
    else:
        try:
            socket.create_connection(place, _STORE_SECONDS).close()
        except OSError as error:
            raise ConnectionError(f"no store answers at {place[0]}:{place[1]}: {error}") from None
    from torch.distributed import DistStoreError, FileStore, TCPStore

    if isinstance(place, str):
        return FileStore(place, -1)
    try:
        return TCPStore(*place, timeout=timedelta(seconds=_STORE_SECONDS), wait_for_workers=False)
    except RuntimeError as error:
        if isinstance(error, DistStoreError) and "TLS" in str(error):
            raise PermissionError(
                f"the store at {place[0]}:{place[1]} needs the job's secret: set "
                "TORCH_TCPSTORE_TLS_PSK, or torch's other TLS variables, as the job has them. "
                f"{error}"
            ) from None
        raise ConnectionError(f"{place[0]}:{place[1]} is not a store: {error}") from None
