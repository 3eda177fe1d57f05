"""A sample's rows gathered around given centres, and the prior that such clusters suggest."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyig import ops
from pyig.models import seeds
from pyig.models.joining import centres_of
from pyig.ops.backend import result_dtype
from pyig.ops.fitting import suggest_prior

_GROUP = 256  # centres whose rows are summed together, which bounds the matrix of memberships
_HUGE, _LONG = 100, 10  # if a row is _HUGE times the median length, those over _LONG times are outliers
_MOST_OUTLIERS = 0.1  # of the rows. More are a part of the data


class Clusters(NamedTuple):
    stats: ops.Stats
    dtype: torch.dtype  # of the rows
    of_outliers: Tensor | None  # (K,)

    def prior(self) -> ops.Prior:
        """Outliers would widen it until the other clusters merge. But a faint background has none to lose."""
        if self.of_outliers is not None and (count := self.stats.count * ~self.of_outliers).any():
            others = ops.Stats(count, self.stats.moments * ~self.of_outliers[:, None], self.stats.log_likelihood)
            if _gain(others, (prior := suggest_prior(others, self.dtype)).variance) > 1:
                return prior
        return suggest_prior(self.stats, self.dtype)


class Sample:
    """One layer of the rows that the start has drawn."""

    def __init__(self, x: Tensor, rectified: bool, weight: Tensor | None) -> None:
        self.x, self.rectified, self.weight = x, rectified, weight
        self.spread, self._outliers = seeds.spread(x), _find_outliers(x)

    def clusters(self, centres: Tensor) -> Clusters:
        """Each centre's nearest rows. An outlier chooses among the centres that mostly outliers have."""
        K, nearest, theirs = len(centres), self._nearest(self.x, centres), None
        if self._outliers is not None:
            theirs = 2 * nearest[self._outliers].bincount(minlength=K) > nearest.bincount(minlength=K)
            if len(chosen := theirs.nonzero()[:, 0]):
                nearest[self._outliers] = chosen[self._nearest(self.x[self._outliers], centres[chosen])]
        return Clusters(self._stats(nearest[:, None], K), self.x.dtype, theirs)

    def _nearest(self, x: Tensor, centres: Tensor) -> Tensor:
        return seeds.spheres(centres, self.spread / 4).assign(x).index

    def _stats(self, nearest: Tensor, K: int) -> ops.Stats:
        dtype = result_dtype(self.x)
        shares = torch.ones_like(nearest, dtype=dtype) if self.weight is None else self.weight[:, None].to(dtype)

        def gather(x: Tensor, nearest: Tensor, shares: Tensor, K: int) -> ops.Stats:
            return ops.weighted_stats(x, shares.new_zeros(len(x), K).scatter_(1, nearest, shares), self.rectified)

        if K <= _GROUP:
            return gather(self.x, nearest, shares, K)
        groups, parts = nearest[:, 0].cpu().numpy() // _GROUP, []
        for first in range(0, K, _GROUP):
            own = np.flatnonzero(groups == first // _GROUP)
            parts.append(gather(seeds.rows_of(self.x, own), nearest[own] - first, shares[own], min(_GROUP, K - first)))
        count, moments = torch.cat([s.count for s in parts]), torch.cat([s.moments for s in parts], 1)
        return ops.Stats(count, moments, parts[0].log_likelihood)


def _find_outliers(x: Tensor) -> Tensor | None:
    lengths = torch.linalg.vector_norm(x.to(result_dtype(x)), dim=1).cpu().numpy()
    ordered = np.sort(lengths[lengths > 0])
    if not (len(ordered) and ordered[-1] / _HUGE > (usual := ordered[len(ordered) // 2])):
        return None
    rows = np.flatnonzero(lengths / _LONG > usual)
    return torch.from_numpy(rows).to(x.device) if len(rows) <= _MOST_OUTLIERS * len(x) else None


def _gain(stats: ops.Stats, within: Tensor) -> float:
    """How many nats a row these clusters gain over their union. Slices of one normal gain none."""
    share, centres = stats.count / stats.count.sum(), centres_of(stats, stats.mean)
    between = share @ (centres - share @ centres).square()
    return float((between / within).log1p().sum() / 2 + torch.xlogy(share, share).sum())
