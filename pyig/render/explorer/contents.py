"""What an explorer shows, as plain data."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from torch import Tensor

from pyig.graph.parts import Graph, Path, Picture
from pyig.graph.tables import Tables


class Neighbour(NamedTuple):
    """A word of the next layer up or down, or a class, with the numbers of the edge to it over all the data."""

    word: int
    share: float
    log_ratio: float


class Neighbours(NamedTuple):
    """For each upper word of one link its strongest lower ones, and the reverse."""

    below: list[list[Neighbour]]
    above: list[list[Neighbour]]


@dataclass(frozen=True)
class ClassGraphs:
    """A class's graphs, by rank and then by size."""

    graphs: dict[str, dict[int, Graph]]
    effects: dict[str, Tensor]  # per layer, each word's effect on the class; empty without graphs by effect


@dataclass(frozen=True)
class Case:
    """A mistake. Within the budget it has graphs for "predicted", "true" and "versus"."""

    name: str
    label: int
    prediction: int
    confidence: float
    picture: Picture | None = None
    graphs: dict[str, Graph] = field(default_factory=dict)
    words: dict[str, np.ndarray] = field(default_factory=dict)  # per layer, (H, W)
    leads: dict[str, Tensor] = field(default_factory=dict)  # each word's effect on the predicted less the true logit
    path: Path | None = None


@dataclass(frozen=True)
class Contents:
    tables: Tables  # with distinct class names
    headline: str
    warnings: list[str]
    budget: list[str]  # sentences that say what was computed, and what was left out
    sizes: tuple[int, ...]  # of graphs, in words a layer
    usual_size: int  # which every graph comes in
    classes: dict[int, ClassGraphs]  # the best covered first
    neighbours: list[Neighbours]  # one for each link
    mistakes: list[Case] | None  # the most confident first; None without data
    confusions: list[tuple[int, int, int]]  # true class, predicted class and count, the commonest first
