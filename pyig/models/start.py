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
from pyig.ops.checks import MOST_COMPONENTS

_LLOYD_STEPS, _NEIGHBOURS = 2, 3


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
            found = [_find_centres(x, weight, k, min_std, rng).cpu() for x, k in zip(layers, K, strict=True)]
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
    rows for each. One that lies close to a better one is passed over, which keeps two centres out of one cluster.
    """
    spread = _spread(x)
    weight = (weight / weight.sum()).float()

    def draw(chances: Tensor, n: int) -> tuple[Tensor, Tensor]:
        edges = (chances.double() + 1e-300).cumsum(0)
        rows = torch.searchsorted(edges, edges[-1] * torch.from_numpy(rng.random(n)).to(x.device)).clamp_max(len(x) - 1)
        return rows, _spheres(_rows_of(x, rows).double(), spread).log_prob(x, torch.float32).abs_()

    chosen, nearest = draw(weight, 1)
    while len(chosen) < K:
        n = min(K - len(chosen), 1 + len(chosen) // 2, 32)
        rows, distances = draw(nearest[:, 0] * weight, 2 * n + 2)
        close = (distances[rows] < nearest[rows] / 2).tolist()
        best: list[int] = []
        for one in (weight @ distances.minimum(nearest)).argsort(stable=True).tolist():
            if len(best) < n and not any(close[one][other] for other in best):
                best.append(one)
        chosen, nearest = torch.cat([chosen, rows[best]]), nearest.minimum(distances[:, best].amin(1, keepdim=True))
    return _rows_of(x, chosen).double(), spread * max(float(2 * weight @ nearest / x.shape[1]) ** 0.5, 1e-7)


def _rows_of(x: Tensor, rows: Tensor) -> Tensor:
    return x.index_select(0, rows) if x.dtype.is_signed or x.itemsize == 1 else x.double().index_select(0, rows)


def _join(stats: ops.Stats, K: int, least_variance: float) -> Tensor:
    """Join the clusters that lose the least likelihood as one Gaussian, until K are left. Gives their means."""
    count, mean, scatter = stats.count + 1e-9, stats.mean, stats.scatter
    # One row of the usual spread is added to each cluster, as the prior will add it.
    usual = scatter.sum(0) / count.sum()
    usual += max(1e-6 * float(usual.mean()), 1e-200)

    def cost(n: Tensor, scatter: Tensor) -> Tensor:
        variance = (scatter + usual).div_(n[..., None] + 1).clamp_min_(least_variance)
        return (n + 1) / 2 * variance.log_().sum(-1) - n * n.log()

    while (excess := len(count) - K) > 0:
        near, own = _neighbours(mean, count), cost(count, scatter)
        both = count[:, None] + count[near]
        shift, share = mean[near].sub_(mean[:, None]), count[near] / both
        joined = shift.square().mul_((share * count[:, None])[..., None]).add_(scatter[near]).add_(scatter[:, None])
        loss, choice = (cost(both, joined) - own[:, None] - own[near]).min(1)
        partners, pairs, taken = near.gather(1, choice[:, None])[:, 0].tolist(), [], set[int]()
        for one in loss.argsort(stable=True)[:excess].tolist():
            if taken.isdisjoint(pair := (one, partners[one])):
                taken.update(pair)
                pairs.append((one, *sorted(pair)))
        ones, kept, gone = torch.tensor(pairs, device=count.device).T
        at, left = (ones, choice[ones]), torch.ones_like(count, dtype=torch.bool).index_fill_(0, gone, False)
        mean[kept] = mean[ones] + shift[at] * share[at][:, None]
        count[kept], scatter[kept] = both[at], joined[at]
        count, mean, scatter = count[left], mean[left], scatter[left]
    return mean


def _neighbours(mean: Tensor, count: Tensor) -> Tensor:
    """Each cluster's few closest others, by Ward's measure."""
    centred, found = mean - mean[0], []
    for first in range(0, len(mean), 1024):
        some = slice(first, first + 1024)
        cost = torch.cdist(centred[some], centred).square_().div_(1 / count[some, None] + 1 / count)
        cost.diagonal(first).fill_(math.inf)
        found.append(cost.topk(min(_NEIGHBOURS, len(mean) - 1), largest=False).indices)
    return torch.cat(found)


def _find_centres(x: Tensor, weight: Tensor | None, K: int, min_std: float, rng: np.random.Generator) -> Tensor:
    """k-means from too many seeds, which are then joined: K seeds alone often leave two clusters under one centre."""
    if K == 1:
        return x[:1].double()
    some = torch.from_numpy(rng.permutation(len(x))[: max(2048, 8 * K)]).to(x.device)
    chances = x.new_ones(len(some), dtype=torch.float64) if weight is None else weight[some]
    centres, radius = _seed(_rows_of(x, some), chances, min(2 * K + 2, MOST_COMPONENTS), rng)
    for _ in range(_LLOYD_STEPS):
        # Half the radius makes the posteriors nearly hard, and keeps scores in the range where screening works.
        stats = _spheres(centres, radius / 2).mixture_stats(x, weight)
        centres = stats.mean[:] = torch.where(stats.count[:, None] > 0, stats.mean, centres)
    return _join(stats, K, min_std**2)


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
