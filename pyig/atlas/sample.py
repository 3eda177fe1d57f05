"""The bounded sample of rows that words are fitted on, and the fitting itself."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyig.atlas.vocabulary import Vocabulary
from pyig.models import GaussianMixture, LayerHMM, RectifiedMixture
from pyig.network.layers import Layer

MOST_WORDS = 4096

_ROWS = 50_000  # a layer, unless its words need more
_ROWS_A_WORD = 100
_VALUES = 1 << 25  # a layer: 128 MB
_FEWEST_INPUTS = 512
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
    """About one word a unit, or four clusters a class, with enough rows for each."""
    wanted = min(max(4 * n_classes, 16), 128) if layer.dense else min(max(layer.units, 32), 256)
    rows = n_inputs * math.prod(layer.grid)
    return min(wanted, max(rows // 25, 2), rows)


def _row_budget(layer: Layer, n_words: int) -> int:
    return max(min(max(_ROWS, _ROWS_A_WORD * n_words), _VALUES // layer.units), 10 * n_words)


def choose_inputs(
    size: int, labels: Tensor | None, n_classes: int, n_words: dict[Layer, int], generator: torch.Generator
) -> Tensor:
    """Ascending places of enough random inputs, with some of every class however rare."""
    wanted = max(_FEWEST_INPUTS, _INPUTS_A_CLASS * n_classes)
    for layer, count in n_words.items():
        rows = _row_budget(layer, count)
        wanted = max(wanted, (rows if layer.dense else min(rows, _ROWS_A_WORD * count)) // math.prod(layer.grid))
    order = torch.randperm(size, generator=generator)
    if labels is not None:
        sorted_labels, by_class = labels[order].sort(stable=True)
        early = torch.zeros(size, dtype=torch.bool)
        early[by_class] = torch.arange(size) - torch.searchsorted(sorted_labels, sorted_labels) < _INPUTS_A_CLASS // 2
        order = torch.cat([order[early], order[~early]])
    return order[:wanted].sort().values


def take_rows(
    maps: dict[str, Tensor], labels: Tensor, n_words: dict[Layer, int], n_inputs: int, generator: torch.Generator
) -> Sample:
    """One batch's share of a sample that spans `n_inputs`."""
    rows = {}
    for layer, count in n_words.items():
        positions = maps[layer.name].flatten(1, 2)
        size, available, _ = positions.shape
        taken = min(math.ceil(_row_budget(layer, count) / n_inputs), available)
        picks = torch.rand(size, available, generator=generator).topk(taken).indices.to(positions.device)
        rows[layer.name] = positions[torch.arange(size, device=picks.device)[:, None], picks].cpu()
    return Sample(rows, {name: float(rows.min()) for name, rows in maps.items()}, labels)


def fit_vocabulary(
    sample: Sample,
    n_words: dict[Layer, int],
    family: str,
    discriminative: bool,
    seed: int,
    device: torch.device,
    done: Callable[[int], object],
) -> Vocabulary:
    """Fit every layer's words on `device`. `done` is told how many more layers are finished."""
    dictionaries = {}
    dense = {layer.name: count for layer, count in n_words.items() if layer.dense}
    families = {layer.name: _family(layer.name, sample, count, family) for layer, count in n_words.items()}
    for layer, count in n_words.items():
        if layer.dense:
            continue
        rows = sample.rows[layer.name].to(device)
        estimator = RectifiedMixture if families[layer.name] == "rectified" else GaussianMixture
        mixture = estimator(count, tol=_TOLERANCE * layer.units, random_state=seed).fit(rows.flatten(0, 1))
        if discriminative:
            from pyig.models.discriminative import train_dictionary

            mixture = train_dictionary(mixture, rows, sample.labels.to(device), seed)
        dictionaries[layer.name] = mixture
        done(1)
    hmm = None
    if dense:
        tol = _TOLERANCE * sum(layer.units for layer in n_words if layer.dense)
        hmm = LayerHMM(list(dense.values()), family=[families[name] for name in dense], tol=tol, random_state=seed)
        hmm.fit([sample.rows[name][:, 0].to(device) for name in dense])
        done(len(dense))
    return Vocabulary(dictionaries, hmm, tuple(dense))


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
        rows, index, count = sample.rows[name].flatten(0, 1), found.flatten().cpu(), vocabulary.n_words(name)
        sums = torch.zeros(count, rows.shape[1]).index_add_(0, index, rows)
        sizes = torch.bincount(index, minlength=count).clamp(min=1)
        means[name] = torch.cat([sums / sizes[:, None], rows.mean(0, keepdim=True)])
    return means
