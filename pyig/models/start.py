"""Where EM starts: clusters of a bounded sample of the whole, and the prior that they suggest."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from pyig import ops
from pyig.models import seeds
from pyig.models.chain import Chain
from pyig.models.joining import centres_of, join_down, parameters_of
from pyig.models.ranks import Ranks
from pyig.models.rows import Batch, Rows, concatenate
from pyig.ops import checks
from pyig.ops.backend import result_dtype

_FEW_UNITS = 16  # with more, one row is too noisy a centre, and each moves to the mean of its nearest rows
_FEW_ROWS = 4  # with no more a centre, each row pulls its own centre so near that none would change sides
_GROUP = 256  # centres whose rows are summed together, which bounds the matrix of memberships


def begin(
    rows: Rows,
    ranks: Ranks,
    sizes: list[int],
    K: list[int],
    rectified: list[bool],
    centres: list[Tensor] | None,
    min_std: float,
    rng: np.random.Generator,
) -> tuple[Chain, list[ops.Prior]]:
    """Start from the rows nearest to `centres`, or from clusters of its own. `sizes` are the ranks' numbers of rows."""
    layers, weight = _draw_sample(rows, sizes, max(K), rectified, ranks, rng)
    layers = [x if x.dtype.is_signed or x.itemsize == 1 else x.double() for x in layers]  # torch cannot index those
    with rows.explained(rectified):
        if centres is None:
            found = map(partial(_find_centres, weight=weight, min_std=min_std, rng=rng), layers, K, rectified)
            centres = [c.to(rows.device) for c in ranks.gather([c.cpu() for c in found])[0]]
        stats = list(map(_cluster_stats, layers, [weight] * len(K), centres, rectified))
        priors = list(map(_choose_prior, stats, (x.dtype for x in layers)))
    fits = list(map(partial(parameters_of, min_std=min_std), stats, centres, rectified, priors))
    weights = fits[0].log_weight.exp()
    even = [weights.new_full(K[i : i + 2], 1 / K[i + 1]) for i in range(len(K) - 1)]
    return Chain(weights, even, [fit.mean for fit in fits], [fit.std for fit in fits], rectified), priors


def _draw_sample(
    rows: Rows, sizes: list[int], K: int, rectified: list[bool], ranks: Ranks, rng: np.random.Generator
) -> Batch:
    """The same rows on every rank, and the same that one process would draw from all the shards in order."""
    N, most = sum(sizes), max(8192, 32 * K)
    chosen = np.sort(rng.choice(N, most, replace=False, shuffle=False)) if most < N else np.arange(N)
    chosen -= sum(sizes[: ranks.rank])
    chosen = chosen[(chosen >= 0) & (chosen < sizes[ranks.rank])]
    if not ranks.together:
        return rows.take(chosen)
    with ranks.failing_together(), rows.explained(rectified):
        own = rows.take(chosen)
        for x, family in zip(own.layers, rectified, strict=True):  # only this rank can say where a bad value is
            checks.check_rows(x, family)
    sample = concatenate(ranks.gather(_moved(own, torch.device("cpu"))))
    return _moved(sample, rows.device)


def _moved(batch: Batch, device: torch.device) -> Batch:
    return Batch([x.to(device) for x in batch.layers], None if batch.weight is None else batch.weight.to(device))


def _find_centres(
    x: Tensor, K: int, rectified: bool, weight: Tensor | None, min_std: float, rng: np.random.Generator
) -> Tensor:
    centres = seeds.choose_seeds(x, weight, K, rng)
    if len(centres) == K:
        return centres
    stats = _cluster_stats(x, weight, centres, rectified)
    if x.shape[1] > _FEW_UNITS and len(x) > _FEW_ROWS * len(centres):
        centres = centres_of(stats, centres)
        stats = _cluster_stats(x, weight, centres, rectified)
    return join_down(x, weight, centres, stats, K, rectified, _choose_prior(stats, x.dtype), min_std)


def _cluster_stats(x: Tensor, weight: Tensor | None, centres: Tensor, rectified: bool) -> ops.Stats:
    """The statistics of each centre's nearest rows."""
    K, nearest = len(centres), seeds.spheres(centres, seeds.spread(x) / 4).assign(x).index[:, None]
    shares = torch.ones_like(nearest, dtype=result_dtype(x)) if weight is None else weight[:, None].to(result_dtype(x))

    def gather(x: Tensor, nearest: Tensor, shares: Tensor, K: int) -> ops.Stats:
        return ops.weighted_stats(x, shares.new_zeros(len(x), K).scatter_(1, nearest, shares), rectified)

    if K <= _GROUP:
        return gather(x, nearest, shares, K)
    groups, parts = nearest[:, 0].cpu().numpy() // _GROUP, []
    for first in range(0, K, _GROUP):
        own = np.flatnonzero(groups == first // _GROUP)
        parts.append(gather(seeds.rows_of(x, own), nearest[own] - first, shares[own], min(_GROUP, K - first)))
    count, moments = torch.cat([s.count for s in parts]), torch.cat([s.moments for s in parts], 1)
    return ops.Stats(count, moments, parts[0].log_likelihood)


def _choose_prior(stats: ops.Stats, dtype: torch.dtype) -> ops.Prior:
    """Each unit's variance within clusters, and its firing rate.

    The variance of all rows pooled would blur narrow clusters that lie far apart.
    """
    zeros, positives, mean, scatter = stats.moments
    squares = (mean * mean).mul_(positives)
    about_all = (squares * zeros).div_(stats.count.clamp_min(1e-300).unsqueeze(1)).add_(scatter)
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
