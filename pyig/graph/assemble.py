"""From chosen words to a graph's nodes and edges."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from pyig.effects.choice import Choice
from pyig.graph import describe
from pyig.graph.likelihood import log_ratios
from pyig.graph.parts import Edge, Node
from pyig.graph.tables import OUTPUT, Tables

_LEAST_EFFECT = 0.1  # of the strongest edge that leaves the same word


def assemble(
    tables: Tables,
    chosen: Mapping[str, Choice],
    counts: Sequence[Tensor],
    target: int,
    words: Mapping[str, Tensor] | None,
) -> tuple[Node, list[Node], list[Edge]]:
    """Give the class, the words and the edges. `counts` are over the explained images; `words` are the one image's."""
    top = Node(OUTPUT, target, 0.0, float(tables.class_sizes[target] / tables.n_inputs), (), ())
    nodes: list[Node] = []
    edges = []
    uppers = [top]
    for layer, link, seen in reversed(list(zip(tables.layers, tables.links, counts, strict=True))):
        choice = chosen[layer.name]
        lowers = [
            Node(
                layer.name,
                word,
                score,
                float(layer.frequencies[word]),
                describe.class_mix(tables, layer.mixes[word]),
                describe.examples(tables, layer, word),
                None if words is None else (words[layer.name][0] == word).cpu().numpy(),
            )
            for word, score in zip(choice.words, choice.scores, strict=True)
        ]
        ratios = log_ratios(link.counts, [upper.word for upper in uppers])
        for row, upper in enumerate(uppers):
            for column, lower in enumerate(lowers):
                ratio, effect = float(ratios[row, lower.word]), None
                if choice.edge_effects is None:
                    kept = ratio > 0
                else:
                    effect = float(choice.edge_effects[row, column])
                    kept = effect >= _LEAST_EFFECT * float(choice.edge_effects[:, column].max())
                if kept:
                    share = int(seen[upper.word, lower.word]) / max(int(seen[upper.word].sum()), 1)
                    edges.append(
                        Edge(lower, upper, share, ratio, effect, link.heat_map(upper.word, lower.word).numpy())
                    )
        nodes += lowers
        uppers = lowers
    return top, nodes, edges
