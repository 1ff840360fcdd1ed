"""What the tests of failures share."""

import pytest
import torch

import commbackend as cb


def error_of(call, group):
    """The call's error, which later calls must repeat at once."""
    with pytest.raises(cb.CommError) as first:
        call(group)
    for repeat in (lambda: group.all_reduce(torch.ones(1)), group.barrier):
        with pytest.raises(first.type) as later:
            repeat()
        assert str(later.value) == str(first.value)
    return first.value
