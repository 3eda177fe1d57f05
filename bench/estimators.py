"""The estimators against the packaged peers: whole fits, small calls, and memory."""

import functools
import logging
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn import datasets, mixture
from torch import Tensor

import pyig
from bench import data
from bench.kernels import require
from bench.timing import Result, Time, measured, race
from pyig import check

FLOOR = 0.1  # of every deviation, as in the paper's program
Score = Callable[[Tensor], float]


def _scikit_learn(x: Tensor, K: int) -> Score:
    class Floored(mixture.GaussianMixture):  # reg_covar is added to every variance, which would fit worse than a floor
        def _m_step(self, *arguments: object, **options: object) -> None:
            super()._m_step(*arguments, **options)
            self.covariances_ = np.maximum(self.covariances_, FLOOR**2)
            self.precisions_cholesky_ = self.covariances_**-0.5

    model = Floored(K, covariance_type="diag", reg_covar=1e-4, random_state=0).fit(x.numpy())
    return lambda rows: float(model.score(rows.numpy()))


def _torchgmm(x: Tensor, K: int) -> Score:
    from torchgmm.bayes import GaussianMixture

    for name in ("torchgmm", "pytorch_lightning"):
        logging.getLogger(name).setLevel(logging.ERROR)
    quiet = {"enable_progress_bar": False, "logger": False, "accelerator": "cpu"}
    model = GaussianMixture(K, covariance_type="diag", covariance_regularization=FLOOR**2, trainer_params=quiet).fit(x)
    return lambda rows: -model.score(rows)


def _pomegranate(x: Tensor, K: int) -> Score:
    from pomegranate.distributions import Normal
    from pomegranate.gmm import GeneralMixtureModel

    class Floored(Normal):  # it stores min_cov, but never applies it
        def _reset_cache(self) -> None:
            if self._initialized:
                self.covs.data.clamp_(min=FLOOR**2)
            super()._reset_cache()

    parts = [Floored(covariance_type="diag") for _ in range(K)]
    model = GeneralMixtureModel(parts, max_iter=100, tol=1e-3 * len(x), random_state=0).fit(x)  # its tol is of the sum
    return lambda rows: float(model.log_probability(rows).mean())


PEERS = {"scikit-learn": _scikit_learn, "torchgmm": _torchgmm, "pomegranate": _pomegranate}


def _fit(layer: data.Layer, max_iter: int = 100, tol: float | None = None) -> pyig.GaussianMixture:
    return pyig.GaussianMixture(layer.K, min_std=FLOOR, max_iter=max_iter, tol=tol, random_state=0).fit(layer.x)


def _fit_peer(name: str, layer: data.Layer) -> tuple[Time, float]:
    fitted: list[Score] = []
    torch.manual_seed(0)
    return measured(lambda: fitted.append(PEERS[name](layer.x, layer.K))), fitted[0](layer.held_out)


def fit(folder: Path | None) -> Iterator[Result]:
    """GaussianMixture.fit on 50,000 rows, start included, with defaults but for a floor of 0.1. Peers run once"""
    for layer in (layer for layer in data.layers(folder) if layer.K <= 64 and layer.name != "layer1"):
        yield from _fit_races(layer, list(PEERS)[: 3 if layer.x.shape[1] <= 64 else 2])  # pomegranate takes minutes


def large_fit(_: Path | None) -> Iterator[Result]:
    """The same on 500,000 drawn rows, against scikit-learn, which is the fastest peer above"""
    yield from _fit_races(data.synthetic("drawn", *data.SYNTHETIC["small"], N=500_000), ["scikit-learn"])


def _fit_races(layer: data.Layer, peers: list[str]) -> Iterator[Result]:
    name, times, scores = f"{layer.name} D={layer.x.shape[1]} K={layer.K}", {}, {}
    for peer in peers:
        PEERS[peer](torch.randn(200, 2), 2)  # imports are not timed
        times[peer], scores[peer] = _fit_peer(peer, layer)
    goal = scores[min(times, key=lambda peer: times[peer].seconds)]
    for end, tol in (("its own end", None), ("the peers' tol of 0.001", 1e-3)):
        fit = functools.partial(_fit, layer, tol=tol)
        note = ", ".join(f"{who} {s:.2f}" for who, s in {"pyig": fit().score(layer.held_out), **scores}.items())
        yield Result(f"{name}, to {end}", race({"pyig": fit}, 3) | times, note)
    enough = (
        n for n in (1, 2, 3, 5, 8, 12, 16, 20, 25, 32, 40, 60, 100) if _fit(layer, n).score(layer.held_out) >= goal
    )
    if passes := next(enough, None):
        ours = race({"pyig": functools.partial(_fit, layer, passes)}, 3)
        yield Result(f"{name}, to the fastest peer's held-out score", ours | times, f"{passes} passes")
    else:
        print(f"| {name}: pyig never reaches the fastest peer's held-out score | | | | | |")


