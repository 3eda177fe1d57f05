"""How evidence becomes parameters: the M-step of a whole chain, and the re-seeding of lost components."""

from dataclasses import dataclass, replace
from functools import reduce
from operator import add

import numpy as np
import torch
from torch import Tensor

from pyig import ops
from pyig.models.chain import Chain, Evidence

_TRANSITION_COUNT = 0.01  # added to each transition, times the prior's strength
_JUMP = 0.1  # a rectified unit whose deviation changes by more than this share gets no momentum
_LOST = 0.1  # a component with fewer rows than this is re-seeded


@dataclass(frozen=True)
class Rule:
    """It stays fixed through a fit, so that log-likelihood plus log prior never falls."""

    priors: list[ops.Prior]
    strength: float
    update: str
    min_std: float

    def maximize(self, evidence: Evidence, chain: Chain) -> tuple[Chain, Tensor]:
        """Give the new chain and its log prior."""
        layers = self._layers(evidence.layers, chain)
        counts = [pairs + max(_TRANSITION_COUNT * self.strength, 1e-300) for pairs in evidence.pairs]
        transitions = [pairs / pairs.sum(1, keepdim=True) for pairs in counts]
        means, stds = [layer.mean for layer in layers], [layer.std for layer in layers]
        new = Chain(layers[0].log_weight.exp(), transitions, means, stds, chain.rectified)
        return new, self._log_prior(layers, transitions)

    def log_prior(self, chain: Chain, evidence: Evidence) -> Tensor:
        # Without rows, an M-step keeps the parameters and reports their prior.
        nothing = [replace(stats, count=torch.zeros_like(stats.count)) for stats in evidence.layers]
        return self._log_prior(self._layers(nothing, chain), chain.transitions)

    def ahead(self, before: Chain, now: Chain, share: float) -> Chain:
        """Go on from `before` through `now`, by this share of the way between them. No scale more than doubles."""

        def scaled(old: Tensor, new: Tensor) -> Tensor:
            return (new / old).nan_to_num_(1).clamp_(0.5, 2).sub_(1).mul_(share).add_(1).mul_(new)

        chances = map(scaled, [before.weights, *before.transitions], [now.weights, *now.transitions])
        weights, *transitions = (p / p.sum(-1, keepdim=True) for p in chances)
        means, stds = [], []
        for layer, (mean, std, prior) in enumerate(zip(now.means, now.stds, self.priors, strict=True)):
            old_mean, old_std = before.means[layer], before.stds[layer]
            means.append(mean.lerp(old_mean, -share))
            stds.append(scaled(old_std, std).clamp_min_(self._floor(prior)))
            if now.rectified[layer]:
                # One firing moves a rare unit's mean and deviation far, and going on could turn it on for good.
                jumped = (std / old_std).log_().abs_() > _JUMP
                means[-1], stds[-1] = mean.where(jumped, means[-1]), std.where(jumped, stds[-1])
        return Chain(weights, transitions, means, stds, now.rectified)

    def _floor(self, prior: ops.Prior) -> float:
        """Without a prior, a cluster of equal values would have no width at all."""
        return self.min_std or (0.0 if self.strength else 1e-6 * float(prior.variance.min()) ** 0.5)

    def _layers(self, evidence: list[ops.Stats], chain: Chain) -> list[ops.Maximum]:
        return [
            packed.maximize(stats, self.update, ops.Prior(*prior[:2], self.strength), self._floor(prior))
            for packed, stats, prior in zip(chain.packed, evidence, self.priors, strict=True)
        ]

    def _log_prior(self, layers: list[ops.Maximum], transitions: list[Tensor]) -> Tensor:
        terms = [torch.xlogy(_TRANSITION_COUNT * self.strength, t).sum() for t in transitions]
        return reduce(add, [layer.log_prior for layer in layers] + terms)


def reseed(evidence: Evidence, rectified: list[bool], seed: int) -> Evidence | None:
    """Give each component that has lost its rows one half of a heavy, wide one. None if there is nothing to do."""
    if min(float(stats.count.min()) for stats in evidence.layers) >= _LOST:
        return None
    new, changed = evidence * 1.0, False
    for layer, stats in enumerate(new.layers):
        spread = stats.scatter.sum(1) * (stats.count >= 4) * (stats.scatter > 1e-20 * stats.mean**2).any(1)
        lost = (stats.count < _LOST).nonzero()[:, 0][: int(spread.count_nonzero())]
        donors = spread.topk(len(lost)).indices
        changed |= len(lost) > 0
        shift = 0.5 * (stats.scatter[donors] / stats.positives[donors].clamp_min(1e-300)).sqrt()
        if rectified[layer]:
            shift = shift.minimum(0.5 * stats.mean[donors])
        shift *= torch.from_numpy(np.random.default_rng(seed).choice([-1.0, 1.0], shift.shape)).to(shift.device)
        around = [pairs.T for pairs in new.pairs[max(layer - 1, 0) : layer]] + new.pairs[layer : layer + 1]
        for sums in (stats.count, stats.zeros, stats.positives, stats.scatter, *around):
            sums[lost] = sums[donors] = sums[donors] / 2
        stats.mean[lost] = stats.mean[donors] + shift
        stats.mean[donors] -= shift
    return new if changed else None
