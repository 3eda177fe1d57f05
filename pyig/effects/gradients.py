"""Choosing the words that the network uses, by carrying a logit's gradient down through them."""

import warnings
from collections.abc import Mapping

import torch
from torch import Tensor

from pyig.effects.choice import Choice

_LEAST_SHARE = 0.05  # of the effect of a layer's strongest chosen word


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
    chosen = {name: Choice([], [], torch.empty(0, 0)) for name in maps}
    for name, lower in reversed(list(maps.items())):
        gradients = [torch.autograd.grad(upper, lower, seed, retain_graph=True, allow_unused=True)[0] for seed in seeds]
        if gradients[0] is None:
            warnings.warn(
                f"No gradient reaches '{name}' from above, so no word has an effect from there down. The network "
                "detaches it, runs it under inference_mode, or does not use it there. Try rank='likelihood' "
                "(--rank likelihood).",
                stacklevel=1,
            )
            break
        effects = torch.stack([torch.linalg.vecdot(g, lower.detach()) for g in gradients]).cpu().double()
        found = words[name].cpu()
        kept = strongest(effects.sum(0).flatten(1), found.flatten(1), n)
        if not kept:
            break
        edge_effects = torch.stack([_by_word(through_one, found)[kept] for through_one in effects])
        chosen[name] = Choice(kept, edge_effects.sum(0).tolist(), edge_effects)
        total = sum(gradients)
        upper, seeds = lower, [total * (found == word).to(lower.device)[..., None] for word in kept]
    return chosen


@torch.inference_mode(False)
@torch.enable_grad()
def word_effects(
    logits: Tensor, maps: Mapping[str, Tensor], words: Mapping[str, Tensor], target: int
) -> dict[str, Tensor]:
    """Give each word's effect through all the words above it, up to the last word that occurs."""
    lead = (logits[:, target] - logits.mean(1)).sum()
    gradients = torch.autograd.grad(lead, list(maps.values()), retain_graph=True, materialize_grads=True)
    return {
        name: _by_word(torch.linalg.vecdot(gradient, rows.detach()).cpu().double(), words[name].cpu())
        for (name, rows), gradient in zip(maps.items(), gradients, strict=True)
    }


def strongest(effects: Tensor, words: Tensor, n: int) -> list[int]:
    """Choose up to `n` words that do most beyond what as many other positions of the same input would do.

    Both arguments are (B, P). The total effect alone would favour words that merely cover much, and the effect per
    position ones that are rare. The words have a positive effect, the greatest first. A place stays empty rather than
    go to a word whose effect is negligible beside theirs.
    """
    positions = effects.shape[1]
    others = (effects.sum(1, keepdim=True) - effects) / max(positions - 1, 1)
    merit = _by_word(effects - others, words)
    totals = _by_word(effects, words).tolist()
    kept: list[int] = []
    for word in merit.argsort(descending=True, stable=True).tolist():
        if totals[word] > 0 and len(kept) < n:
            kept = sorted([*kept, word], key=totals.__getitem__, reverse=True)
            kept = [other for other in kept if totals[other] >= _LEAST_SHARE * totals[kept[0]]]
    return kept


def _by_word(values: Tensor, words: Tensor) -> Tensor:
    """Sum values over each word's positions, per input."""
    return torch.bincount(words.flatten(), values.flatten()) / len(words)
