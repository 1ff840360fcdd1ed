"""Runs the subcommands that read recordings, in this process or in a rank's."""

import contextlib
import io
import os
import sys

from commbackend._cli import main


def command(*words):
    """The exit status, and all that was printed."""
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        code = main([*map(str, words)])
    return code, output.getvalue()


def replay(processes, *words, typed=""):
    """In a process of its own, which a replay takes over."""

    def alone():
        for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT"):
            del os.environ[name]
        sys.stdin = io.StringIO(typed)
        return command("replay", *words)

    return values(processes(alone, 1))[0]


def values(outcomes):
    for outcome in outcomes:
        assert outcome.returned, outcome.traceback or outcome.stacks
    return [outcome.value for outcome in outcomes]


def line_of(script, mark):
    lines = script.read_text().splitlines()
    return f"{script}:{next(n for n, text in enumerate(lines, 1) if text.endswith(mark))}"
