"""Choosing the words that the network uses, by carrying a logit's gradient down through them."""

from collections.abc import Mapping

import torch
from torch import Tensor

from pyig.effects.choice import Choice, best


@torch.inference_mode(False)
@torch.enable_grad()
def choose_by_effect(
    logits: Tensor, maps: Mapping[str, Tensor], words: Mapping[str, Tensor], target: int, versus: int | None, n: int
) -> dict[str, Choice]:
    """Choose words from the top layer down, from one run that kept its autograd graph.

    `maps` are (B, H, W, C), from the input up, and `words` are (B, H, W). Scores are means over the B inputs.
    """
    upper = logits[:, target] - (logits.mean(1) if versus is None else logits[:, versus])
    seeds = [torch.ones_like(upper)]
    chosen = {}
    for name, lower in reversed(list(maps.items())):
        found = words[name].to(lower.device)
        gradients = [_carry(upper, lower, seed) for seed in seeds]
        effects = torch.zeros(len(seeds), int(found.max()) + 1, dtype=torch.float64)
        for row, gradient in zip(effects, gradients, strict=True):
            row.index_add_(0, found.flatten().cpu(), (gradient * lower.detach()).sum(-1).flatten().cpu().double())
        effects /= len(lower)
        kept = best(effects.sum(0), n)
        chosen[name] = Choice(kept, effects[:, kept].sum(0).tolist(), effects[:, kept])
        total = sum(gradients)
        upper, seeds = lower, [total * (found == word)[..., None] for word in kept]
    return chosen


def _carry(upper: Tensor, lower: Tensor, seed: Tensor) -> Tensor:
    (gradient,) = torch.autograd.grad(upper, lower, seed, retain_graph=True, materialize_grads=True)
    return gradient
