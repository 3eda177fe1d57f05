"""Inputs that cross every boundary by which the CUDA kernels split their work, on the small emulated device too."""

import math

import pytest
import torch

from pyig import check, ops, reference


def draw(device, *args, **kwargs):
    return [t.to(device) for t in check.draw_mixture(*args, **kwargs)]


def test_several_chunks_of_rows(backend):
    x, *mixture = draw(backend, 3300, 5, 300, True, 4)
    assert check.mixture_stats_error(x, *mixture, True, x[:, 0]) <= 1


def test_several_chunks_of_weights(backend):
    """Weights that repeat one value take no memory, and the last row is the first of a new chunk."""
    x = torch.arange(1025.0, device=backend)[:, None]
    weights = (x % 1024 == 0).expand(-1, 32768)
    stats = ops.weighted_stats(x, weights, False)
    assert stats.count.unique().tolist() == [2]
    assert stats.mean.unique().tolist() == [512]


def test_a_block_takes_several_tiles_of_wide_rows(backend, rectified):
    x, log_weight, mean, std = draw(backend, 650, 530, 70, rectified, 0.2)
    assert check.log_prob_error(x, mean, std, rectified) <= 1
    assert check.mixture_stats_error(x, log_weight, mean, std, rectified) <= 1


@pytest.mark.parametrize("gamma", [2, 4, 8, 20])
def test_identical_units_that_are_nearly_always_on(backend, rectified, gamma):
    """Their rounding errors have one sign, and the log-likelihood is near 0, where the tolerance is tightest."""
    std = torch.linspace(0.23, 0.25, 9, dtype=torch.float64)[:, None].expand(9, 500)
    x = 0.24 * (gamma + torch.randn(40, 500, generator=torch.Generator().manual_seed(0)))
    assert check.log_prob_error(x.relu().to(backend), (gamma * std).to(backend), std.to(backend), rectified) <= 1


def test_large_costs_under_a_high_peak(backend):
    x = 5.1e-6 * torch.randn(200, 512, generator=torch.Generator().manual_seed(0)).to(backend)
    std = torch.full((1, 512), 1e-6, dtype=torch.float64, device=backend)
    assert reference.log_prob(x, 0 * std, std, False).abs().min() < 10
    assert check.log_prob_error(x, 0 * std, std, False) <= 1


def test_one_value_beyond_float32_arithmetic(backend, rectified):
    x, log_weight, mean, std = draw(backend, 300, 20, 7, rectified)
    x[299, 19] = 1e30
    assert check.assign_error(x.double(), log_weight, mean, std, rectified) <= 1
    got, wanted = (module.assign(x, log_weight, mean, std, rectified) for module in (ops, reference))
    torch.testing.assert_close(got.log_likelihood, wanted.log_likelihood, atol=1e-3, rtol=1e-5)


def test_a_light_row_far_from_the_rest_does_not_spoil_the_scatter(backend):
    x = 1e12 + torch.randn(200, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    weights = torch.ones(200, 1, dtype=torch.float64)
    x[::32], weights[::32] = 1, 1e-40
    got = ops.weighted_stats(x.to(backend), weights.to(backend)).scatter.cpu()
    torch.testing.assert_close(got, reference.weighted_stats(x - 1e12, weights, False).scatter, atol=0, rtol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("K", [[24, 40, 9], [150, 3, 260]], ids=["shared", "global"])
def test_a_block_takes_several_tiles_of_chains(backend, K, dtype):
    emissions, initial, transitions = check.draw_chain(1100 if max(K) < 100 else 300, K, backend)
    transitions[0][0] = -math.inf
    emissions[0][::7, 0] = 1000  # so that these rows need logarithms
    chain = [e.to(dtype) for e in emissions], initial, transitions
    assert check.forward_backward_error(*chain) <= 1
    assert check.viterbi_error(*chain) <= 1


def test_offsets_beyond_32_bits(backend):
    """Only a few rows are written, so that the pages between them cost nothing."""
    x, log_weight, mean, std = draw(backend, 5, 20, 3, True, 20)
    spread = torch.empty(4 * (2**30 + 1) + 20, dtype=torch.uint8, device=backend).as_strided((5, 20), (2**30 + 1, 1))
    spread.copy_(x)
    assert check.mixture_stats_error(spread, log_weight, mean, std, True) <= 1
    assert check.weighted_stats_error(spread, spread[:, :3], True) <= 1
    assert check.forward_backward_error([spread], x[0], []) <= 1


def test_the_same_call_gives_the_same_bits(backend):
    arguments = draw(backend, 900, 20, 7, True, 0.3)
    first, second = (ops.mixture_stats(*arguments) for _ in range(2))
    assert torch.equal(first.moments, second.moments)
    assert torch.equal(first.log_likelihood, second.log_likelihood)
