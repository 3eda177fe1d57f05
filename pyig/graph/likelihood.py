"""The authors' rule: the words that occur in the fields of the words above more than they do anywhere."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from pyig import ops
from pyig.effects.choice import Choice, best
from pyig.graph.tables import OUTPUT, Tables


def log_ratios(counts: Tensor, uppers: Sequence[int]) -> Tensor:
    """Give log2(P(t | s) / P(t)) for some upper words s and every lower word t, from the counts over all the data."""
    overall = (counts.sum(0).double() + 1) / (counts.sum() + counts.shape[1])
    rows = counts[list(uppers)].double()
    return ((rows + overall) / (rows.sum(1, keepdim=True) + 1) / overall).log2()


def image_counts(tables: Tables, words: Mapping[str, Tensor], target: int) -> list[Tensor]:
    """Count each link in one image, whose words are (1, H, W), with `target` taken to be its class."""
    maps = {name: found.cpu() for name, found in words.items()} | {OUTPUT: torch.full((1, 1, 1), target)}
    counts = []
    for link in tables.links:
        (n_upper, n_lower), field = link.counts.shape, link.field
        pair = maps[link.upper], maps[link.lower]
        counts.append(ops.cooccurrence(*pair, n_upper, n_lower, field.size, field.stride, field.offset))
    return counts


def choose_by_likelihood(
    tables: Tables, counts: Sequence[Tensor], target: int, versus: int | None, n: int
) -> dict[str, Choice]:
    """Choose words from the top layer down. `counts` are each link's, over the images that the graph explains."""
    chosen = {}
    uppers = [target]
    for link, seen in zip(reversed(tables.links), reversed(counts), strict=True):
        ratios = log_ratios(link.counts, uppers)
        if versus is not None and link.upper == OUTPUT:
            ratios = ratios - log_ratios(link.counts, [versus])
        scores = (seen[uppers] * ratios).sum(0)
        uppers = best(scores, n)
        chosen[link.lower] = Choice(uppers, scores[uppers].tolist(), None)
    return chosen
