"""Dictionaries trained to tell classes apart, and the accuracy that compares dictionaries."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pyig import ops
from pyig.models.mixture import Mixture

_STEPS = 300
_IMAGES, _POSITIONS = 128, 128  # in a step
_MIXTURE_RATE, _CLASSIFIER_RATE = 0.04, 0.02
_DECAY = 0.01
_TEMPERATURE = 0.4  # times the root of the units: posteriors saturate, and then pass no gradient


def train_dictionary(mixture: Mixture, rows: Tensor, labels: Tensor, random_state: int = 0) -> Mixture:
    """Give a copy of a fitted mixture, trained so that a linear classifier can read the class off its histograms.

    `rows` is (B, P, D): P positions of each of B images. The mixture and the classifier descend the classifier's
    cross-entropy together. An image's histogram is the mean of its positions' posteriors, softened.
    """
    if rows.ndim != 3 or labels.shape != rows.shape[:1]:
        raise ValueError(f"rows must be (B, P, D) and labels (B,), not {tuple(rows.shape)} and {tuple(labels.shape)}.")
    classes, targets = labels.to(rows.device).unique(return_inverse=True)
    if len(classes) < 2:
        raise ValueError("Discriminative training needs images of at least two classes.")
    with torch.inference_mode(False), torch.enable_grad():
        parameters = _descend(mixture, rows, targets.clone(), torch.Generator().manual_seed(random_state))
    trained = copy.deepcopy(mixture)
    trained.set_parameters(*parameters)
    return trained


def _descend(mixture: Mixture, rows: Tensor, targets: Tensor, random: torch.Generator) -> tuple[Tensor, ...]:
    fitted = (mixture.weights_, mixture.means_, mixture.stds_)
    weight, mean, std = (torch.as_tensor(part).to(rows.device, torch.float64, copy=True) for part in fitted)
    # Each parameter moves in units of its own deviation, so that one rate suits layers of any scale.
    tilt, shift, widening = (torch.zeros_like(part, requires_grad=True) for part in (weight, mean, std))
    head = torch.zeros(int(targets.max()) + 1, len(weight), device=rows.device, requires_grad=True)
    bias = targets.bincount().log().requires_grad_()
    optimizer = torch.optim.Adam(
        [
            {"params": [tilt, shift, widening], "lr": _MIXTURE_RATE},
            {"params": [head], "lr": _CLASSIFIER_RATE, "weight_decay": _DECAY},
            {"params": [bias], "lr": _CLASSIFIER_RATE},
        ]
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _STEPS)

    temperature = _TEMPERATURE * rows.shape[2] ** 0.5

    def current() -> tuple[Tensor, Tensor, Tensor]:
        widened = (std * widening.exp()).clamp(min=mixture.min_std)
        return (weight.log() + tilt).log_softmax(0), mean + std * shift, widened

    for _ in range(_STEPS):
        images = torch.randperm(len(rows), generator=random)[:_IMAGES]
        x = rows[images[:, None], torch.randperm(rows.shape[1], generator=random)[:_POSITIONS]]
        log_weights, means, stds = current()
        scores = (ops.log_prob(x.flatten(0, 1), means, stds, mixture.rectified) + log_weights).float() / temperature
        scores = (scores - scores.detach().amax(1, keepdim=True)).clamp(min=-30)  # smaller posteriors are denormal
        histograms = scores.softmax(1).unflatten(0, x.shape[:2]).mean(1)
        standard = (histograms - histograms.mean(0)) / (histograms.var(0) + (0.1 / len(weight)) ** 2).sqrt()
        optimizer.zero_grad()
        functional.cross_entropy(functional.linear(standard, head, bias), targets[images]).backward()
        optimizer.step()
        schedule.step()
    log_weights, means, stds = (part.detach() for part in current())
    return log_weights.exp(), means, stds


def histograms(words: Any, n_words: int) -> np.ndarray:
    """Give each word's share of each image's positions, as (B, K), from (B, ...) words."""
    words = torch.as_tensor(words).cpu().reshape(len(words), -1)
    counts = torch.zeros(len(words), n_words).scatter_add_(1, words, torch.ones(words.shape))
    return (counts / words.shape[1]).numpy()


def histogram_accuracy(words: Any, labels: Any, held_out_words: Any, held_out_labels: Any) -> float:
    """Fit a linear classifier to images' word histograms, and give its accuracy on held-out images.

    Words are (B, ...), as `atlas.words` gives them for one layer. The dictionary must not have seen the held-out ones.
    """
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import GridSearchCV
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    n_words = int(max(words.max(), held_out_words.max())) + 1
    search = GridSearchCV(LogisticRegression(max_iter=1000), {"C": [0.01, 0.03, 0.1, 0.3, 1, 10]}, cv=3)
    classifier = make_pipeline(StandardScaler(), search).fit(histograms(words, n_words), labels)
    return float(classifier.score(histograms(held_out_words, n_words), held_out_labels))
