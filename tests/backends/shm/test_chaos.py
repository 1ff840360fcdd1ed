from chaos import run_fault


def test_a_short_run():
    assert sum(map(run_fault, range(9))) > 0
