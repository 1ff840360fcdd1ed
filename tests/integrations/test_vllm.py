import pytest
from engine_checks import check_generation

pytestmark = [pytest.mark.integrations, pytest.mark.timeout(900)]


def test_tensor_parallel(tmp_path):
    assert check_generation("vllm", tmp_path).count("all_reduce") > 500
