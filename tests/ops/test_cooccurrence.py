import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pyig import check


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def words(n, shape, device):
    return torch.randint(n, shape, generator=torch.Generator().manual_seed(n)).to(device)


@given(st.integers(0, 3), pairs(1, 9), pairs(1, 12), pairs(1, 40), pairs(1, 14), pairs(0, 3), pairs(-6, 3))
def test_any_field(backend, B, upper, lower, K, size, stride, offset):
    maps = words(K[0], (B, *upper), backend), words(K[1], (B, *lower), backend).int()
    assert check.cooccurrence_error(*maps, *K, size, stride, offset) <= 1


@pytest.mark.parametrize("field", [((6, 6), (2, 2), (-2, -2)), ((56, 56), (0, 0), (0, 0))], ids=["local", "whole"])
def test_large_maps(backend, field):
    upper, lower = words(19, (4, 28, 28), backend), words(23, (4, 56, 56), backend).mT
    assert check.cooccurrence_error(upper, lower, 19, 23, *field) <= 1
