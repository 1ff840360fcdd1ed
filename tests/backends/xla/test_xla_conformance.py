"""The conformance suite on real replicas. XLA compiles each call, so the runs share the work."""

import pytest
from xla_replicas import on_replicas

from commbackend.testing import check_group

pytestmark = pytest.mark.xla

NEED_TRANSFERS = {"send_recv", "batch_isend_irecv", "message_order", "tags", "any_source"}


def conforms(size, **choices):
    def check(world):
        return check_group(world, rounds=1, **{"max_bytes": 1024, **choices})

    report = on_replicas(check, size)[0]
    assert report.passed, str(report)
    assert report.world_size == size
    return {result.op for result in report.results if result.status == "unsupported"}


def test_two_replicas_on_every_dtype():
    assert conforms(2) == NEED_TRANSFERS


def test_four_replicas():
    assert conforms(4, dtypes="float32, bfloat16, int64", max_bytes=256) == NEED_TRANSFERS


def test_three_replicas_whose_mean_is_no_power_of_two():
    conforms(3, ops="all_reduce, reduce_scatter_single", dtypes="float64, int8, uint64")
