"""The command line as a whole, and `commbackend info`."""

from importlib.metadata import EntryPoint

import pytest
import torch

import commbackend as cb
from commbackend._cli import SUBCOMMANDS, main
from commbackend._setup import registry
from commbackend_torch import TorchGlooBackend


class Described(TorchGlooBackend):
    option_parsers = {"lanes": int}  # noqa: RUF012

    @classmethod
    def details(cls):
        return {"firmware": "1.10"}


class Speechless(TorchGlooBackend):
    @classmethod
    def details(cls):
        raise OSError("no driver")


class Missing(TorchGlooBackend):
    @classmethod
    def unavailable_reason(cls):
        return "plug the card in"


def info_rows(capsys):
    assert main(["info"]) == 0
    lines = capsys.readouterr().out.splitlines()
    return {line.split()[0]: " ".join(line.split()) for line in lines if line[:1].strip()}


def test_info_shows_versions_and_the_installed_backends(capsys):
    rows = info_rows(capsys)
    assert f"{cb.__version__}, torch {torch.__version__}" in rows["commbackend"]
    assert rows["gloo"].startswith("gloo yes cpu")
    assert {"shm", "nccl", "xccl"} <= rows.keys()


def test_info_gives_every_kind_of_plugin_a_row(capsys, monkeypatch):
    broken = EntryPoint("broken", "no_such_module:Backend", "commbackend.backends")
    plugins = {"described": Described, "speechless": Speechless, "missing": Missing}
    monkeypatch.setattr(registry, "installed", lambda: {"broken": broken})
    monkeypatch.setattr(registry, "registered", plugins)
    rows = info_rows(capsys)
    assert rows["described"] == "described yes cpu lanes firmware: 1.10"
    assert rows["missing"].startswith("missing no cpu")
    assert rows["missing"].endswith("plug the card in")
    assert "OSError: no driver" in rows["speechless"]
    assert rows["broken"].startswith("broken no")
    assert "no_such_module" in rows["broken"]


@pytest.mark.parametrize("subcommand", SUBCOMMANDS)
def test_help(subcommand, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([subcommand, "--help"])
    assert capsys.readouterr().out.startswith(f"usage: commbackend {subcommand}")


@pytest.mark.parametrize("argv", [[], ["bnech"]])
def test_a_missing_or_unknown_subcommand_lists_the_real_ones(argv, capsys):
    assert main(argv) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "info" in line
    assert "bench" in line
