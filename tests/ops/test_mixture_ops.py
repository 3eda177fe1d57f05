import math
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pyig import check, ops, reference
from pyig.ops.backend import defers_errors


def draw(device, *args, **kwargs):
    return [t.to(device) for t in check.draw_mixture(*args, **kwargs)]


def assert_all_agree(x, log_weight, mean, std, rectified):
    assert check.log_prob_error(x, mean, std, rectified) <= 1
    assert check.assign_error(x, log_weight, mean, std, rectified) <= 1
    assert check.mixture_stats_error(x, log_weight, mean, std, rectified) <= 1


@pytest.mark.parametrize(
    ("N", "D", "K", "apart"),
    [(1, 1, 1, 1), (3, 130, 5, 1), (517, 3, 2, 1), (401, 64, 64, 1), (263, 77, 141, 1), (531, 45, 29, 0.03)],
)
def test_odd_sizes(backend, rectified, N, D, K, apart):
    x, log_weight, mean, std = draw(backend, N, D, K, rectified, apart)
    assert_all_agree(x, log_weight, mean, std, rectified)
    weights = (torch.randn(N, K, generator=torch.Generator().manual_seed(1))).to(backend)
    assert check.gradient_error(x, mean, std, rectified, weights) <= 1
    assert check.weighted_stats_error(x, weights.relu(), rectified) <= 1
    assert check.mixture_stats_error(x, log_weight, mean, std, rectified, weights[:, 0].relu()) <= 1


@pytest.mark.parametrize("threads", [1, 3, 7])
@pytest.mark.parametrize(("N", "D", "apart"), [(290, 451, 0.2), (290, 464, 0.01), (3001, 33, 1)])
def test_threads_that_share_out_units_or_rows(backend, rectified, request, threads, N, D, apart):
    if defers_errors(backend):
        pytest.skip("the CUDA kernels use no threads of the host")
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    x, log_weight, mean, std = draw(backend, N, D, 19, rectified, apart)
    weights = torch.randn(N, 19, generator=torch.Generator().manual_seed(1)).to(backend)
    torch.set_num_threads(threads)
    assert check.mixture_stats_error(x, log_weight, mean, std, rectified, weights[:, 0].relu()) <= 1
    assert check.weighted_stats_error(x.T.contiguous().T, (weights - 1).relu(), rectified) <= 1
    assert check.gradient_error(x, mean, std, rectified, weights) <= 1


@given(
    st.integers(1, 300),
    st.integers(1, 90),
    st.integers(1, 70),
    st.sampled_from([0.01, 0.3, 1, 30]),
    st.sampled_from([0, 0, 5, 1e4]),
    st.integers(0, 1000),
)
def test_any_shape_overlap_and_offset(backend, rectified, N, D, K, apart, offset, seed):
    x, log_weight, mean, std = draw(backend, N, D, K, False, apart, seed)
    x = (x + offset).relu() if rectified else x + offset
    assert_all_agree(x, log_weight, mean + offset, std, rectified)


@given(st.integers(0, 1000), st.sampled_from([0.5, 2, 5]))
def test_parameters_that_do_not_fit_the_rows(backend, rectified, seed, wildness):
    """Bounds that screen components must hold for outliers and for deviations of every size."""
    x, log_weight, mean, std = draw(backend, 140, 40, 33, rectified, 0.3, seed)
    generator = torch.Generator().manual_seed(seed)
    x[::3] *= (wildness * torch.randn(47, 40, generator=generator)).exp().to(backend)
    std[::2] *= (wildness * torch.randn(17, 40, generator=generator)).exp().to(backend)
    mean[1::4] *= 10**wildness
    assert_all_agree(x, log_weight, mean, std, rectified)


def test_thousands_of_units(backend, rectified):
    x, log_weight, mean, std = draw(backend, 130, 4096, 13, rectified)
    scale = 0.5 if rectified else 0.24  # the log-likelihood is then near 0, and the tolerance at its tightest
    assert_all_agree(x * scale, log_weight, mean * scale, std * scale, rectified)


@pytest.mark.parametrize(("D", "K", "apart"), [(32, 32, 0.01), (45, 70, 0.3), (270, 37, 0.05), (70, 131, 1)])
def test_rows_that_are_mostly_zeros(backend, rectified, D, K, apart):
    x, log_weight, mean, std = draw(backend, 531, D, K, True, apart)
    x, mean = (x - 0.3).relu(), mean - 0.3
    x[5], x[6], x[7, ::2] = 0, 1, -0.0
    x[200:210] += 1000
    mean[3::11] += 1000
    log_weight[4] = -math.inf
    assert_all_agree(x, log_weight, mean, std, rectified)


