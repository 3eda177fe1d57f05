"""The estimators and pyig.fit give on every back end what they give on the portable CPU kernels."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import pyig
from pyig import check, ops
from tests import specimens

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def rows(rectified=True, seed=0):
    return check.draw_mixture(600, 12, 4, rectified, 3, seed)[0]


@pytest.mark.parametrize("algorithm", ["batch", "online"])
def test_a_mixture(backend, rectified, algorithm):
    x, family = rows(rectified), pyig.RectifiedMixture if rectified else pyig.GaussianMixture
    got, wanted = (family(4, max_iter=4, algorithm=algorithm, random_state=0) for _ in range(2))
    with ops.use_backend("portable"):
        score, labels = wanted.fit(x).score(x), wanted.predict(x)
    x = x.to(backend)
    assert got.fit(x).score(x) == pytest.approx(score, abs=1e-3)
    assert torch.equal(got.predict(x), labels.to(backend))
    assert got.means_.device == got.predict_proba(x).device == got.sample(3)[0].device == backend


def test_a_mixture_with_outliers(backend):
    x = rows()
    labels = pyig.RectifiedMixture(4, random_state=0).fit_predict(x)[12:]
    x[:12] *= 1e5 * torch.arange(1, 13)[:, None]
    found = pyig.RectifiedMixture(8, random_state=0).fit_predict(x.to(backend))[12:].cpu()
    assert all(len(labels[found == k].unique()) == 1 for k in found.unique())


def test_a_layer_hmm_on_memory_maps(backend, tmp_path):
    for seed in range(2):
        np.save(tmp_path / f"{seed}.npy", rows(seed=seed).numpy())
    xs, weight = [np.load(path, mmap_mode="r") for path in sorted(tmp_path.iterdir())], np.linspace(0.5, 2, 600)
    got, wanted = (pyig.LayerHMM([4, 3], max_iter=3, random_state=0, device=d) for d in (backend, "cpu"))
    with ops.use_backend("portable"):
        score, states = wanted.fit(xs, sample_weight=weight).score(xs), wanted.predict(xs)
    assert got.fit(xs, sample_weight=weight).score(xs) == pytest.approx(score, abs=1e-3)
    np.testing.assert_array_equal(got.predict(xs), states)
    np.testing.assert_allclose(got.transitions_[0], wanted.transitions_[0], atol=1e-4)


@pytest.mark.parametrize("bad", [float("nan"), -1.0])
def test_an_estimator_says_where_a_bad_value_is(backend, bad):
    x = rows().to(backend)
    model = pyig.RectifiedMixture(4, max_iter=1, random_state=0).fit(x)
    means = model.means_.clone()
    x[577, 3] = bad
    for method in (model.fit, model.partial_fit, model.predict, model.predict_proba, model.score, model.score_samples):
        with pytest.raises(ValueError, match=r"X\[577, 3\]"):
            method(x)
    assert torch.equal(model.means_, means)


def test_an_atlas(backend):
    model, (images, labels) = specimens.trained_cnn(), specimens.pictures(24)
    options = {"layers": ["2", "5", "9"], "n_words": 3, "random_state": 0}
    with ops.use_backend("portable"):
        wanted = pyig.fit(model, (images, labels), **options)
        words = wanted.words(images)
    with torch.backends.cudnn.flags(allow_tf32=False):
        got = pyig.fit(model.to(backend), (images, labels), **options)
        for layer, found in got.words(images).items():
            assert (found.cpu() == words[layer]).float().mean() > 0.95
    assert got.counts("5").sum() == wanted.counts("5").sum()
    assert got.class_graph(0).nodes


def test_fitting_needs_no_graphviz():
    code = "import sys; sys.modules.update(graphviz=None, pygraphviz=None); import pyig; pyig.fit"
    assert subprocess.run([sys.executable, "-c", code], cwd=Path(pyig.__file__).parents[1]).returncode == 0