def _predict_after_numpy(model: pyig.GaussianMixture | mixture.GaussianMixture, x: np.ndarray) -> object:
    square = np.ones((128, 128))
    return square @ square, model.predict(x)  # the product leaves its threads spinning


def calls(_: Path | None) -> Iterator[Result]:
    """Small calls of a fitted GaussianMixture, a large sample, and small fits"""
    for D, K in ((8, 2), (64, 64), (512, 512), (20_000, 20)):
        x = check.draw_mixture(2 * K + 100, D, K, False)[0].numpy()
        ours = pyig.GaussianMixture(K, random_state=0).fit(x)
        theirs = mixture.GaussianMixture(K, covariance_type="diag", random_state=0)
        theirs.weights_, theirs.means_, theirs.covariances_ = ours.weights_, ours.means_, ours.covariances_
        theirs.precisions_cholesky_ = 1 / ours.stds_
        require(np.allclose(ours.score_samples(x), theirs.score_samples(x), atol=0.05), f"D={D} K={K}")
        models = {"pyig": ours, "scikit-learn": theirs}
        sizes = [("predict", 1), ("predict", 100), ("predict_proba", 1), ("score", 1), ("sample", 1)]
        for method, N in (*sizes, ("sample", 2**22 // D), ("fit", len(x))):
            argument = N if method == "sample" else x[:N]
            contenders = {who: functools.partial(getattr(model, method), argument) for who, model in models.items()}
            yield Result(f"{method} N={N} D={D} K={K}", race(contenders, rounds=3))
        contenders = {who: functools.partial(_predict_after_numpy, model, x[:200]) for who, model in models.items()}
        yield Result(f"a NumPy product, then predict N={len(x[:200])} D={D} K={K}", race(contenders, rounds=3))


def small_fits(_: Path | None) -> Iterator[Result]:
    """GaussianMixture.fit with defaults on scikit-learn's bundled tables, for each of six seeds"""

    def fit(model: Callable[..., Any], x: np.ndarray, K: int) -> object:
        return [model(K, random_state=seed).fit(x) for seed in range(6)]

    diagonal = functools.partial(mixture.GaussianMixture, covariance_type="diag")
    models = {"pyig": pyig.GaussianMixture, "scikit-learn": diagonal}
    for name in ("iris", "wine", "breast_cancer", "digits"):
        x, labels = getattr(datasets, f"load_{name}")(return_X_y=True)
        fits = {who: functools.partial(fit, model, x, len(set(labels))) for who, model in models.items()}
        yield Result(f"{name} N={len(x)} D={x.shape[1]} K={len(set(labels))}", race(fits))


def streams(_: Path | None) -> Iterator[Result]:
    """One pass of RectifiedMixture(64).fit over 100,000 rows as a list of batches, against one array"""
    x = data.synthetic("drawn", *data.SYNTHETIC["small"], N=100_000).x
    model = pyig.RectifiedMixture(64, max_iter=5, tol=0, warm_start=True, random_state=0).fit(x).set_params(max_iter=1)
    for size in (32, 256, 2048):
        sources = {"pyig": list(x.split(size)), "one array": x}
        yield Result(f"batches of {size}", race({who: functools.partial(model.fit, X) for who, X in sources.items()}))


def memory(_: Path | None) -> Iterator[Result]:
    """Three passes of RectifiedMixture(64).fit over a memory map that is already resident. See the peak memory"""
    x = check.draw_mixture(500_000, 64, 64, True)[0].numpy()
    with tempfile.TemporaryDirectory() as folder:
        mapped = np.lib.format.open_memmap(Path(folder) / "x.npy", "w+", np.float16, (10 * len(x), 64))
        mapped.reshape(10, *x.shape)[:] = x
        for algorithm in ("batch", "online"):
            model = pyig.RectifiedMixture(64, algorithm=algorithm, max_iter=3, tol=0, random_state=0)
            model.fit(mapped[: len(x)])  # the first call's imports and thread stacks would count as its memory
            sizes = {"pyig": mapped[: len(x)], "ten times the rows": mapped}
            times = race({who: functools.partial(model.fit, rows) for who, rows in sizes.items()}, rounds=1)
            yield Result(f"N={len(x):,} D=64 float16, {algorithm}", times)
