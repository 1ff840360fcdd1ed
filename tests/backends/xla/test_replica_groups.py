"""Each group works out XLA's partition of the replicas alone, so they must all find the same."""

import itertools

import pytest
import torch

from commbackend_xla._replica_groups import infer_partition, parse_partition


@pytest.mark.parametrize("shape", [(2, 4), (3, 2, 2), (2, 3, 2, 2)])
def test_the_groups_along_any_dimensions_of_a_mesh_agree(shape):
    mesh = torch.arange(torch.Size(shape).numel()).view(shape)
    for order in itertools.permutations(range(len(shape))):
        for outer in range(len(shape)):
            count = torch.Size(shape[dim] for dim in order[:outer]).numel()
            groups = sorted(mesh.permute(order).reshape(count, -1).tolist())
            assert all(infer_partition(group, mesh.numel()) == groups for group in groups)


@pytest.mark.parametrize("text", ["0+3/1+2", "0+2+3/1+4", "0+1+5/2+3+4"])
def test_both_sides_of_a_split_agree(text):
    groups = parse_partition(text)
    assert [infer_partition(group, sum(map(len, groups))) for group in groups] == [groups] * 2


def test_a_partition_that_cannot_be_read_is_told_the_form():
    with pytest.raises(ValueError, match=r"as in 0\+3/1\+2"):
        parse_partition("0-3")
