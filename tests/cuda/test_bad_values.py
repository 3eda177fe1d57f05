"""An op that does not wait for its device cannot raise, so a bad value must show in its results."""

import math

import pytest
import torch

from pyig import check, ops
from pyig.ops.backend import defers_errors


@pytest.fixture
def device(backend):
    if not defers_errors(backend):
        pytest.skip("this back end raises instead")
    return backend


@pytest.fixture
def mixture(device):
    return [t.to(device) for t in check.draw_mixture(150, 20, 7, True)]


def only(row, N, device):
    return torch.arange(N, device=device) == row


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("bad", [math.nan, math.inf, -1.0])
def test_a_bad_row_is_nan_and_harms_no_other(device, mixture, bad, dtype):
    x, log_weight, mean, std = mixture
    x, wanted = x.to(dtype), ops.assign(*mixture)
    x[141, 17] = bad
    got, spoilt = ops.assign(x, log_weight, mean, std), only(141, 150, device)
    assert torch.equal(got.log_likelihood.isnan(), spoilt)
    assert torch.equal(got.index, wanted.index * ~spoilt)
    assert torch.equal(ops.log_prob(x, mean, std).isnan(), spoilt[:, None].expand(-1, 7))
    stats = ops.mixture_stats(x, log_weight, mean, std, True, ~spoilt)
    assert all(t.isnan().all() for t in (stats.count, stats.moments, stats.log_likelihood))
    assert ops.maximize(stats, mean, std).mean.isnan().all()
    assert ops.weighted_stats(x, ~spoilt[:, None]).count.isnan().all()
    leaves = x.requires_grad_(), mean.requires_grad_()
    of_x, of_mean = torch.autograd.grad(ops.log_prob(x, mean, std).sum(), leaves)
    assert of_x[141, 17].isnan()
    assert of_mean.isnan().all()


@pytest.mark.parametrize(("argument", "bad"), [(1, math.nan), (1, math.inf), (2, math.nan), (3, 0.0), (3, -1.0)])
def test_a_bad_parameter_spoils_every_row(mixture, argument, bad):
    mixture[argument].view(-1)[-1] = bad
    assert ops.assign(*mixture).log_likelihood.isnan().all()
    assert ops.mixture_stats(*mixture).log_likelihood.isnan()


def test_no_component_has_weight(mixture):
    mixture[1].fill_(-math.inf)
    assert ops.assign(*mixture).log_likelihood.isnan().all()


@pytest.mark.parametrize("bad", [math.nan, -1.0])
def test_a_bad_weight(device, mixture, bad):
    weight = torch.where(only(149, 150, device), bad, 1.0)
    assert ops.mixture_stats(*mixture, True, weight).count.isnan().all()
    assert ops.weighted_stats(mixture[0], weight[:, None]).count.isnan().all()


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_chain(device, bad):
    emissions, _, transitions = chain = check.draw_chain(70, [3, 12, 4], device)
    emissions[1][66, 11] = bad
    smoothed, spoilt = ops.forward_backward(*chain), only(66, 70, device)
    assert torch.equal(smoothed.log_likelihood.isnan(), spoilt)
    assert all(torch.equal(p.isnan(), spoilt[:, None].expand_as(p)) for p in smoothed.posteriors)
    assert all(pairs.isnan().all() for pairs in smoothed.pair_counts)
    assert torch.equal(ops.viterbi(*chain).log_joint.isnan(), spoilt)
    transitions[1][2, 2] = bad
    assert ops.forward_backward(*chain).log_likelihood.isnan().all()
    assert ops.viterbi(*chain).log_joint.isnan().all()


@pytest.mark.parametrize("bad", [-1, 3])
def test_a_word_out_of_range(device, bad):
    good = torch.zeros(2, 4, 4, dtype=torch.int64, device=device)
    spoilt = good.clone()
    spoilt[1, 3, 3] = bad
    for maps in ((good, spoilt), (spoilt, good)):
        assert ops.cooccurrence(*maps, 3, 3, (1, 1), (1, 1), (0, 0)).unique().tolist() == [-1]
