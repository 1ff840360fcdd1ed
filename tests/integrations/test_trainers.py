"""Each recipe ends with the bits that it ends with when its one word is "gloo"."""

import json
import sys
from pathlib import Path

import pytest
from engine_checks import check_generation
from isolation import TWO_RANKS, run_isolated

pytestmark = pytest.mark.integrations

PYTHON = Path(sys.executable)
RECIPES = Path(__file__).with_name("recipes")


def reports_of(recipe, launcher, backend, folder):
    folder.mkdir()
    script = folder / f"{recipe}.py"
    script.write_text((RECIPES / script.name).read_text().replace('"commbackend"', f'"{backend}"'))
    variables = {"PYTHONPATH": str(RECIPES), "DS_ACCELERATOR": "cpu"}
    run_isolated(PYTHON, [*launcher, script], variables, folder)
    return {path.stem: json.loads(path.read_text()) for path in folder.glob("*.json")}


@pytest.mark.parametrize(
    ("recipe", "launcher", "jobs"),
    [
        pytest.param("with_trainer", TWO_RANKS, ["trainer"], id="trainer"),
        pytest.param("with_deepspeed", TWO_RANKS, ["zero1", "zero2", "zero3"], id="deepspeed"),
        pytest.param("with_lightning", (), ["lightning"], id="lightning"),
        pytest.param("with_ray", (), ["ray"], id="ray"),
    ],
)
def test_training_ends_as_on_gloo(tmp_path, recipe, launcher, jobs):
    ours = reports_of(recipe, launcher, "commbackend", tmp_path / "ours")
    gloo = reports_of(recipe, launcher, "gloo", tmp_path / "gloo")

    for job in jobs:
        expected = gloo[f"{job}-0"]
        assert expected["backend"] == "gloo"
        assert expected["before"] not in expected["after"]
        assert ours[f"{job}-0"] == ours[f"{job}-1"] == expected | {"backend": "commbackend"}


def test_a_tp_plan_generates_as_on_gloo(tmp_path):
    assert check_generation("transformers", tmp_path).count("all_reduce") > 500
