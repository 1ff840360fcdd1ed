"""Recordings, and what `diff`, `replay` and `report` make of them."""

import json
import os
import random
import runpy
import shutil
import signal
import stat
import sys
from pathlib import Path

import pytest
import torch
from recordings import command, line_of, replay, values

import commbackend as cb
from commbackend import recorder
from commbackend._hook import takeover
from commbackend._setup.environment import parse_ranks
from commbackend.recorder import _contents, _journal
from commbackend.recorder._entries import Entry, Trait
from commbackend.recorder._folder import Recording
from commbackend.recorder._timeline import Part, write_trace

SCRIPT = Path(__file__).with_name("every_kind_of_call.py")
RUNS = {"good": [], "again": ["name"], "bit": ["bit"], "path": ["path"], "noise": ["noise"]}


def run_script(folder, *faults):
    sys.argv = [str(SCRIPT), str(folder), *faults]
    runpy.run_path(str(SCRIPT), run_name="__main__")


def record_each_run(root):
    for name, faults in RUNS.items():
        recorder._recorder._recorders.clear()  # as in a new process
        recorder.record(root / name, data="all")
        run_script(root / name, *faults)
        recorder.stop()
        torch.seed()


@pytest.fixture(scope="module")
def runs(processes, tmp_path_factory):
    values(processes(record_each_run, 3, root := tmp_path_factory.mktemp("runs")))
    return root


def test_only_its_user_can_read_a_recording(runs):
    files = sorted((runs / "good").glob("rank1.*"))
    assert [file.name for file in files] == ["rank1.calls", "rank1.data", "rank1.notes"]
    assert {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o600}


def test_equal_runs_pass_though_a_pickle_differs(runs):
    assert command("diff", runs / "good", runs / "good")[0] == 0
    code, text = command("diff", runs / "good", runs / "again")
    assert (code, text.startswith("The runs are equal: ")) == (0, True)
    assert "Note: the pickles sent" in text


def test_an_input_that_differs_is_traced_to_its_rank_and_line(runs):
    code, text = command("diff", runs / "good", runs / "bit")
    line = line_of(SCRIPT, "the pair's call")
    assert (code, text.splitlines()[0]) == (
        1,
        f"The runs first differ on rank 2 in step 1, at {line}.",
    )
    assert "all_reduce(SUM, float32, 5 elements), call 1 on group '[1, 2]'" in text
    assert "The input differs. The cause is the computation or the data of rank 2," in text
    place = Path(line).name.replace(":", " : ")
    assert command("diff", runs / "good", runs / "bit", "--ignore", place)[0] == 0


def test_different_calls(runs):
    code, text = command("diff", runs / "good", runs / "path")
    assert (code, "first differ on ranks 0-2" in text, "The calls differ" in text) == (
        1,
        True,
        True,
    )
    assert (
        f"barrier(), call 3 on group 'world', in step 1 at {line_of(SCRIPT, 'extra call')}" in text
    )


def test_a_transport_that_gives_other_outputs(ranks, tmp_path):
    def run(world):
        for name, spec in {"exact": "shm", "lossy": "compress(inner=shm)"}.items():
            group = world.new_group(backend=spec, group_desc=name)
            group.group_name = "the same"
            recorder._recorder._recorders.clear()  # as in a new process
            recorder.record(tmp_path / name)
            group.all_reduce(x := torch.linspace(0, 1, 1 << 16) + world.rank)
            group.all_reduce(x)
            recorder.stop()
            group.destroy_process_group()

    ranks(run, 2, "shm")
    code, text = command("diff", tmp_path / "exact", tmp_path / "lossy")
    assert (code, "call 1 on group" in text) == (1, True)
    assert "The inputs are equal, but the outputs differ. The cause is the transport" in text


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_replays_alone_to_the_same_numbers(processes, runs, tmp_path, rank):
    code, text = replay(processes, runs / "noise", "--rank", rank, SCRIPT, tmp_path, "noise")
    calls = len(Recording(runs / "noise").rank(rank).log)
    assert (code, f"replayed {calls} of the {calls} calls" in text) == (0, True), text
    assert (tmp_path / f"got{rank}").read_text() == (runs / "noise" / f"got{rank}").read_text()


def test_a_replay_stops_at_an_input_that_differs_and_opens_the_debugger(processes, runs, tmp_path):
    words = runs / "good", "--pdb", "--rank=2", SCRIPT, tmp_path, "bit"
    code, text = replay(processes, *words, typed="p 'y is', y[0].item()\nquit\n")
    line = line_of(SCRIPT, "the pair's call")
    assert f"the replay of rank 2 stops in step 1 at {line}: its input to all_reduce(" in text
    assert (code, "('y is', 4.0)" in text) == (1, True), text


def test_a_replay_stops_at_another_call(processes, runs, tmp_path):
    code, text = replay(processes, runs / "good", "--rank", 0, SCRIPT, tmp_path, "path")
    assert (code, "now:  barrier()" in text, "then: all_gather_single(" in text) == (1, True, True)


