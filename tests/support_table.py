"""Writes docs/support.md from results of `commbackend check`. That page has the commands."""

import argparse
import re
import sys
import tempfile
from pathlib import Path

from tabulate import tabulate

from commbackend._cli import check, main
from commbackend._setup.registry import backend_class
from commbackend.testing import check_group
from commbackend.testing._cases import CASES
from commbackend.testing._launch import launch

ROOT = Path(__file__).parents[1]
TARGET = ROOT / "docs" / "support.md"
sys.path += [str(ROOT / "benchmarks"), str(ROOT / "tests" / "backends" / "xla")]

# Where each backend's results come from, and the hardware that it has never run on.
BACKENDS = {
    "shm": ("Processes on one host", ""),
    "ucx": ("TCP on one host", "Separate machines, InfiniBand or RoCE"),
    "gloo": ("Processes on one host", ""),
    "hybrid": ("Two network namespaces", "Separate machines"),
    "mpi": ("Open MPI on one host", "InfiniBand, or any other fabric"),
    "xla": ("XLA's CPU replicas", "**A TPU**"),
    "nccl": ("", "**Any GPU**, one or several"),
    "xccl": ("", "**Any XPU**"),
}

PAGE = """\
# What each backend supports

`tests/support_table.py` writes the tables of ops on this page from the results of
[`commbackend check`](command-line.md#commbackend-check).

{origins}

{table}

| Entry | Meaning |
|---|---|
| all | Passed on every dtype, and with every reduce op that has a meaning for it |
| yes | Passed. The case cuts across dtypes |
| no | The backend declares it as unsupported, and the call raises `UnsupportedError` |
| untested | Written, but never run on its hardware |
| n/a | The case does not apply to this kind of device |

The dtypes are {dtypes}. [Testing](testing.md) says what each row checks.

{reasons}

{claims}## Regenerating this page

`mpi` and `xla` need their own environments, so their results are saved first. The script checks
`shm`, `ucx`, `gloo` and `hybrid` itself, which needs root for the namespaces.

```sh
mpirun -n 3 commbackend check mpi --json mpi.json    # where mpi4py is installed
python tests/support_table.py --save-xla xla.json    # where torch-xla is installed
.venv/bin/python tests/support_table.py mpi.json xla.json
```
"""


def save_xla(path):
    """Its ranks are threads of torch_xla.launch, which the command cannot start."""
    from xla_replicas import on_replicas

    report = on_replicas(lambda world: check_group(world, rounds=1, max_bytes=1024), 2)[0]
    check.save(report, path)


def check_here(folder):
    from namespaces import make_hosts

    def command(name, *more):
        return main(["check", name, "--json", str(folder / f"{name}.json"), *more])

    def on_hosts(hosts):
        hosts.enter([0, 0, 1, 1])
        command("hybrid", "--rounds", "1")

    command("shm", "-n", "3")
    command("ucx", "-n", "3", "--rounds", "1")
    command("gloo", "-n", "3", "--rounds", "1")
    with make_hosts(2) as hosts:
        launch(on_hosts, 4, (hosts,), timeout=600)
    return [folder / f"{name}.json" for name in ("shm", "ucx", "gloo", "hybrid")]


def entry(name, report, op):
    if report is None:
        if CASES[op].host_only:
            return "n/a"
        return "no" if set(CASES[op].needs) & set(backend_class(name).unsupported) else "untested"
    results = [result for result in report.results if result.op == op]
    if failed := [result.dtype or op for result in results if result.status == "failed"]:
        return f"**fails** on {', '.join(failed)}"
    if not results:
        return "n/a"
    if results[0].status == "unsupported":
        return "no"
    return "all" if CASES[op].per_dtype else "yes"


def page(reports):
    dtypes = [result.dtype for result in reports["shm"].results if result.op == "all_reduce"]
    origins = []
    for name, (ran_on, never) in BACKENDS.items():
        report = reports.get(name)
        if ran_on and {result.dtype for result in report.results} != {*dtypes, None}:
            sys.exit(f"the results of {name} are not of the whole suite")
        checked = f"{ran_on}, {report.world_size} ranks" if ran_on else "Nothing"
        origins.append([f"`{name}`", checked, never])
    rows = [[f"`{op}`", *(entry(name, reports.get(name), op) for name in BACKENDS)] for op in CASES]
    reasons = [
        [f"`{name}`", f"`{feature}`", reason]
        for name in BACKENDS
        for feature, reason in backend_class(name).unsupported.items()
    ]
    return PAGE.format(
        origins=tabulate(origins, ["Backend", "Checked on", "Has never run on"], "github"),
        table=tabulate(rows, ["Op or case", *(f"`{name}`" for name in BACKENDS)], "github"),
        dtypes=", ".join(dtypes),
        claims=re.search(r"## Claims.*?\n(?=## )", TARGET.read_text(), re.DOTALL)[0],
        reasons=tabulate(reasons, ["Backend", "Lacks", "Because"], "github"),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("saved", nargs="*", type=Path, help="the results of mpi and xla")
    parser.add_argument("--save-xla", type=Path, metavar="FILE", help="only check xla")
    arguments = parser.parse_args()
    if arguments.save_xla:
        save_xla(arguments.save_xla)
        sys.exit()
    reports = {report.backend: report for report in map(check.load, arguments.saved)}
    if missing := {"mpi", "xla"} - set(reports):
        parser.error(f"the saved results of {' and '.join(sorted(missing))} are missing")
    with tempfile.TemporaryDirectory() as folder:
        reports |= {report.backend: report for report in map(check.load, check_here(Path(folder)))}
    TARGET.write_text(page(reports))
