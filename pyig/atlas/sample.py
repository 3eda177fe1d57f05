"""The bounded sample of rows that words are fitted on, and the fitting itself."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

from pyig.atlas.centres import centres_by_direction, group_means
from pyig.atlas.vocabulary import Vocabulary
from pyig.models import GaussianMixture, LayerHMM, Mixture, RectifiedMixture, from_state
from pyig.models.discriminative import train_dictionary
from pyig.network.layers import Layer

MOST_WORDS = 4096

_ROWS = 50_000  # a layer, unless its words need more
_ROWS_A_WORD = 100
_VALUES = 1 << 25  # a layer: 128 MB
_FEWEST_INPUTS = 512
_DISCRIMINATIVE_INPUTS = 2048
_INPUTS_A_CLASS = 4
_TOLERANCE = 1e-4  # nats a unit and pass; by then few rows still change their word


class Sample(NamedTuple):
    """Per layer, (B, P, D) rows from P positions of each input, and the least value at any position."""

    rows: dict[str, Tensor]
    least: dict[str, float]
    labels: Tensor  # (B,) the true class where it is known, else the predicted one

    @classmethod
    def join(cls, parts: Sequence["Sample"]) -> "Sample":
        """Put samples together, emptying them on the way so that no row is held twice."""
        layers = list(parts[0].rows)
        rows = {name: torch.cat([part.rows.pop(name) for part in parts]) for name in layers}
        least = {name: min(part.least[name] for part in parts) for name in layers}
        return cls(rows, least, torch.cat([part.labels for part in parts]))


def seeded(*key: int) -> torch.Generator:
    """A generator that depends on nothing but `key`, so that neither sharding nor resuming changes what it draws."""
    return torch.Generator().manual_seed(int(np.random.SeedSequence(key).generate_state(1)[0]))


def default_n_words(layer: Layer, n_inputs: int, n_classes: int) -> int:
    """About one word a unit, or four clusters a class, with enough rows and inputs for each."""
    wanted = min(max(4 * n_classes, 16), 128) if layer.dense else max(min(layer.units, n_inputs, 256), 32)
    rows = n_inputs * math.prod(layer.grid)
    return min(wanted, max(rows // 25, 2), rows)


@dataclass(frozen=True)
class Plan:
    """What is to be fitted."""

    n_words: dict[Layer, int]
    family: str
    discriminative: bool
    seed: int

    def rows(self, layer: Layer, for_em: bool = False) -> int:
        """How many of a layer's rows are sampled. Discriminative training gains from more than EM needs."""
        count, room = self.n_words[layer], _VALUES // layer.units
        wanted = room if self.discriminative and not layer.dense and not for_em else max(_ROWS, _ROWS_A_WORD * count)
        return max(min(wanted, room), 10 * count)


