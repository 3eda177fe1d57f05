"""What either rank makes of one layer."""

from typing import NamedTuple

from torch import Tensor


class Choice(NamedTuple):
    """A layer's chosen words, the best first."""

    words: list[int]
    scores: list[float]
    edge_effects: Tensor | None  # (chosen words above, these words), in logits; None in a ranking by likelihood


def best(scores: Tensor, n: int) -> list[int]:
    """Give at most `n` words with a positive score, the best first. Ties go to the lower word."""
    values, words = scores.sort(descending=True, stable=True)
    return words[:n][values[:n] > 0].tolist()
