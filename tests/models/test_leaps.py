"""Leaps save passes on many rows, and lose nothing that plain EM keeps."""

import numpy as np
import pytest
import torch

from pyig import GaussianMixture, LayerHMM, RectifiedMixture
from pyig.models import seeds
from pyig.models.leaps import Leaps

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.fixture(scope="module")
def x():
    rng = np.random.default_rng(0)
    y = rng.normal(size=(150_000, 4)) @ rng.normal(size=(4, 32)) + 0.5 * rng.normal(size=(150_000, 32)) + 2
    return np.maximum(y, 0).astype(np.float32)


@pytest.fixture
def landings(monkeypatch):
    """The chain after each pass of each kind of leap."""
    found = {"anneal": [], "relay": []}
    for name, chains in found.items():
        leap = getattr(Leaps, name)
        monkeypatch.setattr(Leaps, name, lambda *given, f=leap, seen=chains: (seen.append(c) or c for c in f(*given)))
    return found


@pytest.mark.parametrize("kind", [GaussianMixture, RectifiedMixture, LayerHMM])
def test_annealing_gets_further_than_whole_passes_that_read_as_many_rows(x, kind):
    data = [x[:, :16], x[:, 16:]] if kind is LayerHMM else x
    leads = []
    for seed in range(4):  # the two may reach different maxima
        annealed = kind(24, max_iter=20, tol=0, random_state=seed).fit(data)
        whole = kind(24, max_iter=20, tol=0, random_state=seed).fit([data])  # a stream, which is never annealed
        assert np.diff(annealed.history_).min() > -1e-6
        leads.append(annealed.lower_bound_ - whole.lower_bound_)
    assert np.mean(leads) > 0.01


@pytest.mark.parametrize("weight", [None, 1000])
def test_a_cluster_that_most_batches_miss_is_kept(x, landings, monkeypatch, weight):
    x = x.copy()
    x[::2500] = 5 + 0.5 * np.random.default_rng(0).normal(size=(60, 32))
    monkeypatch.setattr(seeds, "choose_seeds", lambda *_: torch.tensor(x[:24]).double())  # the first is a rare row
    model = GaussianMixture(24, max_iter=30, random_state=0).fit(x, sample_weight=weight)
    assert len(landings["anneal"]) == 5
    for chains in landings.values():
        assert ((chains[-1].means[0] - 5).abs() < 1).all(1).sum() == 1
    assert np.bincount(model.predict(x))[model.predict(x[::2500])].tolist() == [60] * 60


def test_a_worse_landing_is_dropped(x, monkeypatch):
    def astray(_, chain, __):
        yield type(chain)(chain.weights, [], [chain.means[0] + 1], chain.stds, chain.rectified)

    monkeypatch.setattr(Leaps, "anneal", astray)
    monkeypatch.setattr(Leaps, "relay", astray)
    gains = np.diff(GaussianMixture(24, max_iter=20, tol=0, random_state=0).fit(x).history_)
    assert (gains == 0).sum() == 2
    assert gains.min() == 0


def test_easy_fits_short_fits_and_given_means_are_left_alone(x, landings):
    GaussianMixture(24, max_iter=10, tol=0, random_state=0).fit(x)
    GaussianMixture(24, max_iter=14, tol=0, means_init=x[:24]).fit(x)
    apart = torch.randn(x.shape, generator=torch.Generator().manual_seed(0)) + 20 * (torch.arange(len(x)) % 24)[:, None]
    GaussianMixture(24, random_state=0).fit(apart)
    assert not any(landings.values())


@pytest.mark.parametrize("kind", [GaussianMixture, RectifiedMixture, LayerHMM])
def test_incremental_passes_get_further_than_as_many_whole_ones(x, kind, monkeypatch):
    monkeypatch.setattr(Leaps, "anneal", lambda *_: iter(()))
    data = [x[:, :16], x[:, 16:]] if kind is LayerHMM else x
    leads = []
    for seed in range(3):
        quick, whole = (kind(24, max_iter=18, tol=1e-6, random_state=seed).fit(given) for given in (data, [data]))
        assert np.diff(quick.history_).min() > -1e-6
        leads.append(quick.lower_bound_ - whole.lower_bound_)
    assert np.mean(leads) > 0.01


def test_rows_in_step_with_the_blocks_end_incremental_em(x, landings):
    periodic = x + 20 * (np.arange(len(x), dtype=np.float32) % 3)[:, None]
    GaussianMixture(24, max_iter=30, tol=1e-6, random_state=0).fit(periodic)
    assert len(landings["relay"]) == 1


@pytest.mark.parametrize("most", [14, 19, 24])
def test_leaps_stay_within_max_iter_and_end_on_a_measured_pass(x, landings, most):
    calls = []
    model = GaussianMixture(24, max_iter=most, tol=1e-6, random_state=0).fit(x, callback=lambda: calls.append(0))
    repeats = sum(map(len, landings.values()))
    assert len(calls) == model.n_iter_ == most
    assert not model.converged_
    assert (np.diff(model.history_) == 0).sum() == repeats > 0
    assert model.history_[-1] > model.history_[-2]
    assert len(model.plot_history().lines[0].get_xdata()) == most - repeats
