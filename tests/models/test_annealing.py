"""Annealing saves passes on many rows, and loses nothing that plain EM keeps."""

import numpy as np
import pytest
import torch

from pyig import GaussianMixture, LayerHMM, RectifiedMixture
from pyig.models import kmeans
from pyig.models.annealing import Annealing

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.fixture(scope="module")
def x():
    rng = np.random.default_rng(0)
    y = rng.normal(size=(150_000, 4)) @ rng.normal(size=(4, 32)) + 0.5 * rng.normal(size=(150_000, 32)) + 2
    return np.maximum(y, 0).astype(np.float32)


@pytest.fixture
def landings(monkeypatch):
    found, anneal = [], Annealing.__call__
    monkeypatch.setattr(Annealing, "__call__", lambda *given: found.append(anneal(*given)) or found[-1])
    return found


@pytest.mark.parametrize("kind", [GaussianMixture, RectifiedMixture, LayerHMM])
def test_it_gets_further_than_whole_passes_that_read_as_many_rows(x, kind):
    data = [x[:, :16], x[:, 16:]] if kind is LayerHMM else x
    leads = []
    for seed in range(4):  # the two may reach different maxima
        annealed = kind(24, max_iter=15, tol=0, random_state=seed).fit(data)
        whole = kind(24, max_iter=20, tol=0, random_state=seed).fit([data])  # a stream, which is never annealed
        assert np.diff(annealed.history_).min() > -1e-6
        leads.append(annealed.lower_bound_ - whole.lower_bound_)
    assert np.mean(leads) > 0.01


@pytest.mark.parametrize("weight", [None, 1000])
def test_a_cluster_that_most_batches_miss_is_kept(x, landings, monkeypatch, weight):
    x = x.copy()
    x[::2500] = 5 + 0.5 * np.random.default_rng(0).normal(size=(60, 32))
    monkeypatch.setattr(kmeans, "find_centres", lambda *_: torch.tensor(x[:24]).double())  # the first is a rare row
    model = GaussianMixture(24, max_iter=15, random_state=0).fit(x, sample_weight=weight)
    assert len(landings) == 1
    assert ((landings[0].means[0] - 5).abs() < 1).all(1).sum() == 1
    assert np.bincount(model.predict(x))[model.predict(x[::2500])].tolist() == [60] * 60


def test_a_worse_landing_is_dropped(x, monkeypatch):
    def astray(_, chain, __):
        return type(chain)(chain.weights, [], [chain.means[0] + 1], chain.stds, chain.rectified)

    monkeypatch.setattr(Annealing, "__call__", astray)
    assert np.diff(GaussianMixture(24, max_iter=14, tol=0, random_state=0).fit(x).history_).min() > 0


def test_easy_fits_short_fits_and_given_means_are_left_alone(x, landings):
    GaussianMixture(24, max_iter=10, tol=0, random_state=0).fit(x)
    GaussianMixture(24, max_iter=14, tol=0, means_init=x[:24]).fit(x)
    apart = torch.randn(x.shape, generator=torch.Generator().manual_seed(0)) + 20 * (torch.arange(len(x)) % 24)[:, None]
    GaussianMixture(24, random_state=0).fit(apart)
    assert not landings
