"""`commbackend bench`, run as a user runs it."""

import fcntl
import json
import os
import pty
import select
import shlex
import signal
import struct
import subprocess
import sys
import termios
from pathlib import Path
from xml.etree import ElementTree

import pytest

import commbackend as cb
from commbackend._cli import main
from commbackend._cli.bench import ranks
from commbackend._cli.bench.collectives import COLLECTIVES
from commbackend._setup import registry
from commbackend_torch import TorchGlooBackend

SAVED = Path(__file__).with_name("test_cli_results_v1.json")
BRIEFLY = ["--iters", "1", "--batches", "1", "-w", "0"]


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def bench(line):
    return main(["bench", *shlex.split(line), *BRIEFLY])


def saved(name="out.json"):
    return json.loads(Path(name).read_text())


def test_every_collective_side_by_side(capsys):
    assert (
        bench("shm 'gloo(timeout=30s)' -n 3 -C all -r 2 -b 8 -e 200K -f 25000 --json out.json") == 0
    )
    document, printed = saved(), capsys.readouterr().out
    assert (document["format"], document["version"], document["ranks"]) == (
        "commbackend-bench",
        1,
        3,
    )
    assert document["versions"]["commbackend"] == cb.__version__
    assert document["hardware"]["cores"] >= 1
    assert list(document["backends"]) == ["shm", "gloo(timeout=30s)"]
    assert not document["backends"]["gloo(timeout=30s)"]["pinned"]
    rows = document["measurements"]
    assert len(rows) == 2 * (2 * len(COLLECTIVES) - 2)  # a barrier and an object have no sizes
    assert all(row["wrong"] == 0 and row["seconds"] > 0 for row in rows)
    assert printed.count("speed-up of shm over gloo(timeout=30s)") == len(COLLECTIVES)
    assert main(["bench", "--load", "out.json"]) == 0
    assert capsys.readouterr().out == printed


def test_every_dtype_and_op_comes_out_right(backend):
    assert bench(f"{backend} -n 3 -d all -o all -b 64 -e 64 --json out.json") == 0
    pairs = {(row["dtype"], row["op"]) for row in saved()["measurements"]}
    assert {("bfloat16", "avg"), ("uint64", "bxor"), ("complex64", "product")} <= pairs
    assert ("float32", "band") not in pairs


class OffByOne(TorchGlooBackend):
    def do_all_reduce(self, tensor, op):
        super().do_all_reduce(tensor, op)
        if self.rank == 1:
            tensor[-1] += 1


class Failing(TorchGlooBackend):
    def do_connect(self):
        raise cb.BackendUnavailableError("the cable is out")


@pytest.fixture
def _faulty_backends(monkeypatch):
    monkeypatch.setitem(registry.registered, "faulty", OffByOne)
    monkeypatch.setitem(registry.registered, "failing", Failing)


@pytest.mark.usefixtures("_faulty_backends")
def test_one_wrong_element_on_one_rank_fails_the_run(capsys):
    assert bench("gloo faulty -b 1M -e 1M -c 3 --json out.json") == 1
    assert [row["wrong"] for row in saved()["measurements"]] == [0, 3]
    assert capsys.readouterr().err == "commbackend: error: wrong results from faulty\n"
    assert bench("faulty -e 8 -c 0") == 0
    assert "N/A" in capsys.readouterr().out


@pytest.mark.usefixtures("_faulty_backends")
def test_a_backend_that_fails_does_not_lose_the_others(capsys):
    assert bench("failing gloo -e 8 --json out.json") == 1
    assert list(saved()["backends"]) == ["gloo"]
    (line,) = capsys.readouterr().err.splitlines()
    assert "failing" in line
    assert "the cable is out" in line


def test_a_collective_that_does_nothing_is_wrong(monkeypatch):
    monkeypatch.setenv("COMMBACKEND_OFF", "all")
    assert bench("gloo -C all -b 1K -e 1K --json out.json") == 1
    unnoticed = [row["collective"] for row in saved()["measurements"] if not row["wrong"]]
    assert unnoticed == ["barrier", "all_gather_object"]  # neither has elements to check


def test_under_a_launcher_only_rank_0_reports(processes, capfd):
    argv = ["bench", "gloo", "auto", "-e", "8", "--json", os.path.abspath("out.json"), *BRIEFLY]
    assert [outcome.value for outcome in processes(main, 3, argv)] == [0, 0, 0]
    assert capfd.readouterr().out.count("# 3 ranks") == 1
    assert list(saved()["backends"]) == ["gloo", "auto"]


def descendants(pid):
    tasks = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for task in tasks for child in task.read_text().split()]
    return children + [grandchild for child in children for grandchild in descendants(child)]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.programs