@pytest.mark.parametrize(("D", "K"), [(3, 17), (40, 70), (256, 20), (6000, 33)])
def test_float32_scores_whose_terms_cancel(backend, rectified, D, K):
    if D > 1000 and backend.type == "cpu" and defers_errors(backend):
        pytest.skip("slow in the emulation, which has long rows in test_tiling.py")
    x, _, mean, std = (t.float() for t in draw(backend, 531, D, K, True, 0.01))
    x, mean, std = 3e-4 * (x - 0.3).relu(), 1e-4 * mean, 1e-4 * std
    x *= torch.linspace(0, 5, 531, device=backend)[:, None]  # some rows score about zero
    mean[5] += 1
    assert check.log_prob_error(x, mean, std, rectified) <= 1


@pytest.mark.parametrize("D", [32, 256])
def test_rows_of_equal_values_among_zeros(backend, rectified, D):
    """Each component sits on some rows, up to 10,000 nats from zero, and all units round the same way."""
    mean = torch.logspace(1, 4, 96, dtype=torch.float64).mul(2 / D).sqrt()[:, None].expand(-1, D).to(backend) * 0.4
    x = mean.float().repeat(7, 1)
    x[:, D // 4 :] *= (torch.arange(len(x), device=backend) % 3 == 2)[:, None]
    x[torch.arange(len(x)) % 16 < 8] = 0
    for some in (slice(0, 60), slice(30, 96)):
        assert check.log_prob_error(x, mean[some], torch.full_like(mean[some], 0.4), rectified) <= 1


def test_groups_a_few_deviations_from_zero(backend):
    x, *mixture = (t.to(backend) for t in check.draw_mixture(1024, 4096, 2, True, 3.0))
    assert check.mixture_stats_error(x, *mixture, True) <= 1


def test_groups_far_from_zero(backend, rectified):
    x, log_weight, mean, std = draw(backend, 600, 40, 32, rectified)
    far = ops.assign(x, log_weight, mean, std, rectified).index % 2 == 1
    x[far] += 10_000
    mean[1::2] += 10_000
    x[:, 7] += 1000
    mean[:, 7] += 1000
    assert_all_agree(x, log_weight, mean, std, rectified)
    assert (
        check.gradient_error(x, mean, std, rectified, (log_weight + ops.log_prob(x, mean, std, rectified)).softmax(1))
        <= 1
    )
    assert not ops.mixture_stats(x, log_weight, mean, std, rectified).zeros[:, 7].any()


def test_statistics_do_not_cancel_when_the_parameters_are_far_off(backend, rectified):
    x, log_weight, mean, std = draw(backend, 700, 20, 3, rectified)
    assert check.mixture_stats_error(x + 10_000, log_weight, mean, std * 10_000, rectified) <= 1
    assert check.weighted_stats_error(x + 10_000, torch.ones(700, 2, device=backend), rectified) <= 1


def test_float64_rows_keep_their_precision(backend):
    x, log_weight, mean, std = draw(backend, 300, 40, 32, False)
    assert_all_agree(x.double() + 1.7e9, log_weight, mean + 1.7e9, std, False)


@pytest.mark.parametrize("scale", [1e-25, 1e-6, 1e6, 1e25])
def test_any_scale(backend, rectified, scale):
    x, log_weight, mean, std = draw(backend, 300, 40, 32, rectified)
    assert_all_agree(x * scale, log_weight, mean * scale, std * scale, rectified)


@pytest.mark.parametrize("scale", [1e-30, 1e-17, 1e15, 1e30])
@pytest.mark.parametrize("weight", [1e-30, 1, 1e30])
def test_sums_whose_squares_leave_float32(backend, rectified, scale, weight):
    x, *_ = draw(backend, 300, 9, 3, rectified)
    weights = torch.rand(300, 3, generator=torch.Generator().manual_seed(0)).to(backend)
    assert check.weighted_stats_error(x * scale, weights * weight, rectified) <= 1


def test_weights_of_every_size_on_rows_far_apart(backend, rectified):
    generator = torch.Generator().manual_seed(0)
    x, weights = 1000 + torch.randn(700, 8, generator=generator), torch.rand(700, 3, generator=generator)
    x[::7], weights[::7] = 1e7, 1e-20
    x[:40], weights[:40] = 1, 1e-12
    assert check.weighted_stats_error(x.to(backend), weights.to(backend), rectified) <= 1


@pytest.mark.parametrize("scale", [1e-20, 1e-9, 1e-4, 1, 1e6])
def test_weights_down_to_the_least_float32(backend, rectified, scale):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(700, 40, generator=generator).sub(1.5).relu() * scale
    weights = (-400 * torch.rand(700, 30, generator=generator)).exp()
    weights[:, :3] = torch.where(weights[:, :3] > 0, torch.tensor([2e-45, 1e-42, 1]), 0)
    assert check.weighted_stats_error(x.to(backend), weights.to(backend), rectified) <= 1
    weights[-300:] = 1e7  # long after the first rows
    assert check.weighted_stats_error(x.to(backend), weights.to(backend), rectified) <= 1


def test_constant_units(backend, rectified):
    x = torch.tensor([0.1, 1 / 3, 255, 7e5], device=backend).expand(900, -1)
    weights = torch.rand(900, 2, generator=torch.Generator().manual_seed(0)).to(backend)
    assert check.weighted_stats_error(x, weights, rectified) <= 1


@pytest.mark.parametrize("K", [3, 20])
def test_constant_weights_whose_roundings_all_fall_one_way(backend, rectified, K):
    generator = torch.Generator().manual_seed(0)
    x, weights = torch.rand(700, 70, generator=generator) + 0.1, torch.rand(K, generator=generator).expand(700, K)
    x[:, :3] = torch.tensor([1.7, 0.1, 1e4 / 3])
    assert check.weighted_stats_error(x.to(backend), weights.to(backend), rectified) <= 1


def test_the_gradient_of_a_zero_far_below_its_mean(backend):
    x, mean = torch.zeros(3, 4, device=backend), torch.tensor([[999, 1001, 5e5, 1e8]], device=backend).double()
    assert check.gradient_error(x, mean, torch.ones_like(mean), True, torch.ones(3, 1, device=backend)) <= 1


@pytest.mark.parametrize("alive", [1, 2, 24])
def test_narrow_components_that_mislead_the_screen(backend, rectified, alive):
    x, log_weight, mean, std = draw(backend, 400, 96, 24, rectified)
    std[:2], mean[1], log_weight[alive:] = 0.01 * std[:2], mean[0] + 0.2, -torch.inf
    x[::3] = (mean[1] + std[1]).relu()
    assert check.mixture_stats_error(x, log_weight, mean, std, rectified) <= 1
    assert check.assign_error(x, log_weight, mean, std, rectified) <= 1


def test_the_gradient_of_constant_units(backend, rectified):
    values = torch.linspace(1, 2, 16, device=backend)
    x, mean = values.expand(1500, -1), values.double().expand(8, -1)
    assert check.gradient_error(x, mean, mean / 5.9, rectified, torch.full((1500, 8), 0.7, device=backend)) <= 1


@pytest.mark.parametrize(("N", "D", "K"), [(1100, 1, 33), (1301, 70, 37), (600, 66, 70)])
def test_a_dense_gradient_over_many_rows(backend, rectified, N, D, K):
    x, _, mean, std = draw(backend, N, D, K, rectified)
    x[::2], x[:, 9::130], mean[:, 9::130] = 0, 1000, 1000
    x[:, 40:41], mean[:, 40:41], std[:, 40:41] = 7, 7, 1e-6
    mean[5, ::9] = 30 * std[5, ::9]
    grad = torch.randn(N, K, generator=torch.Generator().manual_seed(0)).to(backend)
    assert check.gradient_error(x, mean, std, rectified, grad) <= 1


@pytest.mark.parametrize("deviations", [3.49, 12])
def test_the_gradient_of_equal_rows_under_many_components(backend, rectified, deviations):
    values = torch.linspace(1, 2, 48, device=backend)
    x, mean = values.repeat(1100, 1), values.double().expand(32, -1)
    x[:16] *= rectified  # Gaussians' sums skip zeros only where the first rows have some
    std = mean / torch.where(torch.arange(32, device=backend) < 1, deviations, 3.49)[:, None]
    grad = torch.linspace(0.5, 1, 32, device=backend).repeat(1100, 1)
    grad[:16] *= 1e-6
    assert check.gradient_error(x, mean, std, rectified, grad) <= 1


def test_deep_tails_dead_units_and_empty_components(backend):
    x, log_weight, mean, std = draw(backend, 300, 40, 32, True)
    mean[:, :4], mean[:, 4:8] = -40 * std[:, :4], 40 * std[:, 4:8]
    x[::5] = 0
    log_weight[::3] = -math.inf
    assert_all_agree(x, log_weight, mean, std, True)
    assert ops.log_prob(x, mean, std).isfinite().all()


@pytest.mark.parametrize(
    "dtype",
    [torch.float16, torch.bfloat16, torch.float64, torch.uint8, torch.int16, torch.int32, torch.int64, torch.bool],
)
def test_any_dtype(backend, rectified, dtype):
    x, log_weight, mean, std = draw(backend, 150, 35, 33, rectified or dtype == torch.uint8, 3)
    assert_all_agree(x.to(dtype), log_weight, mean.float(), std.float(), rectified)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[::2, :48],
        lambda x: x[:, 1::2],
        lambda x: x.T.contiguous().T[:, 3:51],
        lambda x: x[:1, :48].expand(200, 48),
    ],
    ids=["rows", "columns", "transposed", "repeated"],
)
def test_any_strides(backend, rectified, view):
    x, log_weight, mean, std = draw(backend, 300, 96, 24, rectified)
    assert_all_agree(view(x), log_weight, view(mean.repeat(9, 1))[:24], std[:, ::2], rectified)


