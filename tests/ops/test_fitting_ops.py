"""The kernels that only the estimators call."""

import numpy as np
import pytest
import torch

from pyig import check, ops, reference
from pyig.ops import fitting


@pytest.mark.parametrize(("K", "D"), [(1, 1), (5, 67), (3, 530)])
def test_momentum(backend, rectified, K, D):
    _, _, mean, std = (t.to(backend) for t in check.draw_mixture(1, D, K, rectified))
    _, _, move, ratio = (t.to(backend) for t in check.draw_mixture(1, D, K, rectified, seed=1))
    ratio, prior = ratio**2, ops.Prior(std[0] ** 2, std[0].sigmoid(), 0.7)
    got = fitting.extrapolate((mean - move, std / ratio), (mean, std), 0.9, rectified, prior, 0.8)

    share = 0.9 * (ratio.log().abs() <= (0.1 if rectified else np.inf)).double()
    mean, std = mean + share * move, (std * (1 + share * (ratio.clamp(0.5, 2) - 1))).clamp_min(0.8)
    nothing = ops.Stats(mean.new_zeros(K), mean.new_zeros(4, K, D), mean.new_zeros(()))
    torch.testing.assert_close(got, reference.maximize(nothing, mean, std, rectified, "paper", prior)[1:])


@pytest.mark.parametrize("ruled", [False, True])
def test_seeds_find_every_cluster_that_has_weight(backend, ruled):
    rng = np.random.default_rng(0)
    labels = np.concatenate([np.zeros(500, int), np.arange(1, 80).repeat(3)])
    x = torch.from_numpy(100 * rng.normal(size=(80, 7))[labels] + 0.01 * rng.normal(size=(len(labels), 7)))
    measure = (lambda rows: -torch.cdist(x, x[rows]).to(backend).square().float().T) if ruled else x
    seeds = fitting.far_apart(measure, (labels < 70).astype(np.float32), 70, rng)
    assert sorted(labels[seeds]) == list(range(70))


def test_the_prior_has_the_variance_within_clusters(backend, rectified):
    x = check.draw_mixture(4000, 19, 1, rectified, 0)[0].to(backend)
    x[2000:] *= 3
    x[:, 0], x[:, 1] = 0, 0.1  # these get the others' median
    halves = torch.eye(3, device=backend)[torch.arange(4000, device=backend) // 2000]
    prior = fitting.suggest_prior(reference.weighted_stats(x, halves, rectified), x.dtype)
    within = x.double().view(2, 2000, -1).var(1, correction=0).mean(0)
    within[:2] = within[2:].median()
    torch.testing.assert_close(prior[:2], (within, ((x > 0) | (not rectified)).double().mean(0) + 1e-3))
