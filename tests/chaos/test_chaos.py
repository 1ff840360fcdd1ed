import pytest
from chaos import run_faults
from faults import BACKENDS


@pytest.mark.programs
def test_a_short_run():
    counts = run_faults(range(30), jobs=5)
    assert counts["failures"] == 0
    assert all(counts[backend] for backend in BACKENDS)
