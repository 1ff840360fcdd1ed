"""What the tests of failures share."""

import pytest
import torch

import commbackend as cb


def error_of(call, group):
    """The call's error, which the next call must repeat at once."""
    with pytest.raises(cb.CommError) as first:
        call(group)
    with pytest.raises(first.type) as later:
        group.all_reduce(torch.ones(1))
    assert str(later.value) == str(first.value)
    return first.value
