"""Inputs that cross every boundary by which the CUDA kernels split their work, on the small emulated device too."""

import math

import pytest
import torch

from pyig import check, ops, reference
from pyig.ops.backend import defers_errors


def draw(device, *args, **kwargs):
    return [t.to(device) for t in check.draw_mixture(*args, **kwargs)]


def enough(backend, N):
    """Rows that fill this device as N fill the emulated one, which has two multiprocessors."""
    return N * (torch.cuda.get_device_properties(backend).multi_processor_count // 2 if backend.type == "cuda" else 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_several_chunks_of_rows(backend, dtype):
    x, *mixture = draw(backend, enough(backend, 3300), 5, 330, True, 4)
    assert check.mixture_stats_error(x.to(dtype), *mixture, True, x[:, 0]) <= 1


@pytest.mark.parametrize("K", [100, 150, 390], ids=["wide", "narrow", "wide and odd"])
@pytest.mark.parametrize("few", [True, False])
def test_several_sheets_in_one_block_or_in_many(backend, rectified, K, few):
    x, log_weight, mean, std = draw(backend, 70 if few else enough(backend, 290), 20, K, rectified)
    log_weight[:64] = -math.inf
    assert check.log_prob_error(x, mean, std, rectified) <= 1
    assert check.assign_error(x, log_weight, mean, std, rectified) <= 1
    assert check.mixture_stats_error(x, log_weight, mean, std, rectified, x[:, 0].abs()) <= 1


def test_full_queues_whose_roundings_all_fall_one_way(backend, rectified):
    generator, N = torch.Generator().manual_seed(0), enough(backend, 1100)
    x, weights = torch.rand(1, 68, generator=generator).repeat(N, 1), torch.rand(130, generator=generator).expand(N, -1)
    x[1:, :9], x[::2, 9:20] = 0, 2
    assert check.weighted_stats_error(x.to(backend), weights.to(backend), rectified) <= 1


@pytest.mark.parametrize(("K", "D"), [(12, 5), (600, 5), (20, 260)])
def test_components_that_hold_all_some_or_none_of_the_rows(backend, K, D):
    """The heavy ones are cut into pieces, the first into as many as there can be."""
    generator, N = torch.Generator().manual_seed(0), 17_000 if D < 100 else 3000
    x, weights = torch.rand(N, D, generator=generator), torch.zeros(N, K)
    weights[:, 0], weights[: N // 7, 1], weights[::11, K // 2], weights[-1, -1] = x[:, 0], 0.5, 2, 1
    assert check.weighted_stats_error(x.to(backend), weights.to(backend), True) <= 1


def test_several_chunks_that_are_copied(backend):
    """Rows that repeat one value take no memory until they are copied."""
    values = (torch.arange(enough(backend, 300), device=backend) % 7).half()[:, None]
    x, weights = values.expand(-1, 4099), torch.cat([values < 3, values == 6], 1)
    stats, wanted = ops.weighted_stats(x, weights), reference.weighted_stats(values, weights)
    torch.testing.assert_close(stats.moments, wanted.moments.expand(-1, -1, 4099))
    mean = torch.tensor([[1.0], [4.0]], device=backend).expand(-1, 4099)
    assert check.log_prob_error(x, mean, mean, True) <= 1
    assert check.assign_error(x, mean[:, 0], mean, mean, True) <= 1


@pytest.mark.parametrize("apart", [0.3, 3, 30])
def test_a_large_gradient(backend, rectified, apart):
    """Components near the centre take the tensor cores. The posteriors give each column a scale of its own."""
    x, log_weight, mean, std = draw(backend, enough(backend, 701), 43, 37, rectified, apart)
    signed = torch.randn(len(x), 37, generator=torch.Generator().manual_seed(0)).to(backend)
    posteriors = (log_weight + reference.log_prob(x, mean, std, rectified)).softmax(1).float()
    for grad in (signed, posteriors * torch.logspace(-36, 30, 37, device=backend)):
        assert check.gradient_error(x, mean, std, rectified, grad) <= 1


@pytest.mark.parametrize("gamma", [6.95, 7.95])
def test_a_large_gradient_of_equal_rows_far_from_the_centre(backend, rectified, gamma):
    """Their roundings all fall one way, in sums that cancel."""
    generator, N = torch.Generator().manual_seed(1), enough(backend, 16384)
    std = (0.2 + torch.rand(1, 16, generator=generator, dtype=torch.float64)).repeat(8, 1)
    mean = gamma * std * (1 - 1e-3 * torch.rand(8, 16, generator=generator))
    mean[4:] *= -1
    x, grad = mean[:1].float().repeat(N, 1), torch.rand(1, 8, generator=generator).repeat(N, 1)
    assert check.gradient_error(x.to(backend), mean.to(backend), std.to(backend), rectified, grad.to(backend)) <= 1


def test_a_large_gradient_with_an_outlier(backend, rectified):
    x, _, mean, std = draw(backend, enough(backend, 2500), 24, 20, rectified, 0.3)
    x[-1, -1] = 1e6
    assert check.gradient_error(x, mean, std, rectified, torch.ones(len(x), 20, device=backend)) <= 1
    if rectified and defers_errors(backend):
        x[-1, -1] = -1
        assert torch.autograd.grad(ops.log_prob(x, mean.requires_grad_(), std).sum(), mean)[0].isnan().all()


@pytest.mark.parametrize("D", [16, 512, 2100])
@pytest.mark.parametrize("gamma", [1, 3, 6, 12])
def test_rows_of_one_value_under_identical_units(backend, rectified, gamma, D):
    """Every unit has the same roundings. The last component draws the Gaussian centre to 0."""
    std = torch.linspace(0.2, 0.45, 16, dtype=torch.float64)
    mean = gamma * std
    mean[-1], std[-1] = 0, 0.01
    x = (0.33 * (gamma + torch.linspace(-1, 1, 64)))[:, None].expand(-1, D).to(backend)
    assert check.log_prob_error(x, *(t[:, None].expand(-1, D).to(backend) for t in (mean, std)), rectified) <= 1


@pytest.mark.parametrize("D", [40, 530])
def test_ordinary_scores_come_from_the_tensor_cores(backend, rectified, D):
    """A NaN from a fault in that path would be mended in float64, and show only in being exactly rounded."""
    if not defers_errors(backend):
        pytest.skip("this back end has no tensor cores")
    x, _, mean, std = draw(backend, enough(backend, 320), D, 80, rectified, 0.5)
    rough = ops.log_prob(x, mean, std, rectified).float() != reference.log_prob(x, mean, std, rectified).float()
    assert rough.view(-1, 32, 5, 16).any(3).any(1).all()


def test_one_unit_at_every_distance_from_its_mean(backend, rectified):
    """Some of these scores lie just where the tensor cores begin to be trusted."""
    generator = torch.Generator().manual_seed(0)
    x, mean = (10 * torch.rand(n, 1, generator=generator).to(backend) for n in (1500, 200))
    std = 10 ** (-1 - 2 * torch.rand(200, 1, generator=generator, dtype=torch.float64)).to(backend)
    assert check.log_prob_error(x, mean.double() * 1.01, std, rectified) <= 1


def test_a_block_takes_several_tiles_of_wide_rows(backend, rectified):
    x, log_weight, mean, std = draw(backend, enough(backend, 800), 530, 70, rectified, 0.2)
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
@pytest.mark.parametrize("K", [[24, 40, 9], [9, 66, 5], [150, 3, 260]], ids=["compact", "shared", "global"])
def test_a_block_takes_several_tiles_of_chains(backend, K, dtype):
    emissions, initial, transitions = check.draw_chain(1100 if max(K) < 100 else 300, K, backend)
    transitions[0][0] = -math.inf
    emissions[0][::7, 0] = 1000  # so that these rows need logarithms
    chain = [e.to(dtype) for e in emissions], initial, transitions
    assert check.forward_backward_error(*chain) <= 1
    assert check.viterbi_error(*chain) <= 1


@pytest.mark.parametrize("widest", [8, 13, 24, 31, 34, 48, 55, 64])
def test_chains_of_every_compact_width(backend, widest):
    """Emissions are read in twos only where those are aligned."""
    emissions, *rest = check.draw_chain(75, [widest, widest - 1, widest], backend)
    emissions[2] = torch.nn.functional.pad(emissions[2], (1, 1))[:, 1:-1]
    assert check.forward_backward_error(emissions, *rest) <= 1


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
