"""Where a dictionary's words start: k-means on the directions of its rows.

The estimators' own start looks for clusters that lie far apart. In a deep layer the farthest rows are single strong
activations: they took over a third of VGG-16's upper words, and left the rest to hold unlike things.
"""

import torch
from torch import Tensor
from torch.nn import functional

_STEPS = 6
_FEWEST_ROWS, _ROWS_A_WORD = 16_384, 32
_CHUNK = 4096


def centres_by_direction(rows: Tensor, n_words: int, generator: torch.Generator) -> Tensor:
    """Give the (K, D) means of groups of rows that point the same way from the mean row."""
    chosen = torch.randperm(len(rows), generator=generator)[: max(_FEWEST_ROWS, _ROWS_A_WORD * n_words)]
    rows = rows[chosen.to(rows.device)]
    middle = rows.mean(0)
    directions = functional.normalize(rows - middle, dim=1)
    seeds = rows[_distinct_first(rows, generator)[:n_words]]
    axes = functional.normalize(seeds - middle, dim=1)
    for _ in range(_STEPS):
        words = torch.cat([(part @ axes.T).argmax(1) for part in directions.split(_CHUNK)])
        axes = functional.normalize(group_means(directions, words, axes), dim=1)
    return group_means(rows, words, seeds)


def group_means(rows: Tensor, words: Tensor, otherwise: Tensor) -> Tensor:
    """Give each word's mean row, or its row of `otherwise` where it has none."""
    sizes = torch.bincount(words, minlength=len(otherwise))[:, None]
    return torch.where(sizes > 0, torch.zeros_like(otherwise).index_add_(0, words, rows) / sizes, otherwise)


def _distinct_first(rows: Tensor, generator: torch.Generator) -> Tensor:
    """The rows' places, with repeats last: a plain background gives the same row thousands of times."""
    marks, order = (rows * torch.rand(rows.shape[1], generator=generator).to(rows.device)).sum(1).sort(stable=True)
    repeats = torch.zeros_like(order)
    repeats[order[1:]] = (marks[1:] == marks[:-1]).long()
    return repeats.argsort(stable=True)