def test_a_terminal_shows_progress_and_ctrl_c_leaves_no_process():
    terminal, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    command = [sys.executable, "-m", "commbackend", "bench", "gloo", "--iters", "1000000"]
    with subprocess.Popen(
        command, stderr=theirs, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as process:
        try:
            os.close(theirs)
            shown = b""
            while b"0/12" not in shown:
                assert select.select([terminal], [], [], 60)[0], shown
                shown += os.read(terminal, 4096)
            started = [os.pidfd_open(pid) for pid in descendants(process.pid)]
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 130
        finally:
            process.kill()
    assert len(started) >= 2
    for descriptor in started:
        assert select.select([descriptor], [], [], 10)[0]
        os.close(descriptor)
    shown = os.read(terminal, 1 << 16)
    os.close(terminal)
    assert b"interrupted" in shown
    assert b"Traceback" not in shown


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("glooo", "Did you mean 'gloo'"),
        ("''", "names no backend"),
        ("'gloo(timeout=soon)'", "'soon' is not a time"),
        ("'gloo(timeout=1s'", "parentheses"),
        ("-b big", "'big' is not a size"),
        ("-b=-4", "'-4' is not a size"),
        ("-b 2M -e 1M", "above --maxbytes"),
        ("-e 1000T", "of memory"),
        ("-b 1e99 -e 1e99", "of memory"),
        ("-i 0", "at least 1 byte"),
        ("-i 4 -e 1G", "over 10000 cases"),
        ("-i 1K -f 2", "not allowed with"),
        ("-f 1", "above 1"),
        ("-f nan", "above 1"),
        ("-d flaot32", "Did you mean 'float32'"),
        ("-d half -o band", "band has no meaning for float16"),
        ("-d bool -o avg", "avg has no meaning for bool"),
        ("-o summ", "Did you mean 'sum'"),
        ("-C allreduse", "Did you mean 'all_reduce'"),
        ("-C sendrecv -n 1", "at least 2 ranks"),
        ("-C broadcast -r 2", "the ranks are 0 to 1"),
        ("-n 0", "above zero"),
        ("-n 100000", "up to 256"),
        ("-w x", "not a whole number"),
        ("--json nowhere/out.json", "cannot write 'nowhere/out.json'"),
        ("--json .", "cannot write '.'"),
        ("--plot nowhere/out.png", "cannot write 'nowhere/out.png'"),
        ("--json out.json --plot out.doc", "not 'out.doc'"),
        ("--json out.png --plot ./out.png", "the same file"),
        ("-C barrier --plot out.png", "no size"),
        ("-d all -o all --plot out.png", "up to 20"),
        ("--load absent.json", "cannot read 'absent.json'"),
        ("gloo --load absent.json", "takes no backend"),
    ],
)
def test_bad_input_is_refused_in_one_line_before_ranks_start(line, cause, capsys, monkeypatch):
    monkeypatch.setattr(ranks, "run_ranks", lambda *_, **__: pytest.fail("ranks were started"))
    assert bench(line) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert cause in message
    assert not os.listdir()


def test_missing_matplotlib_is_said_before_measuring(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert bench("gloo --plot out.png") == 2
    assert "commbackend[plot]" in capsys.readouterr().err


def test_ranks_must_agree_with_the_launcher(capsys, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert bench("gloo -n 2") == 2
    assert "the launcher started 4" in capsys.readouterr().err


def test_a_version_1_file_keeps_opening(capsys):
    assert main(["bench", "--load", str(SAVED), "--plot", "out.png"]) == 0
    assert Path("out.png").read_bytes().startswith(b"\x89PNG")
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    # At 4 ranks, an all-reduce's bus bandwidth is 1.5 times its algorithm bandwidth.
    assert "1000000 250000 float32 sum -1 100.00 10.00 15.00 0 800.00 1.25 1.88 0 8.00x" in lines
    assert "speed-up of shm over gloo: 40.00x geometric mean, 8.00x worst" in lines


def test_names_are_drawn_as_they_are_written():
    name = r"_odd($\bad{x$, <&>)"
    Path("in.json").write_text(SAVED.read_text().replace('"gloo"', json.dumps(name)))
    assert main(["bench", "--load", "in.json", "--plot", "out.SVG"]) == 0
    texts = set(ElementTree.parse("out.SVG").getroot().itertext())
    assert name in texts
    assert not any("mathdefault" in text for text in texts)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version": 1', '"version": 2', "upgrade commbackend"),
        ("commbackend-bench", "other", "its format"),
        ("{", "", "is not a file from"),
        ('"ranks": 4', '"ranks": 0', "no ranks"),
        ('"seconds": 0.0001', '"seconds": 0', "not a measurement"),
        ('"seconds": 0.0001', '"seconds": "fast"', "'seconds' cannot be 'fast'"),
        ('"all_reduce"', '"all_ears"', "not a collective"),
        ('"cores"', '"apples"', "lacks 'cores'"),
    ],
)
def test_a_damaged_file_is_refused(old, new, cause, capsys):
    Path("in.json").write_text(SAVED.read_text().replace(old, new, 1))
    assert main(["bench", "--load", "in.json"]) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert cause in message
