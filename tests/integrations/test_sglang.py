import json
import sys
from pathlib import Path

import pytest
from isolation import TWO_RANKS, run_isolated

pytestmark = pytest.mark.integrations

SCRIPT = Path(__file__).with_name("recipes") / "with_sglang.py"


def test_its_groups_give_what_they_give_on_gloo(tmp_path):
    def run(**variables):
        variables["SGLANG_USE_CPU_ENGINE"] = "1"
        run_isolated(Path(sys.executable), [*TWO_RANKS, SCRIPT], variables, tmp_path)
        return [json.loads((tmp_path / f"sglang-{rank}.json").read_text()) for rank in (0, 1)]

    default, ours = run(), run(SGLANG_PLATFORM="commbackend")
    assert [report["backend"] for report in default] == ["gloo"] * 2
    assert ours == [report | {"backend": "commbackend"} for report in default]
