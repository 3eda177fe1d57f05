"""Answering a user's question with a fitted atlas: the network runs here, and plain data comes out."""

import operator
from collections.abc import Mapping
from typing import Any, SupportsIndex

from torch import Tensor

from pyig.atlas.fitted import Fitted
from pyig.effects.ablation import Ablation, ablate
from pyig.effects.gradients import choose_by_effect
from pyig.graph import paths
from pyig.graph.assemble import assemble
from pyig.graph.describe import as_picture
from pyig.graph.likelihood import choose_by_likelihood, image_counts
from pyig.graph.parts import Explained, Graph, Path
from pyig.graph.tables import Tables
from pyig.network.names import class_index
from pyig.network.network import Run

Class = str | SupportsIndex

EFFECT_IMAGES = 16  # that a class graph by effect rests on
_BATCH = 8


def class_graph(
    fitted: Fitted, target: Class, versus: Class | None, n: int, rank: str, run: Run | None = None
) -> Graph:
    """Graphs by effect can share one `run`, with gradients, of the class's inputs."""
    tables = fitted.tables
    _check_options(n, rank)
    index, rival = _classes(tables, target, versus)
    _check_predicted(tables, index, rival if rank == "likelihood" else None)
    counts = [link.class_counts(index) for link in tables.links]
    if rank == "likelihood":
        n_images = int(tables.class_sizes[index])
        chosen = choose_by_likelihood(tables, counts, index, rival, n)
    else:
        run = run or fitted.network.run(fitted.class_inputs(index, EFFECT_IMAGES), fitted.layer_names, grad=True)
        n_images = len(run.logits)
        chosen = choose_by_effect(run.logits, run.maps, fitted.words_of(run.maps), index, rival, n)
    top, nodes, edges = assemble(tables, chosen, counts, index, None)
    return _graph(tables, index, rival, rank=rank, n_images=n_images, target=top, nodes=nodes, edges=edges)


def image_graph(
    fitted: Fitted,
    example: Tensor,
    target: Class | None,
    versus: Class | None,
    n: int,
    rank: str,
    run: Run | None = None,
) -> Graph:
    """Graphs can share one `run`, with gradients, of the example."""
    tables = fitted.tables
    _check_options(n, rank)
    run = run or fitted.network.run(example[None], fitted.layer_names, grad=rank == "effect")
    reading = fitted.read_run(run)
    predicted = int(reading.logits[0].argmax())
    index, rival = _classes(tables, predicted if target is None else target, versus)
    counts = image_counts(tables, reading.words, index)
    if rank == "likelihood":
        _check_predicted(tables, index, rival)
        chosen = choose_by_likelihood(tables, counts, index, rival, n)
    else:
        chosen = choose_by_effect(run.logits, run.maps, reading.words, index, rival, n)
    top, nodes, edges = assemble(tables, chosen, counts, index, reading.words)
    image = Explained(
        as_picture(tables, tables.look.picture(example)),
        predicted,
        float(reading.logits[0].softmax(0)[index]),
        int(tables.class_sizes[index]),
        unusualness(tables, reading.log_likelihood),
    )
    return _graph(tables, index, rival, rank=rank, n_images=1, target=top, nodes=nodes, edges=edges, image=image)


def path(fitted: Fitted, example: Tensor, label: Class | None) -> Path:
    tables = fitted.tables
    truth = None if label is None else class_index(label, tables.class_names)
    reading = fitted.read(example[None])
    picture = as_picture(tables, tables.look.picture(example))
    return paths.follow(tables, reading.words, int(reading.logits.argmax()), truth, picture)


def unusualness(tables: Tables, log_likelihoods: Mapping[str, Tensor]) -> dict[str, float]:
    """Give, per layer, the share of the atlas's inputs whose positions are likelier, on average, than one input's."""
    means = {name: float(values.mean()) for name, values in log_likelihoods.items()}
    return {layer.name: float((layer.likelihoods > means[layer.name]).double().mean()) for layer in tables.layers}


def ablation(fitted: Fitted, graph: Graph, inputs: Tensor | None) -> Ablation:
    spatial = [layer.name for layer in fitted.tables.layers if not layer.dense]
    if not spatial:
        raise ValueError("The ablation test moves a mask across a layer's positions, and dense layers have only one.")
    if inputs is None:
        inputs = _unseen_inputs(fitted, graph)
    chosen = {name: [node.word for node in graph.nodes if node.layer == name] for name in spatial}
    layers = ablate(fitted.network, inputs.split(_BATCH), fitted.words_of, chosen, graph.target.word, graph.versus)
    return Ablation(f"{graph.subject}, by {graph.rank}", len(inputs), layers)


def _unseen_inputs(fitted: Fitted, graph: Graph) -> Tensor:
    size = int(fitted.tables.class_sizes[graph.target.word])
    if size <= EFFECT_IMAGES:
        raise ValueError(
            f"The atlas has only {size} images predicted as '{graph.class_name}', and none is left to test on. "
            "Pass other images of the class: graph.ablation(images)."
        )
    return fitted.class_inputs(graph.target.word, EFFECT_IMAGES, skip=EFFECT_IMAGES)


def _graph(tables: Tables, index: int, rival: int | None, **parts: Any) -> Graph:
    names = tables.class_names
    layers = [layer.name for layer in tables.layers]
    versus_name = None if rival is None else names[rival]
    return Graph(class_name=names[index], versus=rival, versus_name=versus_name, layers=layers, **parts)


def _check_options(n: int, rank: str) -> None:
    if rank not in ("effect", "likelihood"):
        raise ValueError(f"rank must be 'effect' or 'likelihood', not {rank!r}.")
    if not isinstance(n, SupportsIndex) or operator.index(n) < 1:
        raise ValueError(f"n is the number of words in a layer, and must be a whole number of 1 or more, not {n!r}.")


def _classes(tables: Tables, target: Class, versus: Class | None) -> tuple[int, int | None]:
    index = class_index(target, tables.class_names)
    rival = None if versus is None else class_index(versus, tables.class_names)
    if rival == index:
        raise ValueError(f"versus is '{tables.class_names[index]}', the graph's own class. Name another class.")
    return index, rival


def _check_predicted(tables: Tables, *classes: int | None) -> None:
    for index in classes:
        if index is not None and not tables.class_sizes[index]:
            sizes, order = tables.class_sizes.sort(descending=True, stable=True)
            have = [f"'{tables.class_names[c]}' ({size})" for c, size in zip(order, sizes, strict=True) if size]
            more = f" and {len(have) - 20} more" if len(have) > 20 else ""
            raise ValueError(
                f"No image in the atlas was predicted as '{tables.class_names[index]}', though an image graph by "
                f"effect can still explain it. The classes with images are {', '.join(have[:20])}{more}."
            )
