"""The start finds the clusters that EM could not reach by itself, and the default stop loses little."""

import numpy as np
import pytest
import torch
from sklearn import mixture
from sklearn.metrics import adjusted_rand_score, homogeneity_score

from pyig import GaussianMixture, RectifiedMixture, check, reference
from pyig.models.clusters import Sample


def test_many_separate_clusters_are_all_found():
    x, log_weight, mean, std = check.draw_mixture(20_000, 24, 60, False, 6)
    found = GaussianMixture(60, random_state=0).fit_predict(x)
    assert adjusted_rand_score(reference.assign(x, log_weight, mean, std, False).index, found) > 0.99


def test_stray_rows_do_not_each_take_a_component():
    generator = torch.Generator().manual_seed(0)
    x = check.draw_mixture(4000, 32, 24, False, 1)[0]
    x[:20] += 12 * torch.randn(20, 32, generator=generator)
    assert (GaussianMixture(24, random_state=0).fit(x).weights_ * len(x) < 5).sum() <= 3


@pytest.mark.parametrize("Mixture", [GaussianMixture, RectifiedMixture])
@pytest.mark.parametrize("filled", [slice(1), slice(1, 2), slice(None, None, 4)], ids=["first", "second", "many"])
@pytest.mark.parametrize(("N", "D"), [(50, 512), (3000, 64), (3000, 4)])
def test_rows_of_a_huge_fill_value_do_not_hide_the_clusters(Mixture, filled, N, D):
    rng = np.random.default_rng(0)
    labels = np.arange(N) % 5
    x = (100 + 20 * rng.normal(size=(5, D))[labels] + rng.normal(size=(N, D))).astype(np.float32)
    x[filled], labels[filled] = 9.97e36, 5
    assert adjusted_rand_score(labels, Mixture(6, random_state=0).fit_predict(x)) == 1


@pytest.mark.parametrize("Mixture", [GaussianMixture, RectifiedMixture])
@pytest.mark.parametrize("size", [1e4, 1e12])
@pytest.mark.parametrize("spoiled", ["rows", "cells"])
def test_many_unlike_outliers_do_not_merge_the_clusters(Mixture, size, spoiled):
    rng = np.random.default_rng(0)
    labels, bad = rng.integers(6, size=3000), rng.random(3000) < 0.02
    x = np.maximum(0, 1 + 3 * rng.normal(size=(6, 16))[labels] + rng.normal(size=(3000, 16))).astype(np.float32)
    if spoiled == "rows":
        x[bad] *= size * rng.random((bad.sum(), 1))
    else:
        x[bad, rng.integers(16, size=bad.sum())] = size
    assert homogeneity_score(labels[~bad], Mixture(12, random_state=0).fit_predict(x)[~bad]) > 0.98


@pytest.mark.parametrize("noise", [0, 1e-3])
def test_few_rows_on_a_blank_background_are_not_taken_for_outliers(noise):
    rng = np.random.default_rng(0)
    labels, blank = rng.integers(6, size=20_000), rng.random(20_000) < 0.95
    x = 3 * rng.normal(size=(6, 16))[labels] + rng.normal(size=(20_000, 16))
    x[blank], labels[blank] = noise * rng.normal(size=(blank.sum(), 16)), 6
    assert adjusted_rand_score(labels[~blank], GaussianMixture(7, random_state=0).fit_predict(x)[~blank]) > 0.99


@pytest.mark.parametrize("N", [200, 30_000])
def test_sorted_rows_of_a_sharp_softmax(N):
    labels = np.arange(N) * 6 // N
    x = torch.tensor(200 * np.eye(6)[labels] + np.random.default_rng(0).normal(size=(N, 6))).softmax(1)
    assert adjusted_rand_score(labels, GaussianMixture(6, random_state=0).fit_predict(x)) == 1


def test_clusters_that_differ_in_width_are_told_apart_better_than_by_k_means():
    ours, theirs = [], []
    for seed in range(8):
        rng = np.random.default_rng(seed)
        centres = np.concatenate([np.tile(3 * rng.normal(size=(4, 32)), (2, 1)), 0.5 * rng.normal(size=(4, 32))])
        labels = rng.integers(12, size=9000)
        x = centres[labels] + np.repeat([1, 3, 0.3], 4)[labels, None] * rng.normal(size=(9000, 32))
        peer = mixture.GaussianMixture(12, covariance_type="diag", random_state=seed)
        ours.append(adjusted_rand_score(labels, GaussianMixture(12, random_state=seed).fit_predict(x)))
        theirs.append(adjusted_rand_score(labels, peer.fit_predict(x)))
    assert np.mean(ours) > 0.88 > np.mean(theirs) + 0.1


def test_a_silent_cluster_is_not_joined_with_a_narrow_one_far_away():
    rng = np.random.default_rng(0)
    labels = rng.integers(4, size=5000)
    x = np.maximum(0, np.array([-1000, 1000, 1012, 1024])[labels] + rng.normal(size=5000))[:, None]
    assert adjusted_rand_score(labels, RectifiedMixture(4, random_state=0).fit_predict(x)) > 0.99


@pytest.mark.parametrize("K", [5, 600])
def test_each_centre_starts_from_its_own_weighted_rows(K, rectified):
    generator = torch.Generator().manual_seed(0)
    centres, labels = 1000 * torch.rand(K, 8, generator=generator).double(), torch.arange(3000) % (K - 1)
    x, weight = (centres[labels] + torch.randn(3000, 8, generator=generator)).relu(), 1 + torch.arange(3000.0) % 7
    stats = Sample(x, rectified, weight).clusters(centres).stats
    wanted = reference.weighted_stats(x, torch.eye(K)[labels] * weight[:, None], rectified)
    torch.testing.assert_close((stats.count, stats.moments[:, :-1]), (wanted.count, wanted.moments[:, :-1]))
    assert stats.count[-1] == 0


def test_few_rows_of_many_noisy_units_are_clustered():
    scores = []
    for seed in range(12):
        rng = np.random.default_rng(seed)
        labels = rng.integers(3, size=2600)
        x = np.maximum(0, 0.25 * rng.normal(size=(3, 200))[labels] + rng.normal(size=(2600, 200)))
        model = RectifiedMixture(3, random_state=seed).fit(x[:600])
        scores.append(adjusted_rand_score(labels[600:], model.predict(x[600:])))
    assert np.mean(scores) > 0.78


def overlapping(N, D):
    rng = np.random.default_rng(0)
    return (rng.normal(size=(N, 8)) @ rng.normal(size=(8, D)) + rng.normal(size=(N, D))).astype(np.float32)


def test_the_default_tolerance_saves_passes_at_little_cost_to_other_rows():
    x, held_out = np.split(overlapping(20_000, 384), [16_000])
    early, late = ([GaussianMixture(96, tol=tol, random_state=s).fit(x) for s in range(3)] for tol in (None, 1e-3))
    assert all(model.converged_ for model in early)
    assert sum(model.n_iter_ for model in early) < 0.8 * sum(model.n_iter_ for model in late)
    scores = np.array([[model.score(held_out) for model in models] for models in (early, late)])
    assert np.mean(scores[1] - scores[0]) < np.ptp(scores[1]) / 2  # the seed matters more


@pytest.mark.parametrize("Mixture", [GaussianMixture, RectifiedMixture])
def test_dead_units_do_not_end_a_fit_early(Mixture):
    x = np.pad(np.maximum(0, overlapping(1000, 16)), [(0, 0), (0, 2000)])
    assert Mixture(16, random_state=0).fit(x).history_ == Mixture(16, tol=1e-3, random_state=0).fit(x).history_
