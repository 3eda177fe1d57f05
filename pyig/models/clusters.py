"""A sample's rows gathered around given centres, and the prior that such clusters suggest."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyig import ops
from pyig.models import seeds
from pyig.models.joining import centres_of
from pyig.ops import checks
from pyig.ops.backend import result_dtype

_GROUP = 256  # centres whose rows are summed together, which bounds the matrix of memberships
_HUGE, _LONG = 100, 10  # if a row is _HUGE times the median length, those over _LONG times are outliers
_MOST_OUTLIERS = 0.1  # of the rows. More are a part of the data


class Clusters(NamedTuple):
    stats: ops.Stats
    dtype: torch.dtype  # of the rows
    of_outliers: Tensor | None  # (K,)

    def prior(self) -> ops.Prior:
        """Outliers would widen it until the other clusters merge. But a faint background has none to lose."""
        if self.of_outliers is not None:
            count, moments = self.stats.count[~self.of_outliers], self.stats.moments[:, ~self.of_outliers]
            if _gain(others := ops.Stats(count, moments, self.stats.log_likelihood)) > 1:
                return _prior_of(others, self.dtype)
        return _prior_of(self.stats, self.dtype)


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


def _scatter(stats: ops.Stats) -> tuple[Tensor, Tensor]:
    """Each cluster's (K, D) scatter, zeros included, and the part of its squares that its positives' mean makes."""
    squares = (stats.mean * stats.mean).mul_(stats.positives)
    return (squares * stats.zeros).div_(stats.count.clamp_min(1e-300).unsqueeze(1)).add_(stats.scatter), squares


def _gain(stats: ops.Stats) -> float:
    """How many nats a row these clusters gain over their union. Slices of one normal gain none."""
    share, centres = stats.count / stats.count.sum(), centres_of(stats, stats.mean)
    within, between = _scatter(stats)[0].sum(0) / stats.count.sum(), share @ (centres - share @ centres).square()
    return float((between / within)[within > 0].log1p().sum() / 2 + torch.xlogy(share, share).sum())


def _prior_of(stats: ops.Stats, dtype: torch.dtype) -> ops.Prior:
    """Each unit's variance within clusters, and its firing rate.

    The variance of all rows pooled would blur narrow clusters that lie far apart.
    """
    _, positives, mean, _ = stats.moments
    about_all, squares = _scatter(stats)
    n = float(stats.count.sum())
    if not n > 0:  # how a GPU reports a bad value
        raise ValueError("The statistics of X are not finite.")
    # A unit that is constant, but for rounding, or that rarely fires says nothing of its scale.
    rounding = 1e-16 if dtype == torch.float32 or dtype.itemsize < 4 else 1e-30
    about_all.masked_fill_(about_all < rounding * squares, 0)
    rate, within, size = (sums.sum(0).cpu().numpy() / n for sums in (positives, about_all, squares))
    known = (within > (2 / checks.LARGEST) ** 2) & (rate >= min(0.01, 30 / n))
    if known.any():
        layer = np.sort(within[known])[(known.sum() - 1) // 2]
    else:  # every row sits on its centre
        present = (mean * (positives > 0))[stats.count > 0]
        layer = 1e-6 * float((present - present[0]).square().mean()) + within.mean()
        layer = layer if layer > rounding * size.mean() else 1e-6 * size.mean() if size.any() else 1.0
    variance, rate = (torch.from_numpy(a).to(mean.device) for a in (np.where(known, within, layer), rate + 1e-3))
    return ops.Prior(variance, rate)
