"""Graphs and paths as plain data: all that a picture of one needs."""

from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, NamedTuple

import numpy as np

INPUT = "input"  # stands for what lies below the first layer of a path

Box = tuple[float, float, float, float]  # left, top, right, bottom, as shares of a picture's width and height
ClassMix = tuple[tuple[str, float], ...]  # names with their shares, the commonest first

# A picture is (H, W, 3) uint8 for an image, (C, T) float for a signal, and (D,) float for a vector of features.
Picture = np.ndarray

_PIXELS = {"pixels": True}  # marks a field that is for drawing alone, and stays out of JSON


class Example(NamedTuple):
    """One occurrence of a word: its input, its receptive field there, and the part that is shown as its crop."""

    picture: Picture
    field: Box
    crop: Box


@dataclass(frozen=True, eq=False)
class Node:
    """A word. `score` ranked it: its effect in logits, or its likelihood score in bits."""

    layer: str
    word: int
    score: float
    frequency: float  # its share of the layer's positions, over all the data
    classes: ClassMix = field(repr=False)
    examples: tuple[Example, ...] = field(repr=False, metadata=_PIXELS)
    occurrences: np.ndarray | None = field(default=None, repr=False)  # (H, W) bool, in an image graph


@dataclass(frozen=True, eq=False)
class Edge:
    """The lower word's part in the upper one, which may be the class."""

    lower: Node
    upper: Node
    share: float  # of the positions in the upper word's fields
    log_ratio: float  # log2 of how much likelier the lower word is there than anywhere
    effect: float | None  # in logits, in a graph by effect
    heat: np.ndarray = field(repr=False)  # how often the lower word lies at each position of the field


@dataclass(frozen=True, eq=False)
class Graph:
    """The words that lead to a class, in one image or in `n_images` images that were predicted as it."""

    target: Node  # the class
    class_name: str
    versus: int | None
    versus_name: str | None
    rank: str
    n_images: int
    layers: list[str]  # from the input up
    nodes: list[Node] = field(repr=False)  # from the top layer down, and the best first
    edges: list[Edge] = field(repr=False)
    image: "Explained | None" = None

    @property
    def subject(self) -> str:
        """The class, and its rival if it has one."""
        return self.class_name + ("" if self.versus_name is None else f" rather than {self.versus_name}")


@dataclass(frozen=True, eq=False)
class Explained:
    """The one input of an image graph."""

    picture: Picture = field(repr=False, metadata=_PIXELS)
    predicted: int
    probability: float  # of the graph's class
    n_class_images: int  # the atlas's images that were predicted as the graph's class
    unusualness: dict[str, float]  # per layer, the share of the atlas's images that are likelier


@dataclass(frozen=True, eq=False)
class Cluster:
    """A state of a dense layer, with what its members have in common."""

    layer: str
    state: int
    share: float  # of the data
    classes: ClassMix  # the true ones, where the data had labels
    mean: Picture | None = field(repr=False, metadata=_PIXELS)
    members: tuple[Picture, ...] = field(repr=False, metadata=_PIXELS)

    @property
    def lack(self) -> str:
        """What to say in place of `classes`, where there are none."""
        return "no labels" if self.share else "no members"


@dataclass(frozen=True, eq=False)
class Branch:
    """A sub-cluster: the members of a cluster that go on to one cluster of the next layer, or to one class."""

    to: int
    probability: float
    classes: ClassMix
    mean: Picture | None = field(repr=False, metadata=_PIXELS)


@dataclass(frozen=True, eq=False)
class Junction:
    """One layer of a path. The example's cluster stands among its neighbours, and opens into its main branches."""

    state: int
    clusters: list[Cluster]  # in the order of the branches that lead to them
    branches: list[Branch]


@dataclass(frozen=True, eq=False)
class Path:
    """An example's way through the dense layers. `flawed_layer` is None if it is right or has no label."""

    layers: list[str]
    states: list[int]
    predicted: int
    label: int | None
    flawed_layer: str | None
    flawed_step: int | None  # 0 leaves the input, 1 the first layer, and so on; a layer too may be named "input"
    sentence: str
    junctions: list[Junction] = field(repr=False)
    class_names: dict[int, str] = field(repr=False)  # of the classes that the last junction leads to
    picture: Picture = field(repr=False, metadata=_PIXELS)


class Transition(NamedTuple):
    """A step from a cluster to one of the next layer, or from the last layer to a predicted class."""

    layer: str
    state: int
    to: int
    probability: float
    share: float  # of the data


@dataclass(frozen=True, eq=False)
class ClusterMap:
    """All the clusters of the dense layers that have members, ordered by class, and the main transitions."""

    clusters: dict[str, list[Cluster]] = field(repr=False)
    transitions: list[Transition] = field(repr=False)
    class_names: dict[int, str]
    least_probability: float  # of the transitions that are listed


def as_json(value: Any) -> Any:
    """Give the numbers and names in any of these, as JSON values. An edge names its nodes by layer and word."""
    if is_dataclass(value):
        parts = {f.name: as_json(getattr(value, f.name)) for f in fields(value) if "pixels" not in f.metadata}
        if isinstance(value, Edge):
            parts |= {end: {key: parts[end][key] for key in ("layer", "word")} for end in ("lower", "upper")}
        return parts
    if isinstance(value, Transition):
        return value._asdict()
    if isinstance(value, dict):
        return {key: as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray) else value
