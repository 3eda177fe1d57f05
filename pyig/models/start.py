"""Where EM starts: k-means on a bounded sample of the whole, and the prior that those clusters suggest."""

from functools import reduce
from operator import add

import numpy as np
import torch
from torch import Tensor

from pyig import ops
from pyig.models import kmeans
from pyig.models.chain import Chain, Evidence
from pyig.models.ranks import Ranks
from pyig.models.rows import Batch, Rows, concatenate
from pyig.models.rule import Rule
from pyig.ops import checks
from pyig.ops.backend import result_dtype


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
    """Start from the rows nearest to `centres`, or to those of k-means. `sizes` are the ranks' numbers of rows."""
    layers, weight = _draw_sample(rows, sizes, max(K), rectified, ranks, rng)
    with rows.explained(rectified):
        if centres is None:
            found = [kmeans.find_centres(x, weight, k, min_std, rng).cpu() for x, k in zip(layers, K, strict=True)]
            centres = [c.to(rows.device) for c in ranks.gather(found)[0]]
        stats = list(map(_cluster_stats, layers, [weight] * len(K), centres, rectified))
        if not all(s.count.sum() > 0 for s in stats):  # how a GPU reports a bad value
            raise ValueError("The statistics of X are not finite.")
    priors = list(map(_choose_prior, stats, (x.dtype for x in layers)))
    no_pairs = [stats[0].count.new_zeros(K[i : i + 2]) for i in range(len(K) - 1)]
    stds = [prior.variance.sqrt().expand_as(c) for prior, c in zip(priors, centres, strict=True)]
    # The start always has its prior: within a sample's cluster, many units are constant by chance.
    rule = Rule(priors, 1.0, "exact", min_std)
    chain, _ = rule.maximize(Evidence(stats, no_pairs), Chain(stats[0].count, no_pairs, centres, stds, rectified))
    return chain, priors


def _draw_sample(
    rows: Rows, sizes: list[int], K: int, rectified: list[bool], ranks: Ranks, rng: np.random.Generator
) -> Batch:
    """The same rows on every rank, and the same that one process would draw from all the shards in order."""
    chosen = np.sort(rng.choice(sum(sizes), min(sum(sizes), max(8192, 32 * K)), replace=False, shuffle=False))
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


def _cluster_stats(x: Tensor, weight: Tensor | None, centres: Tensor, rectified: bool) -> ops.Stats:
    """The statistics of each centre's nearest rows."""
    spheres = kmeans.spheres(centres, kmeans.spread(centres) / 4)
    step = max(1, 2**21 // len(centres))  # bounds the matrix of memberships

    def gather(first: int) -> ops.Stats:
        part = x[first : first + step]
        members = part.new_zeros(len(part), len(centres), dtype=result_dtype(x))
        shares = members.new_ones(len(part)) if weight is None else weight[first : first + step].to(members.dtype)
        members.scatter_(1, spheres.assign(part).index[:, None], shares[:, None])
        return ops.weighted_stats(part, members, rectified)

    return reduce(add, map(gather, range(0, len(x), step)))


def _choose_prior(stats: ops.Stats, dtype: torch.dtype) -> ops.Prior:
    """Each unit's variance within clusters, and its firing rate.

    The variance of all rows pooled would blur narrow clusters that lie far apart.
    """
    n = stats.count.sum()
    firings = stats.positives.sum(0)
    of_zeros = stats.mean**2 * stats.positives * stats.zeros / stats.count[:, None].clamp_min(1e-300)
    within = (stats.scatter + of_zeros).sum(0) / n
    size = (stats.mean**2 * stats.positives).sum(0) / n
    # A unit that is constant, but for rounding, or that rarely fires says nothing of its scale.
    rounding = 1e-16 if dtype == torch.float32 or dtype.itemsize < 4 else 1e-30
    known = (within > rounding * size) & (firings >= (0.01 * n).clamp_max(30))
    if known.any():
        layer = within[known].median()
    else:  # every row sits on its centre
        values = stats.mean * (stats.positives > 0)
        present = values[stats.count > 0]
        layer = 1e-6 * (present - present[0]).square().mean() + within.mean()
        layer = layer if layer > rounding * size.mean() else 1e-6 * size.mean() if size.any() else n.new_ones(())
    return ops.Prior(torch.where(known, within, layer), firings / n + 1e-3)
