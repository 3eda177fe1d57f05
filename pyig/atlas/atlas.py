"""The object that users hold."""

import os
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from pyig.atlas import explain, storage
from pyig.atlas.explain import Class
from pyig.atlas.fitted import Fitted
from pyig.atlas.mistakes import Mistake, mistakes
from pyig.atlas.report import Report, report
from pyig.atlas.summary import summary
from pyig.atlas.views import ClusterMapView, GraphView, MistakeView, PathView
from pyig.graph.paths import cluster_map
from pyig.network.geometry import Field


class Atlas:
    """A network's words and clusters, and how they follow one another. `pyig.fit` and `pyig.load` make one.

    A class is given by its name or index. An image is a file, a PIL image, or one input without a batch axis.
    `dictionaries` holds each spatial layer's mixture by name, and `hmm` is the LayerHMM of the dense layers, or None.
    """

    def __init__(self, fitted: Fitted) -> None:
        self.fitted = fitted
        self.dictionaries = fitted.vocabulary.dictionaries
        self.hmm = fitted.vocabulary.hmm

    @property
    def layers(self) -> list[str]:
        """The names of the modelled layers, from the input up."""
        return list(self.fitted.layer_names)

    @property
    def class_names(self) -> list[str]:
        """The names of the network's classes, in the order of its outputs."""
        return list(self.fitted.tables.class_names)

    def class_graph(
        self, target: Class, n: int = 3, rank: str = "effect", versus: Class | None = None, whole_images: bool = False
    ) -> GraphView:
        """Explain the images that were predicted as a class, with at most `n` words a layer.

        `rank` is "effect", for the words that the network uses, or "likelihood", for those that occur together, which
        needs neither model nor images. `versus` asks why this class and not that one. `whole_images` shows examples
        whole, with the receptive field outlined, in place of crops.
        """
        return GraphView(explain.class_graph(self.fitted, target, versus, n, rank), self.fitted, None, whole_images)

    def image_graph(
        self,
        image: Any,
        target: Class | None = None,
        versus: Class | None = None,
        n: int = 3,
        rank: str = "effect",
        whole_images: bool = False,
    ) -> GraphView:
        """Explain one image's predicted class, or `target`. The rest is as in `class_graph`."""
        example = self.fitted.input(image)
        graph = explain.image_graph(self.fitted, example, target, versus, n, rank)
        return GraphView(graph, self.fitted, example, whole_images)

    def mistake_graphs(
        self, image: Any, label: Class, n: int = 3, rank: str = "effect", whole_images: bool = False
    ) -> MistakeView:
        """Set a misclassified image's graphs for its predicted and its true class side by side."""
        example = self.fitted.input(image)
        predicted, true = (self.image_graph(example, target, None, n, rank, whole_images) for target in (None, label))
        if predicted.data.target.word == true.data.target.word:
            raise ValueError(f"The network rightly takes this image for '{true.data.class_name}'. Use image_graph.")
        return MistakeView(predicted, true, whole_images)

    def path(self, example: Any, label: Class | None = None) -> PathView:
        """Follow one example through the dense layers. Given its true class, find the flawed decision, if any."""
        return PathView(explain.path(self.fitted, self.fitted.input(example), label))

    def cluster_map(self) -> ClusterMapView:
        """Map all the clusters of the dense layers, and the main transitions between them."""
        return ClusterMapView(cluster_map(self.fitted.tables))

    def unusualness(self, image: Any) -> dict[str, float]:
        """Give, per layer, the share of the atlas's images that are likelier than this one: near 1 is unusual."""
        reading = self.fitted.read(self.fitted.input(image)[None])
        return explain.unusualness(self.fitted.tables, reading.log_likelihood)

    def mistakes(self, data: Any) -> list[Mistake]:
        """List what the network gets wrong in labelled data, the most confident first."""
        return mistakes(self.fitted, data)

    def words(self, inputs: Any) -> dict[str, Tensor]:
        """Give each layer's words for a batch: (B, H, W), or (B,) for a dense layer."""
        return self.fitted.words(inputs)

    def receptive_field(self, layer: str, within: str | None = None) -> Field:
        """Give what a position of `layer` sees of the input, or of the lower layer `within`."""
        return self.fitted.receptive_field(layer, within)

    def counts(self, upper_layer: str) -> Tensor:
        """Count how often each word of the layer below lies in the field of each word of this one, or of "output"."""
        return self.fitted.counts(upper_layer)

    def report(self, path: str | os.PathLike[str], data: Any = None, classes: Iterable[Class] | None = None) -> Report:
        """Write the explorer, one HTML file, with the mistakes on labelled `data`. The result shows it in a notebook.

        `classes` get graphs by effect, and their mistakes are explained first. By default they are the 16 largest.
        """
        return report(self.fitted, path, data, classes)

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write the atlas to one file, for `pyig.load`."""
        storage.save(self.fitted, path, overwrite)

    def __repr__(self) -> str:
        return summary(self.fitted)