def test_ties_go_to_the_lower_index(backend, rectified):
    x, _, mean, std = draw(backend, 300, 64, 20, rectified)
    index = ops.assign(x, mean.new_zeros(40), mean.repeat(2, 1), std.repeat(2, 1), rectified).index
    assert torch.equal(index, reference.log_prob(x, mean, std, rectified).argmax(1))


def test_a_margin_keeps_every_score_within_it(backend, rectified):
    x, log_weight, mean, std = draw(backend, 300, 64, 40, rectified)
    got = ops.Packed(log_weight, mean, std, rectified).log_prob(x, margin=40)
    wanted = log_weight + reference.log_prob(x, mean, std, rectified)
    assert got[wanted > wanted.amax(1, keepdim=True) - 39.9].isfinite().all()
    torch.testing.assert_close(got[got.isfinite()], wanted[got.isfinite()], atol=1e-3, rtol=1e-5)


def test_statistics_merge_and_scale(backend, rectified):
    x, *mixture = draw(backend, 500, 21, 6, rectified)
    parts = sum(ops.mixture_stats(part, *mixture, rectified) for part in (x[:1], x[:0], x[1:200], x[200:]))
    whole = ops.mixture_stats(x, *mixture, rectified, torch.full((500,), 0.5, device=backend))
    for name in ("count", "zeros", "positives", "scatter", "log_likelihood"):
        torch.testing.assert_close(getattr(parts * 0.5, name), getattr(whole, name), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(parts.mean, whole.mean, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("weight", [1e-60, 1e60])
def test_row_weights_of_any_size(backend, weight):
    x, *mixture = draw(backend, 200, 9, 3, True)
    assert (
        check.mixture_stats_error(x, *mixture, True, torch.full((200,), weight, dtype=torch.float64).to(backend)) <= 1
    )


def test_no_rows(backend, rectified):
    x, log_weight, mean, std = draw(backend, 0, 40, 32, rectified)
    assert ops.log_prob(x, mean, std, rectified).shape == (0, 32)
    assert ops.assign(x, log_weight, mean, std, rectified).index.shape == (0,)
    stats = ops.mixture_stats(x, log_weight, mean, std, rectified)
    assert not any(t.any() for t in (stats.count, stats.moments, stats.log_likelihood))


@pytest.mark.parametrize("update", ["exact", "paper"])
@pytest.mark.parametrize(("strength", "min_std"), [(1.0, 0.0), (0.01, 0.0), (0.0, 1e-3), (1.0, 0.9)])
def test_maximize(backend, rectified, update, strength, min_std):
    x, log_weight, mean, std = draw(backend, 400, 37, 9, rectified, 2)
    x[:, 0], x[:, 1], x[:, 2], x[1:, 3] = 0, 5, x[:, 2] + 1000, x[1:, 3] + 1000
    log_weight[4] = -math.inf
    weights = (log_weight + reference.log_prob(x[:, 4:], mean[:, 4:], std[:, 4:], rectified)).softmax(1)
    stats = reference.weighted_stats(x, weights * (weights > 1e-7), rectified)
    mean[:, 3] = 1000
    prior = ops.Prior(std[0] ** 2, (x > 0).double().mean(0) + 1e-3, strength)
    assert check.maximize_error(stats, mean, std, rectified, update, prior, min_std) <= 1
