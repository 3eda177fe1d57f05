"""A model's layers with their shapes and fields, for users who choose their own."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import nn

from pyig.network.choice import default_layers
from pyig.network.fields import measure
from pyig.network.geometry import Field, Pair
from pyig.network.images import Reader, Transform, takes_grey
from pyig.network.look import find_look
from pyig.network.network import Network, Outline
from pyig.network.trace import trace
from pyig.network.zoo import configured


class LayerInfo(NamedTuple):
    """`field` is in the input, and `default` says whether `pyig.fit` would choose the layer by itself."""

    name: str
    grid: Pair
    units: int
    field: Field
    default: bool


class Listing(list[LayerInfo]):
    """A list that prints as a table."""

    def __repr__(self) -> str:
        return table(self, "default", ["*" if layer.default else "" for layer in self])


def layers(model: nn.Module, example: Any = None, transform: Transform | None = None) -> Listing:
    """List the layers that can be modelled, in the order in which they run.

    `example` is a file, a PIL image or one input without a batch axis. Where the preprocessing is known, from
    `transform` or the model's configuration, it may be left out.
    """
    reader = Reader(transform or configured(model).transform, takes_grey(model))
    if example is None and reader.transform is None:
        raise ValueError("The size of the model's input is unknown. Pass one input as `example`, or a `transform`.")
    with torch.random.fork_rng([]):
        example = reader(Image.radial_gradient("L") if example is None else example)
        traced = trace(model, example)
        found = [call.layer for call in traced.calls]
        chosen = default_layers(model, traced, example)
        network = Network(model, Outline.of(traced, found))
        fields = measure(network, find_look(example[None], traced.axes), list(network.layers))
    return Listing(
        LayerInfo(layer.name, layer.grid, layer.units, field, layer in chosen)
        for layer, field in zip(found, fields, strict=True)
    )


def table(rows: Sequence[LayerInfo], title: str, last: Sequence[str]) -> str:
    """Layers as aligned text, with one more column."""
    cells = [("layer", "grid", "units", "field", title)]
    for row, extra in zip(rows, last, strict=True):
        grid = "dense" if row.grid == (1, 1) else "{} x {}".format(*row.grid)
        field = "{} x {}".format(*row.field.size) if any(row.field.stride) else "all"
        cells.append((row.name, grid, str(row.units), field, extra))
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)