@pytest.mark.programs
def test_a_job_under_wrap_is_recorded_and_replayed(processes, tmp_path):
    def run():
        takeover.install()
        run_script(tmp_path, "torch", "noise")

    variables = {"RUN": "wrap", "RECORD": str(tmp_path / "run"), "RECORD_DATA": "1"}
    values(processes(run, 3, env={f"COMMBACKEND_{key}": text for key, text in variables.items()}))
    then = (tmp_path / "got1").read_text()
    (tmp_path / "got1").unlink()
    code, text = replay(processes, tmp_path / "run", SCRIPT, tmp_path, "torch", "noise")
    assert (code, (tmp_path / "got1").read_text()) == (0, then), text


def cut(path, size):
    os.truncate(path, size)


def make_newer(path):
    path.write_text(path.read_text().replace('"version": 1', '"version": 2', 1))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda own, other: cut(own / "rank1.calls", 500), "cut short: the end of rank1.calls"),
        (lambda own, other: cut(own / "rank1.calls", 0), "cut short: the end of rank1.calls"),
        (lambda own, other: cut(own / "rank1.notes", 900), "cut short: the end of rank1.notes"),
        (lambda own, other: cut(own / "rank1.notes", 9), "cut short: rank1.notes has no header"),
        (lambda own, other: (own / "rank1.notes").unlink(), "rank1.notes is missing"),
        (lambda own, other: (own / "rank0.notes").write_text("[]\n"), "notes cannot be read"),
        (lambda own, other: make_newer(own / "rank0.notes"), "format 2, and this release reads 1"),
        (lambda own, other: shutil.copy(other / "rank2.calls", own), "mixes files from different"),
        (lambda own, other: [shutil.copy(f, own) for f in other.glob("rank2*")], "another job"),
        (lambda own, other: shutil.rmtree(own), "does not exist"),
        (lambda own, other: [file.unlink() for file in own.iterdir()], "holds no recording"),
    ],
)
def test_a_recording_that_cannot_be_used_says_why(runs, tmp_path, damage, cause):
    damage(own := shutil.copytree(runs / "good", tmp_path / "copy"), runs / "again")
    for words in (["diff", runs / "good", own], ["report", own]):
        code, text = command(*words)
        assert (code, cause in text, text.count("\n")) == (2, True, 1), text


def test_data_that_is_cut_short_says_so(processes, runs, tmp_path):
    cut(shutil.copytree(runs / "good", tmp_path / "copy") / "rank1.data", 50)
    code, text = replay(processes, tmp_path / "copy", "--rank", 1, SCRIPT, tmp_path)
    assert (code, "cut short: the end of rank1.data" in text) == (1, True), text


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("run -n 2 --record {good} {script}", "holds a recording; remove it"),
        ("run -n 2 --record {script}/below {script}", "is not a writable folder"),
        ("run -n 2 --record-data 1 {script}", "need --record DIR"),
        ("run -n 2 --record {new} --record-data 2 {script}", "a job of 2 ranks has no rank 2"),
        ("run -n 2 --record {new} --record-data one {script}", "is not a list of ranks"),
        ("run -n 2 --record {new} --record-limit 1kb {script}", "at least 64KiB"),
        ("replay {good} {script}", "ranks 0-2 have data; choose one with --rank"),
        ("replay {good} --rank 3 {script}", "rank 3 is not in"),
        ("replay {good} --rank 1 {new}", "there is no script"),
        ("diff {good} {good} --ignore train.py", "write it like train.py:40"),
        ("report {script}", "neither a recording's folder nor a trace"),
    ],
)
def test_bad_input(runs, tmp_path, words, cause):
    places = {"good": runs / "good", "script": SCRIPT, "new": tmp_path / "new"}
    code, text = command(*(word.format(**places) for word in words.split()))
    assert (code, cause in text) == (2, True), text


def test_ranks_as_people_type_them():
    assert parse_ranks(" 0 - 2, 8 5") == {0, 1, 2, 5, 8}
    assert 4000 in parse_ranks("ALL")


@pytest.mark.parametrize("variable", ["RECORD", "TRACE"])
def test_every_call_outlives_sigkill(processes, tmp_path, variable):
    def die_in_a_call():
        cb.init("shm")
        for _ in range(700):  # more than the log's file has room for at first
            cb.all_reduce(torch.ones(1))
        recorder.add_hook(lambda call: os.kill(os.getpid(), signal.SIGKILL))
        cb.barrier()

    processes(die_in_a_call, 1, env={f"COMMBACKEND_{variable}": str(tmp_path / "job")})
    (folder,) = tmp_path.iterdir()
    code, text = command("report", folder, "--trace", tmp_path / "trace.json")
    assert (code, text.startswith("701 calls on 1 rank "), "ended in" in text) == (0, True, True)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    calls = [(e["name"], e["args"].get("state")) for e in events if e["ph"] == "X"]
    assert calls == [("all_reduce", None)] * 700 + [("barrier", "unfinished")]


