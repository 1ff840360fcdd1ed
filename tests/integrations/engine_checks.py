"""What is asked of each engine."""

import json
import sys
from pathlib import Path

from tokens_per_second import generate

PYTHON, TOKENS = Path(sys.executable), 16


def check_generation(engine, folder):
    """Its tokens are those of its default, and the trace shows that we carried them."""
    trace = folder / "trace.json"
    default = generate(engine, PYTHON, False, TOKENS)["tokens"]
    traced = {"COMMBACKEND_TRACE": str(trace)}
    ours = generate(engine, PYTHON, True, TOKENS, variables=traced)["tokens"]
    assert ours == default
    assert len(set(ours)) > 4
    return [event["name"] for event in json.loads(trace.read_text())["traceEvents"]]
