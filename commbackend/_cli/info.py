"""Show the versions, and each backend with what it offers or lacks."""

import argparse

from tabulate import tabulate

from .._base import torch_internals
from .._base.errors import BackendUnavailableError
from .._setup.registry import backend_class, backend_names, unavailable_reason
from .._setup.selection import COMMON_OPTIONS
from . import machine


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(arguments: argparse.Namespace) -> int:
    hardware = machine.hardware()
    print(", ".join(f"{name} {version}" for name, version in machine.versions().items()))
    memory = machine.size_text(hardware["memory_bytes"])
    print(f"{hardware['cpu']}, {hardware['cores']} cores, {memory}, {hardware['system']}\n")
    rows = [_row(name) for name in backend_names()]
    rows.sort(key=lambda row: row[1] != "yes")
    headers = ["backend", "available", "devices", "options", "details"]
    print(tabulate(rows, headers, disable_numparse=True))
    print(f"\nEvery backend also takes: {', '.join(COMMON_OPTIONS)}")
    _list_torch_internals()
    return 0


def _list_torch_internals() -> None:
    """It comes after the backends have been loaded, since the native core then adds its own."""
    rows = [
        [name, "yes" if use.in_use else "no", "speed" if use.only_for_speed else "a feature"]
        for name, use in torch_internals.USES.items()
    ]
    print(f"\n{tabulate(rows, ['private part of torch', 'in use', 'serves'])}")


def _row(name: str) -> list[str]:
    reason = unavailable_reason(name)
    try:
        cls = backend_class(name)
    except BackendUnavailableError as error:
        return [name, "no", "", "", str(error)]
    try:
        offers = [", ".join(cls.device_types), "\n".join(cls.option_parsers)]
        facts = [f"{key}: {value}" for key, value in cls.details().items()] if not reason else []
    except (Exception, SystemExit) as error:
        offers, facts = ["", ""], [f"it cannot describe itself ({type(error).__name__}: {error})"]
    return [name, "no" if reason else "yes", *offers, reason or "\n".join(facts)]
