"""Paths through the dense layers: clusters, decision junctions, and the flawed decision."""

from collections.abc import Mapping, Sequence
from itertools import takewhile

import torch
from torch import Tensor

from pyig.effects.choice import best
from pyig.graph import describe
from pyig.graph.parts import INPUT, Branch, ClassMix, Cluster, ClusterMap, Junction, Path, Picture, Transition
from pyig.graph.tables import Groups, LayerTable, Link, Tables

_SHOWN = 4  # clusters or branches in a column, and members of a cluster
_LEAST_BRANCH = 0.01
_LEAST_TRANSITION = 0.1


def dense_layers(tables: Tables) -> list[tuple[LayerTable, Link]]:
    """Give the dense layers that lead up to the output, each with its link to the next."""
    pairs = list(zip(tables.layers, tables.links, strict=True))
    dense = list(takewhile(lambda pair: pair[0].dense, reversed(pairs)))[::-1]
    if not dense:
        raise ValueError(
            "Paths run through the dense layers under the output, and this atlas models none. "
            "Name some in pyig.fit(layers=...) or --layers, or use image_graph and class_graph."
        )
    return dense


def flawed_step(dominant: Sequence[int | None], label: int) -> int:
    """Count the layers up to the last whose cluster is dominated by the true class: the flawed decision leaves it."""
    return max((step for step, found in enumerate(dominant, 1) if found == label), default=0)


def follow(tables: Tables, words: Mapping[str, Tensor], predicted: int, label: int | None, picture: Picture) -> Path:
    """Describe the path of one example, from its state in each dense layer."""
    dense = dense_layers(tables)
    layers = [layer.name for layer, _ in dense]
    states = [int(words[name]) for name in layers]
    ahead = [*states[1:], predicted]

    # Nothing leads into the first layer, so its neighbours are the main clusters of the classes in question.
    mixes = dense[0][0].mixes
    classes = [predicted] if label in (None, predicted) else [label, predicted]
    ranked = [best(mixes[:, c], _SHOWN) for c in classes]
    shown = _with(states[0], [row[place] for place in range(_SHOWN) for row in ranked if place < len(row)])
    junctions = []
    for (layer, link), state, following in zip(dense, states, ahead, strict=True):
        onward = _onward(link)[state]
        clusters = [_cluster(tables, layer, other) for other in shown]
        shown = _with(following, best(onward * (onward >= _LEAST_BRANCH), _SHOWN))
        keys = [state * len(link.counts) + to for to in shown]
        branches = [
            Branch(to, float(onward[to]), *_group(tables, link.subclusters, key))
            for to, key in zip(shown, keys, strict=True)
        ]
        junctions.append(Junction(state, clusters, branches))

    flawed = None
    if label is not None and label != predicted:
        dominant = [_dominant(layer, state) for (layer, _), state in zip(dense, states, strict=True)]
        flawed = flawed_step(dominant, label)
    sentence = _sentence(tables, layers, junctions, predicted, label, flawed)
    names = {index: tables.class_names[index] for index in shown}
    left = None if flawed is None else [INPUT, *layers][flawed]
    return Path(layers, states, predicted, label, left, flawed, sentence, junctions, names, picture)


def cluster_map(tables: Tables) -> ClusterMap:
    """List all clusters and their main transitions, in an order in which few of these cross."""
    clusters: dict[str, list[Cluster]] = {}
    transitions = []
    above = classes = tables.class_sizes.nonzero()[:, 0].tolist()
    for layer, link in reversed(dense_layers(tables)):
        onward = _onward(link)
        # A cluster lies by the one that most of its members go to, on the side where the others go.
        pull = onward[:, above]
        places = pull.argmax(1) + pull @ torch.arange(len(above), dtype=pull.dtype) / len(above)
        above = sorted(link.counts.sum(0).nonzero()[:, 0].tolist(), key=places.tolist().__getitem__)
        clusters = {layer.name: [_cluster(tables, layer, state) for state in above], **clusters}
        transitions += [
            Transition(layer.name, state, to, float(onward[state, to]), int(link.counts[to, state]) / tables.n_inputs)
            for state, to in (onward >= _LEAST_TRANSITION).nonzero().tolist()
        ]
    return ClusterMap(clusters, transitions, {c: tables.class_names[c] for c in classes}, _LEAST_TRANSITION)


def _onward(link: Link) -> Tensor:
    """Give (K lower, K upper) shares of each cluster's members that go on to each next one."""
    counts = link.counts.T.double()
    return counts / counts.sum(1, keepdim=True).clamp(min=1)


def _with(own: int, others: Sequence[int]) -> list[int]:
    """Give the first few of `others`, with `own` among them."""
    shown = list(dict.fromkeys(others))[:_SHOWN]
    return shown if own in shown else [*shown[: _SHOWN - 1], own]


def _dominant(layer: LayerTable, state: int) -> int | None:
    return next(iter(best(layer.mixes[state], 1)), None)


def _group(tables: Tables, groups: Groups | None, key: int) -> tuple[ClassMix, Picture | None]:
    if groups is None or (row := groups.find(key)) is None:
        return (), None
    return describe.class_mix(tables, groups.mixes[row]), describe.as_picture(
        tables, tables.look.show(groups.means[row])
    )


def _cluster(tables: Tables, layer: LayerTable, state: int) -> Cluster:
    members = tuple(example.picture for example in describe.examples(tables, layer, state)[:_SHOWN])
    mix = describe.class_mix(tables, layer.mixes[state])
    mean = _group(tables, layer.clusters, state)[1]
    return Cluster(layer.name, state, float(layer.frequencies[state]), mix, mean, members)


def _sentence(
    tables: Tables, layers: list[str], junctions: list[Junction], predicted: int, label: int | None, flawed: int | None
) -> str:
    answer = f"“{tables.class_names[predicted]}”"
    if label is None:
        return f"The network takes this example for {answer}."
    if flawed is None:
        return f"The network rightly takes this example for {answer}."
    truth = f"“{tables.class_names[label]}”"

    def cluster(depth: int) -> str:
        junction = junctions[depth]
        own = next(found for found in junction.clusters if found.state == junction.state)
        makeup = f"{own.classes[0][1]:.0%} “{own.classes[0][0]}”" if own.classes else own.lack
        return f"cluster #{junction.state} of {layers[depth]} ({makeup})"

    opening = f"This {truth} is taken for {answer}, and the flawed decision is"
    if flawed == 0:
        return f"{opening} the very first: it enters {cluster(0)}, and meets no cluster led by {truth}."
    depth = flawed - 1
    if depth == len(layers) - 1:
        return f"{opening} the very last: it is still in {cluster(depth)} when the output chooses {answer}."
    return f"{opening} made in {layers[depth]}: it goes from {cluster(depth)} to {cluster(depth + 1)}."