def choose_inputs(size: int, labels: Tensor | None, n_classes: int, plan: Plan) -> Tensor:
    """Ascending places of enough random inputs, with some of every class however rare."""
    wanted = max(_DISCRIMINATIVE_INPUTS if plan.discriminative else _FEWEST_INPUTS, _INPUTS_A_CLASS * n_classes)
    for layer, count in plan.n_words.items():
        rows = plan.rows(layer)
        wanted = max(wanted, (rows if layer.dense else min(rows, _ROWS_A_WORD * count)) // math.prod(layer.grid))
    order = torch.randperm(size, generator=seeded(plan.seed))
    if labels is not None:
        sorted_labels, by_class = labels[order].sort(stable=True)
        early = torch.zeros(size, dtype=torch.bool)
        early[by_class] = torch.arange(size) - torch.searchsorted(sorted_labels, sorted_labels) < _INPUTS_A_CLASS // 2
        order = torch.cat([order[early], order[~early]])
    return order[:wanted].sort().values


def take_rows(maps: dict[str, Tensor], labels: Tensor, plan: Plan, n_inputs: int, generator: torch.Generator) -> Sample:
    """One batch's share of a sample that spans `n_inputs`."""
    rows = {}
    for layer in plan.n_words:
        positions = maps[layer.name].flatten(1, 2)
        size, available, _ = positions.shape
        taken = min(math.ceil(plan.rows(layer) / n_inputs), available)
        picks = torch.rand(size, available, generator=generator).topk(taken).indices.to(positions.device)
        rows[layer.name] = positions[torch.arange(size, device=picks.device)[:, None], picks].cpu()
    return Sample(rows, {name: float(rows.min()) for name, rows in maps.items()}, labels)


def fit_vocabulary(sample: Sample, plan: Plan, device: torch.device, done: Callable[[int], object]) -> Vocabulary:
    """Fit every layer's words on `device`. `done` is told how many more layers are finished."""
    families = {layer: _family(layer.name, sample, count, plan.family) for layer, count in plan.n_words.items()}
    dense = [layer for layer in plan.n_words if layer.dense]
    dictionaries, hmm = {}, None
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # words need not be a maximum
        for layer in plan.n_words:
            if not layer.dense:
                dictionaries[layer.name] = _on_cpu(_fit_dictionary(sample, plan, layer, families[layer], device))
                done(1)
        if dense:
            sizes, tol = [plan.n_words[layer] for layer in dense], _TOLERANCE * sum(layer.units for layer in dense)
            hmm = LayerHMM(sizes, family=[families[layer] for layer in dense], tol=tol, random_state=plan.seed)
            hmm = _on_cpu(hmm.fit([sample.rows[layer.name][:, 0].to(device) for layer in dense]))
            done(len(dense))
    return Vocabulary(dictionaries, hmm, tuple(layer.name for layer in dense))


def _fit_dictionary(sample: Sample, plan: Plan, layer: Layer, family: str, device: torch.device) -> Mixture:
    rows = sample.rows[layer.name].to(device)
    for_em = rows[:, : math.ceil(plan.rows(layer, for_em=True) / len(rows))].flatten(0, 1)
    mixture = fit_words(for_em, plan.n_words[layer], family, plan.seed)
    return train_dictionary(mixture, rows, sample.labels.to(device), plan.seed) if plan.discriminative else mixture


def fit_words(rows: Tensor, n_words: int, family: str, seed: int) -> Mixture:
    """Fit a generative dictionary to (N, D) rows."""
    estimator = RectifiedMixture if family == "rectified" else GaussianMixture
    start = centres_by_direction(rows, n_words, seeded(seed))
    mixture = estimator(n_words, tol=_TOLERANCE * rows.shape[1], means_init=start, random_state=seed).fit(rows)
    return mixture.set_params(means_init=None)  # so that it is not stored


def _on_cpu(estimator: Any) -> Any:
    """The estimator as a stored atlas has it, whichever device or process fitted it."""
    return from_state(*estimator.to_state())


def _family(layer: str, sample: Sample, n_words: int, family: str) -> str:
    least, (inputs, positions, _) = sample.least[layer], sample.rows[layer].shape
    if inputs * positions < n_words:
        raise ValueError(f"Layer '{layer}' has {inputs * positions} rows for {n_words} words. Lower `n_words`.")
    if family == "rectified" and least < 0:
        raise ValueError(f"Layer '{layer}' has negative values, such as {least:.3g}. Use family='auto' or 'gaussian'.")
    return family if family != "auto" else "rectified" if least == 0 else "gaussian"


def word_means(sample: Sample, vocabulary: Vocabulary, device: torch.device) -> dict[str, Tensor]:
    """Per layer, (K + 1, D): the mean row of each word, and last that of the whole layer."""
    words = vocabulary.read({name: rows[:, None].to(device) for name, rows in sample.rows.items()}).words
    means = {}
    for name, found in words.items():
        rows = sample.rows[name].flatten(0, 1)
        own = group_means(rows, found.flatten().cpu(), torch.zeros(vocabulary.n_words(name), rows.shape[1]))
        means[name] = torch.cat([own, rows.mean(0, keepdim=True)])
    return means
