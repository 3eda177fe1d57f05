"""The ablation test as a bar chart."""

import io
import textwrap

import numpy as np
from matplotlib.figure import Figure

from pyig.effects.ablation import Ablation, margin
from pyig.render.labels import BLUE, INK, RULE, counted, percent, printable


def plot_ablation(ablation: Ablation, kind: str) -> bytes:
    """Give an "svg", "png" or "pdf" file of each layer's drop beside its control."""
    layers = ablation.layers
    figure = Figure(figsize=(7, 1.6 + 0.55 * len(layers)), layout="constrained")
    axes = figure.subplots()
    rows = np.arange(len(layers))
    bars = (
        (0.19, BLUE, "the graph's words", [(row.drop, margin(row.drops)) for row in layers]),
        (-0.19, RULE, "control: the same mask, moved", [(row.control, margin(row.controls)) for row in layers]),
    )
    for shift, colour, label, values in bars:
        means, margins = np.array(values, float).T
        axes.barh(rows + shift, means, 0.36, color=colour, label=label)
        axes.errorbar(means, rows + shift, xerr=margins, fmt="none", ecolor=INK, elinewidth=1, capsize=2)
    axes.axvline(0, color=INK, linewidth=0.8)
    axes.set_yticks(rows, [f"{printable(row.layer)}\n{percent(row.masked)} masked" for row in layers], parse_math=False)
    axes.set_xlabel("drop in logits" + (", with 95% intervals" if ablation.n_images > 1 else ""))
    title = f"{printable(ablation.title)}, on {counted(ablation.n_images, 'image')}"
    figure.suptitle(textwrap.fill(title, 60), parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    file = io.BytesIO()
    figure.savefig(file, format=kind, dpi=200)
    return file.getvalue()
