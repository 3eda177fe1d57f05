"""How evidence becomes parameters: the M-step of a whole chain, momentum, and the re-seeding of lost components."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import repeat
from operator import add

import numpy as np
import torch
from torch import Tensor

from pyig import ops
from pyig.models.chain import Chain, Evidence
from pyig.ops.fitting import extrapolate

_TRANSITION_COUNT = 0.01  # added to each transition, times the prior's strength
_LOST = 0.1  # a component with fewer rows than this is re-seeded

Layer = tuple[Tensor, Tensor, Tensor]  # means, deviations and their log prior


@dataclass(frozen=True)
class Rule:
    """It stays fixed through a fit, so that log-likelihood plus log prior never falls."""

    priors: list[ops.Prior]
    strength: float
    update: str
    min_std: float

    def maximize(self, evidence: Evidence, chain: Chain) -> tuple[Chain, Tensor]:
        """Give the new chain and its log prior."""
        layers = [
            packed.maximize(stats, self.update, prior, self._floor(prior))
            for packed, stats, prior in zip(chain.packed, evidence.layers, self._weighed, strict=True)
        ]
        counts = [pairs + max(_TRANSITION_COUNT * self.strength, 1e-300) for pairs in evidence.pairs]
        transitions = [pairs / pairs.sum(1, keepdim=True) for pairs in counts]
        return self._chain(layers[0].log_weight.exp(), transitions, [layer[1:] for layer in layers], chain.rectified)

    def ahead(self, before: Chain, now: Chain, share: float) -> tuple[Chain, Tensor]:
        """Go on from `before` through `now`, by this share of the way between them. No scale more than doubles."""

        def further(old: Tensor, new: Tensor) -> Tensor:
            chances = new.lerp((new / old).nan_to_num_(1).clamp_(0.5, 2).mul_(new), share)
            return chances.div_(chances.sum(-1, keepdim=True))

        weights, *transitions = map(further, [before.weights, *before.transitions], [now.weights, *now.transitions])
        layers = self._extrapolated(before, now, share, map(self._floor, self.priors))
        return self._chain(weights, transitions, layers, now.rectified)

    def log_prior(self, chain: Chain) -> Tensor:
        layers = self._extrapolated(chain, chain, 0.0, repeat(0.0))
        return self._chain(chain.weights, chain.transitions, layers, chain.rectified)[1]

    @cached_property
    def _weighed(self) -> list[ops.Prior]:
        return [prior._replace(strength=self.strength) for prior in self.priors]

    def _floor(self, prior: ops.Prior) -> float:
        """Without a prior, a cluster of equal values would have no width at all."""
        return self.min_std or (0.0 if self.strength else 1e-6 * float(prior.variance.min()) ** 0.5)

    def _extrapolated(self, before: Chain, now: Chain, share: float, floors: Iterable[float]) -> list[Layer]:
        old, new = (zip(chain.means, chain.stds, strict=True) for chain in (before, now))
        return list(map(extrapolate, old, new, repeat(share), now.rectified, self._weighed, floors))

    def _chain(
        self, weights: Tensor, transitions: list[Tensor], layers: list[Layer], rectified: list[bool]
    ) -> tuple[Chain, Tensor]:
        means, stds, terms = map(list, zip(*layers, strict=True))
        terms += [torch.xlogy(_TRANSITION_COUNT * self.strength, t).sum() for t in transitions]
        return Chain(weights, transitions, means, stds, rectified), reduce(add, terms)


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