def test_at_its_limit_it_keeps_the_first_calls_and_the_last(alone, tmp_path, caplog):
    recorder.record(tmp_path, data=[0], limit="64KiB")
    for _ in range(1000):
        cb.all_reduce(torch.ones(100))
    recorder.stop()
    assert max(file.stat().st_size for file in tmp_path.iterdir()) <= 64 << 10
    numbers = [entry.number for entry in Recording(tmp_path).rank(0).entries()]
    assert numbers == [*range(1, 552), *range(923, 1001)]
    assert recorder.statistics().rows[0].calls == 1000
    assert len(caplog.messages) == 2
    assert "only the first calls were compared" in command("diff", tmp_path, tmp_path)[1]


def test_a_recording_is_never_overwritten(runs, alone, tmp_path, caplog):
    folder = shutil.copytree(runs / "good", tmp_path / "copy")
    recorder.record(folder)
    cb.barrier()
    with pytest.raises(ValueError, match="on already"):
        recorder.record(tmp_path / "other")
    assert command("diff", runs / "good", folder)[0] == 0
    assert len(Recording(*folder.glob("job-*")).rank(0).log) == 1
    assert "holds another job's recording" in caplog.text


def test_a_fold_notices_any_flipped_bit_and_a_negation():
    draw, tensor = random.Random(0), torch.randn(50_001, generator=torch.Generator().manual_seed(0))
    folded = _contents.fold(tensor)
    assert folded.numel() < 4096
    assert not torch.equal(_contents.fold(-tensor), folded)
    for index in [0, -1, *draw.sample(range(50_001), 50)]:
        (other := tensor.clone()).view(torch.int32)[index] ^= 1 << draw.randrange(31)
        assert not torch.equal(_contents.fold(other), folded)


def test_an_accelerators_digests_are_filled_in_later(alone, tmp_path, monkeypatch):
    """On host tensors that pass for a device's, with events that are never ready by themselves."""
    for module in (_contents, _journal):
        monkeypatch.setattr(module, "is_on_host", lambda tensor: tensor.dtype == torch.uint8)
    monkeypatch.setattr(torch.cpu.Event, "query", lambda event: False)
    recorder.record(tmp_path, data=[0])
    cb.all_reduce(x := torch.arange(50_000.0))
    sent, digest = x.clone(), _contents.Digests().now([x])
    x.zero_()
    assert Recording(tmp_path).rank(0).log.row(0).input_digest == 0
    recorder.stop()
    row = Recording(tmp_path).rank(0).log.row(0)
    assert (row.input_digest, row.output_digest, row.data) == (digest, digest, x.nbytes)
    assert (tmp_path / "rank0.data").read_bytes() == sent.numpy().tobytes()


def made_up_trace(path, lateness):
    """Thirty steps of 10 ms on four ranks, as earlier releases wrote them: with no lines."""
    parts, ends = {rank: Part([], 0, "one clock") for rank in range(4)}, [0]
    for step in range(30):
        starts = [ends[-1] + 10**7 + lateness(rank, step) for rank in parts]
        ends.append(max(starts) + 1000)
        for rank, part in parts.items():
            call = "all_reduce", "SUM", None, "float32", 1, 4, Trait.MEETS
            part.entries.append(Entry("1.0:world", step + 1, *call, starts[rank], ends[-1]))
    write_trace(path, parts)
    path.write_text(path.read_text().replace(',"group_key":"1.0"', ""))
    return path


@pytest.mark.parametrize(
    ("lateness", "sentence"),
    [
        (
            lambda rank, step: 2 * 10**6 * (rank == 2),
            "Rank 2 is a straggler: the others waited for it for 17% of the run.",
        ),
        (lambda rank, step: 2 * 10**6 * (rank == step % 4), "There is no straggler."),
        (lambda rank, step: 10**9 * (rank == 0 and step == 14), "There is no straggler."),
    ],
)
def test_report_names_a_straggler_only_if_it_is_always_late(tmp_path, lateness, sentence):
    code, text = command("report", made_up_trace(tmp_path / "trace.json", lateness))
    assert (code, text.splitlines()[-1]) == (0, sentence)


def test_report_of_a_recording_and_of_its_trace(runs, tmp_path):
    code, text = command("report", runs / "good", "--trace", trace := tmp_path / "trace.json")
    assert (code, f"{SCRIPT}:" in text, "who waited" in text) == (0, True, True)
    assert command("report", trace) == (0, text)
    trace.write_text(whole := trace.read_text().replace('version":1', 'version":2'))
    assert "has format 2, and this release reads 1" in command("report", trace)[1]
    trace.write_text(whole[:999])
    assert "is cut short" in command("report", trace)[1]


@pytest.mark.programs
def test_report_draws_the_waits(tmp_path):
    trace = made_up_trace(tmp_path / "trace.json", lambda rank, step: 2 * 10**6 * (rank == 2))
    assert command("report", trace, "--plot", tmp_path / "waits.svg")[0] == 0
    assert "Who kept the others waiting" in (tmp_path / "waits.svg").read_text()
