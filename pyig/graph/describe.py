"""What the tables say of one word: its examples and its classes."""

import numpy as np
from PIL import Image
from torch import Tensor

from pyig.effects.choice import best
from pyig.graph.parts import Box, ClassMix, Example, Picture
from pyig.graph.tables import LayerTable, Tables

_MIX_LENGTH = 5


def as_picture(tables: Tables, shown: Image.Image | np.ndarray) -> Picture:
    """Turn what `Look.show` gives into plain data."""
    return np.asarray(shown)[0] if tables.look.kind == "vector" else np.asarray(shown)


def class_mix(tables: Tables, counts: Tensor) -> ClassMix:
    """Name the commonest classes in (M,) counts."""
    return tuple((tables.class_names[c], float(counts[c] / counts.sum())) for c in best(counts, _MIX_LENGTH))


def examples(tables: Tables, layer: LayerTable, word: int) -> tuple[Example, ...]:
    """Give a word's examples, the most typical first."""
    height, width = extent = tables.look.extent

    def shares(box: tuple[int, int, int, int]) -> Box:
        return box[0] / width, box[1] / height, box[2] / width, box[3] / height

    return tuple(
        Example(
            as_picture(tables, tables.picture(index)),
            shares(layer.field.box((row, column), extent)),
            shares(layer.field.crop((row, column), layer.grid, extent)),
        )
        for index, row, column in layer.examples[word].tolist()
        if index >= 0
    )
