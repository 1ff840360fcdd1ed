"""`commbackend check`. test_plugin.py has a failing backend, and test_mpi.py has mpirun."""

import contextlib
import io

import pytest

from commbackend._cli import check, main

FEW = ["--ops", "All_Reduce, tags", "--dtypes", "bfloat16,uint8,float8_e4m3fn", "--rounds", "1"]


def test_it_prints_a_table_and_saves_the_results(tmp_path, capsys):
    assert main(["check", "SHM", "-n", "3", *FEW, "--json", str(tmp_path / "shm.json")]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert rows[0] == ["op", "bf16", "e4m3", "u8"]
    assert ["all_reduce", "ok", "ok", "ok"] in rows
    assert ["tags", "ok"] in rows
    report = check.load(tmp_path / "shm.json")
    assert (report.backend, report.world_size, len(report.results)) == ("shm", 3, 4)
    assert report.passed


def test_under_a_launcher_it_uses_the_ranks_and_the_first_prints(processes):
    def command():
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            return main(["check", "gloo", *FEW]), printed.getvalue()

    first, second = (outcome.value for outcome in processes(command, 2))
    assert first[0] == 0
    assert first[1].endswith("gloo at world size 2: 4 passed\n")
    assert second == (0, "")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("shmm", "Did you mean 'shm'?"),
        ("shm,gloo", "one backend at a time"),
        ("shm --ops allreduce", "Did you mean 'all_reduce'?"),
        ("shm --dtypes float", "unknown dtype 'float'"),
        ("shm --timeout soon", "'soon' is not a time"),
        ("shm --json /no/such/folder/x.json", "cannot write"),
    ],
)
def test_bad_input_starts_nothing(arguments, message, capsys):
    assert main(["check", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
