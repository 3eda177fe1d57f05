"""What an atlas answers with: plain data, paired with its picture. Plotting loads when a picture is first wanted."""

import base64
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path as FilePath
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import torch
from torch import Tensor

from pyig.atlas import explain
from pyig.atlas.fitted import Fitted
from pyig.effects.ablation import Ablation, LayerAblation
from pyig.graph.parts import ClusterMap, Edge, Graph, Node, Path, as_json
from pyig.store import replacing

if TYPE_CHECKING:
    from pyig.render.drawing import Drawing

Data = TypeVar("Data")


class View(ABC, Generic[Data]):
    """`data` holds the numbers. A view saves itself, and shows itself in a notebook."""

    _KINDS: tuple[str, ...] = ("svg", "png", "pdf", "json")

    def __init__(self, data: Data) -> None:
        self.data = data

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the picture or the numbers, as the name's ending says."""
        path = FilePath(path)
        kind = path.suffix.lower()[1:]
        if kind not in self._KINDS:
            raise ValueError(f"Cannot tell what to write to {path}. End the name in .{', .'.join(self._KINDS)}.")
        with replacing(path) as scratch:
            numbers = kind == "json"
            scratch.write_bytes(json.dumps(as_json(self.data)).encode() if numbers else self._file(kind, path))

    @abstractmethod
    def _file(self, kind: str, path: FilePath) -> bytes: ...

    def _repr_html_(self) -> str:
        svg = base64.b64encode(self._file("svg", FilePath())).decode()
        return f'<img style="max-width: 100%" src="data:image/svg+xml;base64,{svg}">'


class _Drawn(View[Data]):
    _KINDS = (*View._KINDS, "dot")

    @cached_property
    def drawing(self) -> "Drawing":
        """The figure. Changes to its `dot`, a `graphviz.Digraph`, show in what is saved afterwards."""
        return self._draw()

    @abstractmethod
    def _draw(self) -> "Drawing": ...

    def _file(self, kind: str, path: FilePath) -> bytes:
        if kind == "dot":
            return self.drawing.export(path.with_name(f"{path.stem}-pictures"))
        return self.drawing.render(kind)


class GraphView(_Drawn[Graph]):
    """An inference graph."""

    def __init__(self, data: Graph, fitted: Fitted, example: Tensor | None, whole_images: bool) -> None:
        super().__init__(data)
        self._fitted, self._example, self._whole_images = fitted, example, whole_images

    @property
    def nodes(self) -> list[Node]:
        """The words, from the top layer down and the best first."""
        return self.data.nodes

    @property
    def edges(self) -> list[Edge]:
        """The links from each word to the words above it, or to the class."""
        return self.data.edges

    @property
    def n_images(self) -> int:
        """How many images the choice of words rests on."""
        return self.data.n_images

    def ablation(self, images: Iterable[Any] | None = None) -> "AblationView":
        """Test the graph: zero its words, a layer at a time, and compare the logit's drop with a control's.

        By default an image graph is tested on its image, and a class graph on 16 images that an effect does not use.
        """
        if images is None:
            inputs = None if self._example is None else self._example[None]
        else:
            several = isinstance(images, Iterable) and not isinstance(images, str)
            listed = [self._fitted.input(image) for image in images] if several else []
            if not listed:
                raise ValueError("images must be a list of files, pictures or inputs, or a batch, and not be empty.")
            inputs = torch.stack(listed)
        return AblationView(explain.ablation(self._fitted, self.data, inputs))

    def _draw(self) -> "Drawing":
        from pyig.render.graphs import draw_graphs

        return draw_graphs([self.data], self._whole_images)

    def __repr__(self) -> str:
        graph = self.data
        lines = [f"Graph of {graph.subject}, by {graph.rank}; images: {graph.n_images}"]
        for layer in reversed(graph.layers):
            words = ", ".join(f"word {node.word} ({node.score:.3g})" for node in self.nodes if node.layer == layer)
            lines.append(f"  {layer}: {words or 'none'}")
        return "\n".join(lines)


class MistakeView(_Drawn[dict[str, Graph]]):
    """One image's graphs for its `predicted` and its `true` class, side by side."""

    def __init__(self, predicted: GraphView, true: GraphView, whole_images: bool) -> None:
        super().__init__({"predicted": predicted.data, "true": true.data})
        self.predicted, self.true, self._whole_images = predicted, true, whole_images

    def _draw(self) -> "Drawing":
        from pyig.render.graphs import draw_graphs

        return draw_graphs(list(self.data.values()), self._whole_images)

    def __repr__(self) -> str:
        return f"{self.predicted}\n{self.true}"


class PathView(_Drawn[Path]):
    """An example's path through the dense layers."""

    @property
    def states(self) -> list[int]:
        """Its cluster in each of them, from the input up."""
        return self.data.states

    @property
    def flawed_layer(self) -> str | None:
        """The layer, or "input", that the flawed decision leaves. None if the example is right or has no label."""
        return self.data.flawed_layer

    def _draw(self) -> "Drawing":
        from pyig.render.paths import draw_path

        return draw_path(self.data)

    def __repr__(self) -> str:
        return self.data.sentence


class ClusterMapView(_Drawn[ClusterMap]):
    """All the clusters of the dense layers, and their main transitions."""

    def _draw(self) -> "Drawing":
        from pyig.render.paths import draw_cluster_map

        return draw_cluster_map(self.data)

    def __repr__(self) -> str:
        return "Map of clusters: " + ", ".join(f"{len(found)} in {name}" for name, found in self.data.clusters.items())


class AblationView(View[Ablation]):
    """The ablation test of a graph."""

    @property
    def layers(self) -> list[LayerAblation]:
        """Each layer's `.drop`, `.control` and `.masked`, from the input up."""
        return self.data.layers

    def _file(self, kind: str, path: FilePath) -> bytes:
        from pyig.render.plots import plot_ablation

        return plot_ablation(self.data, kind)

    def __repr__(self) -> str:
        width = max(len(row.layer) for row in self.layers)
        rows = [f"{r.layer:{width}} {r.drop:7.2f} {r.control:8.2f} {r.masked:7.1%}" for r in self.layers]
        heading = f"Drop of the logit of {self.data.title}; images: {self.data.n_images}"
        return "\n".join([heading, f"{'':{width}}    drop  control  masked", *rows])
