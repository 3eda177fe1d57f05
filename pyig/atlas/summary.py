"""An atlas in a few lines of text."""

import math

import torch

from pyig.atlas.fitted import Fitted
from pyig.atlas.passes import skipped_note
from pyig.graph.tables import Tables
from pyig.network.listing import LayerInfo, table


def accuracy_note(tables: Tables) -> str | None:
    """Says so if the network does little better than it would with its answers dealt out at random."""
    if tables.accuracy is None:
        return None
    label, prediction, count = tables.confusions.T
    total = int(count.sum())
    shares = [side.bincount(count.double(), len(tables.class_names)) / total for side in (label, prediction)]
    # With one true class, the network's own shares say nothing.
    chance = max(float(shares[0] @ shares[1]) if len(label.unique()) > 1 else 0, 1 / len(tables.class_names))
    margin = max(0.05, min(3 * math.sqrt(chance * (1 - chance) / total), (1 - chance) / 2))
    if tables.accuracy > chance + margin:
        return None
    return (
        f"The network's accuracy on this data is {tables.accuracy:.1%}, near chance ({chance:.1%}) or below it. "
        "Check the weights, the preprocessing and the order of the class names."
    )


def headline(tables: Tables) -> str:
    """How many inputs the atlas rests on, and how many of them the network gets right."""
    text = f"{tables.n_inputs:,} inputs, predicted as {int(tables.class_sizes.count_nonzero()):,} of "
    text += f"{len(tables.class_names):,} classes"
    if tables.accuracy is None:
        return f"{text}, without labels"
    return f"{text}; accuracy {tables.accuracy:.1%} on the {int(tables.confusions[:, 2].sum()):,} with labels"


def notes(fitted: Fitted, most_files: int = 20) -> list[str]:
    """What the user should know about a fit."""
    origin = fitted.subject.origin
    return [*origin.notes, *filter(None, (accuracy_note(fitted.tables), skipped_note(origin.skipped, most_files)))]


def summary(fitted: Fitted, most_files: int = 20) -> str:
    tables, units = fitted.tables, {layer.name: layer.units for layer in fitted.subject.origin.outline.layers}
    layers = [LayerInfo(layer.name, layer.grid, units[layer.name], layer.field, True) for layer in tables.layers]
    lines = [f"Atlas of {headline(tables)}", table(layers, "words", [str(layer.n_words) for layer in tables.layers])]
    if thinned := torch.stack([~link.exact for link in tables.links]).any(0).sum():
        lines.append(
            f"The small counts of {int(thinned):,} classes are estimates, to keep the atlas within its budget."
        )
    return "\n".join([*lines, *notes(fitted, most_files)])
