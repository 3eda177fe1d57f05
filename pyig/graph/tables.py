"""Everything that a fitted atlas has gathered from its data, as plain data. Tensors are on the CPU.

K is a layer's number of words, and M the number of classes. A dense layer is a 1 × 1 map whose words are clusters.
"""

from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from pyig.network.geometry import Field, Pair
from pyig.network.look import Look

OUTPUT = "(output)"  # stands for the layer of classes, above the top modelled layer


@dataclass(frozen=True)
class Gallery:
    """The inputs that serve as examples, as the network saw them. `Tables.picture` decodes one."""

    ids: Tensor  # (P,) ascending: each input's place in the data
    predictions: Tensor  # (P,)
    labels: Tensor  # (P,), -1 where unknown
    ends: Tensor  # (P,) where each one's bytes end in `data`
    data: Tensor  # uint8


@dataclass(frozen=True)
class Groups:
    """Groups of inputs: a dense layer's clusters, or its sub-clusters. Only groups with members are listed."""

    keys: Tensor  # (G,) ascending: the cluster, or for a sub-cluster, cluster * K of the next layer + next cluster
    sizes: Tensor  # (G,)
    means: Tensor  # (G, C, h, w) mean inputs, at most 32 pixels a side; `Look.show` draws one
    mixes: Tensor  # (G, M) members by true class, or by predicted class if the data had no labels

    def find(self, key: int) -> int | None:
        """The row of a group, or None if it has no members or fell outside the budget for sub-clusters."""
        row = int(torch.searchsorted(self.keys, key))
        return row if row < len(self.keys) and self.keys[row] == key else None


@dataclass(frozen=True)
class LayerTable:
    """One modelled layer and its words."""

    name: str
    grid: Pair
    field: Field  # in the input
    by_prediction: Tensor  # (K, M) occurrences, by the predicted class of their input
    by_label: Tensor  # (K, M) occurrences, by true class; inputs without a label are left out
    examples: Tensor  # (K, 6, 3) gallery index, row and column, most typical first, from different inputs; then -1
    likelihoods: Tensor  # ascending: the mean log-likelihood of the positions of each of 1,000 random inputs
    clusters: Groups | None  # dense layers only

    @property
    def dense(self) -> bool:
        return self.grid == (1, 1)

    @property
    def n_words(self) -> int:
        return len(self.by_prediction)

    @property
    def frequencies(self) -> Tensor:
        """(K,) each word's share of all positions."""
        return self.by_prediction.sum(1).double() / self.by_prediction.sum()

    @property
    def mixes(self) -> Tensor:
        """(K, M) occurrences by true class, or by predicted class if the data had no labels."""
        return self.by_label if self.by_label.any() else self.by_prediction


@dataclass(frozen=True)
class Link:
    """How the words of one layer lie in the fields of the words of the next one, or of the classes."""

    lower: str
    upper: str  # a layer, or OUTPUT
    field: Field  # of the upper layer, in positions of the lower one
    counts: Tensor  # (K upper, K lower) int64, over all the data
    class_ends: Tensor  # (M,) where each predicted class's entries end in the next two
    class_cells: Tensor  # flat indices into `counts`
    class_values: Tensor
    exact: Tensor  # (M,) False where a class's small counts were thinned, without bias, to keep to the budget
    patches: Tensor  # (K upper, 100, h, w) int16: the lower words around occurrences of each upper word; -1 is none
    subclusters: Groups | None  # where both layers are dense, the output included

    def class_counts(self, target: int) -> Tensor:
        """`counts` over the inputs that were predicted as one class."""
        entries = slice(int(self.class_ends[target - 1]) if target else 0, int(self.class_ends[target]))
        counts = torch.zeros_like(self.counts)
        counts.view(-1)[self.class_cells[entries].long()] = self.class_values[entries].long()
        return counts

    def heat_map(self, upper: int, lower: int) -> Tensor:
        """(h, w) how often `lower` lies at each place in the field of `upper`, or of a lattice in a large one."""
        patches = self.patches[upper]
        return (patches == lower).sum(0) / (patches >= 0).sum(0).clamp(min=1)


@dataclass(frozen=True)
class Tables:
    """`links[i]` joins `layers[i]` to the layer above it, and the last link joins the top layer to the classes."""

    look: Look
    class_names: tuple[str, ...]
    class_sizes: Tensor  # (M,) inputs predicted as each class
    confusions: Tensor  # (n, 3) true class, predicted class, count; right answers too; empty without labels
    members: Tensor  # (M, 64) places in the data of a random sample of each predicted class; then -1
    layers: tuple[LayerTable, ...]  # from the input up
    links: tuple[Link, ...]
    gallery: Gallery

    @property
    def n_inputs(self) -> int:
        return int(self.class_sizes.sum())

    @property
    def accuracy(self) -> float | None:
        """The network's accuracy on the labelled inputs, or None if there were none."""
        label, prediction, count = self.confusions.T
        return float(count[label == prediction].sum() / count.sum()) if len(count) else None

    def picture(self, index: int) -> Image.Image | np.ndarray:
        """One entry of the gallery, as `Look.show` gives it."""
        ends = self.gallery.ends
        return self.look.decode(self.gallery.data[ends[index - 1] if index else 0 : ends[index]].numpy().tobytes())
