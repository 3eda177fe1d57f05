"""Where EM starts: k-means on a bounded sample of the whole, and the prior that those clusters suggest."""

import math
from functools import reduce
from operator import add

import numpy as np
import torch
from torch import Tensor

from pyig import ops
from pyig.models.chain import Chain, Evidence
from pyig.models.ranks import Ranks
from pyig.models.rows import Batch, Rows, concatenate
from pyig.models.rule import Rule
from pyig.ops import checks
from pyig.ops.backend import result_dtype

_LLOYD_STEPS = 5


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
            found = [_find_centres(x, weight, k, rng).cpu() for x, k in zip(layers, K, strict=True)]
            centres = [c.to(rows.device) for c in ranks.gather(found)[0]]
        stats = list(map(_cluster_stats, layers, [weight] * len(K), centres, rectified))
        if not all(s.count.sum() > 0 for s in stats):  # how a GPU reports a bad value
            raise ValueError("The statistics of X are not finite.")
    priors = list(map(_choose_prior, stats))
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


def _spheres(centres: Tensor, radius: float) -> ops.Packed:
    """Round Gaussians that score -(distance / radius)² / 2."""
    log_weight = centres.new_full(centres.shape[:1], centres.shape[1] * math.log(radius * math.sqrt(2 * math.pi)))
    return ops.Packed(log_weight, centres, torch.full_like(centres, radius), rectified=False)


def _spread(x: Tensor) -> float:
    """The typical deviation of a unit, or 1 if nothing varies."""
    stats = ops.weighted_stats(x, x.new_ones(len(x), 1, dtype=torch.float32), rectified=False)
    spread = float(stats.scatter.mean() / len(x)) ** 0.5
    return spread if spread > 0 else 1.0


def _seed(x: Tensor, weight: Tensor, K: int, rng: np.random.Generator) -> tuple[Tensor, float]:
    """Greedy k-means++. Gives the centres, and a unit's typical distance from the nearest.

    Candidates are drawn and scored for several centres at once, which is many times faster than one pass over the
    rows for each. Choosing among them one by one still keeps two centres out of one cluster.
    """
    spread = _spread(x)
    weight = (weight / weight.sum()).float()

    def draw(chances: Tensor, n: int) -> tuple[Tensor, Tensor]:
        edges = (chances.double() + 1e-300).cumsum(0)
        rows = torch.searchsorted(edges, edges[-1] * torch.from_numpy(rng.random(n)).to(x.device))
        centres = _rows_of(x, rows.clamp_max(len(x) - 1)).double()
        return centres, _spheres(centres, spread).log_prob(x, torch.float32).T.abs().contiguous()

    centres, (nearest,) = draw(weight, 1)
    chosen = [centres]
    while len(chosen) < K:
        n = min(K - len(chosen), 1 + len(chosen) // 4, 16)
        centres, distances = draw(nearest * weight, 2 * n + 2)
        for _ in range(n):
            closer = torch.minimum(distances, nearest)
            best = (closer @ weight).argmin(keepdim=True)
            nearest = closer.index_select(0, best)[0]
            chosen.append(centres.index_select(0, best))
    return torch.cat(chosen), spread * max(float(2 * nearest @ weight / x.shape[1]) ** 0.5, 1e-7)


def _rows_of(x: Tensor, rows: Tensor) -> Tensor:
    return x.index_select(0, rows) if x.dtype.is_signed or x.itemsize == 1 else x.double().index_select(0, rows)


def _join(centres: Tensor, count: Tensor, K: int) -> Tensor:
    """Join the closest clusters, by Ward's measure, until K are left."""
    count = count + 1e-9
    while (excess := len(centres) - K) > 0:
        own, centred, nearest = torch.arange(len(centres), device=centres.device), centres - centres[0], []
        for some in own.split(1024):
            cost = torch.cdist(centred[some], centred) ** 2 / (1 / count[some, None] + 1 / count)
            nearest.append(cost.scatter_(1, some[:, None], math.inf).min(1))
        cost, partner = map(torch.cat, zip(*nearest, strict=True))
        cheapest = cost.argsort(stable=True)[:excess]
        mutual = cheapest[(partner[partner[cheapest]] == cheapest) & (partner[cheapest] > cheapest)]
        kept = mutual if len(mutual) else cheapest[:1]
        gone = partner[kept]
        count[kept] += count[gone]
        centres[kept] += (centres[gone] - centres[kept]) * (count[gone] / count[kept])[:, None]
        left = torch.ones_like(own, dtype=torch.bool).index_fill_(0, gone, False)
        centres, count = centres[left], count[left]
    return centres


def _find_centres(x: Tensor, weight: Tensor | None, K: int, rng: np.random.Generator) -> Tensor:
    """k-means from too many seeds, which are then joined: K seeds alone often leave two clusters under one centre."""
    some = torch.from_numpy(rng.permutation(len(x))[: max(2048, 8 * K)]).to(x.device)
    chances = x.new_ones(len(some), dtype=torch.float64) if weight is None else weight[some]
    centres, radius = _seed(_rows_of(x, some), chances, K + K // 4 + 4 if K > 1 else 1, rng)
    for step in range(_LLOYD_STEPS if K > 1 else 0):
        # Half the radius makes the posteriors nearly hard, and keeps scores in the range where screening works.
        stats = _spheres(centres, radius / 2).mixture_stats(x, weight)
        centres = torch.where(stats.count[:, None] > 0, stats.mean, centres)
        if step == _LLOYD_STEPS // 2:
            centres = _join(centres, stats.count, K)
    return centres


def _cluster_stats(x: Tensor, weight: Tensor | None, centres: Tensor, rectified: bool) -> ops.Stats:
    """The statistics of each centre's nearest rows."""
    spheres = _spheres(centres, _spread(centres) / 4)
    step = max(1, 2**21 // len(centres))  # bounds the matrix of memberships

    def gather(first: int) -> ops.Stats:
        part = x[first : first + step]
        members = part.new_zeros(len(part), len(centres), dtype=result_dtype(x))
        shares = members.new_ones(len(part)) if weight is None else weight[first : first + step].to(members.dtype)
        members.scatter_(1, spheres.assign(part).index[:, None], shares[:, None])
        return ops.weighted_stats(part, members, rectified)

    return reduce(add, map(gather, range(0, len(x), step)))


def _choose_prior(stats: ops.Stats) -> ops.Prior:
    """Each unit's variance within clusters, and its firing rate.

    The variance of all rows pooled would blur narrow clusters that lie far apart.
    """
    n = stats.count.sum()
    firings = stats.positives.sum(0)
    of_zeros = stats.mean**2 * stats.positives * stats.zeros / stats.count[:, None].clamp_min(1e-300)
    within = (stats.scatter + of_zeros).sum(0) / n
    size = (stats.mean**2 * stats.positives).sum(0) / n
    # A unit that is constant, but for rounding, or that rarely fires says nothing of its scale.
    known = (within > 1e-30 * size) & (firings >= (0.01 * n).clamp_max(30))
    if known.any():
        layer = within[known].median()
    else:  # every row sits on its centre
        values = stats.mean * (stats.positives > 0)
        present = values[stats.count > 0]
        layer = 1e-6 * (present - present[0]).square().mean() + within.mean()
        layer = layer if layer > 1e-30 * size.mean() else 1e-6 * size.mean() if size.any() else n.new_ones(())
    return ops.Prior(torch.where(known, within, layer), firings / n + 1e-3)
