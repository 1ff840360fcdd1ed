"""Tokens per second at tensor parallel 2: under each engine, on its default and on commbackend.

It uses the environments that `make test-integrations` builds. Each rank has one core.
"""

import argparse
import json
import os
import statistics
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from isolation import TWO_RANKS, run_isolated
from tabulate import tabulate

#: Transformers cannot split GPT-2's layers, nor vLLM SmolLM2's nine heads.
MODELS = {"transformers": "HuggingFaceTB/SmolLM2-135M-Instruct", "vllm": "openai-community/gpt2"}
#: Each engine's environment.
ENGINES = {"transformers": "trainers", "vllm": "vllm"}


def generate(
    engine: str,
    python: Path,
    ours: bool,
    tokens: int = 16,
    repeats: int = 1,
    variables: Mapping[str, str] = {},
) -> dict[str, Any]:
    """Starts the engine, and gives the `tokens` that it generated and each repeat's `seconds`."""
    cores = "|".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
    launcher: tuple[str, ...] = ()
    variables = dict(variables)
    settings = {"model": MODELS[engine]}
    if engine == "transformers":
        launcher, settings["backend"] = TWO_RANKS, "commbackend" if ours else "gloo"
    else:
        variables["VLLM_CPU_OMP_THREADS_BIND"] = cores
        variables |= {"VLLM_PLUGINS": "commbackend"} if ours else {}

    script = Path(__file__).absolute().with_name("generate.py")
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "output.json")
        arguments = (*launcher, script, engine, json.dumps(settings), tokens, repeats, output)
        run_isolated(python, arguments, variables, Path(folder))
        return dict(json.loads(output.read_text()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engines", nargs="+", type=str.lower, choices=ENGINES, default=ENGINES)
    parser.add_argument("--tokens", type=int, default=64, help="at most 240")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--environments", type=Path, default="~/.cache/commbackend-envs")
    options = parser.parse_args()
    if not 1 <= options.tokens <= 240 or options.repeats < 1:
        parser.error("--tokens must be from 1 to 240, and --repeats at least 1")

    rows = []
    for engine in options.engines:
        environment = ENGINES[engine]
        python = options.environments.expanduser().absolute() / environment / "bin" / "python"
        if not python.exists():
            parser.error(f"{python} is missing: run make test-integrations PARTS={environment}")
        default, ours = (
            generate(engine, python, ours, options.tokens, options.repeats)
            for ours in (False, True)
        )
        rates = [_rate(options.tokens, run["seconds"]) for run in (default, ours)]
        same = "yes" if default["tokens"] == ours["tokens"] else "no"
        rows.append([engine, MODELS[engine], *rates, same])
    print("Tokens per second: the median, and the range")
    print(tabulate(rows, ["engine", "model", "default", "commbackend", "same tokens"]))


def _rate(tokens: int, seconds: list[float]) -> str:
    rates = [tokens / each for each in seconds]
    return f"{statistics.median(rates):.1f} ({min(rates):.1f} to {max(rates):.1f})"


if __name__ == "__main__":
    main()
