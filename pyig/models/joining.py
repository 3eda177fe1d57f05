"""From too many clusters to K, by joining those that lose the least likelihood as one."""

import math

import numpy as np
import torch
from torch import Tensor

from pyig import ops
from pyig.models.seeds import BAND, squared_distances
from pyig.ops.fitting import join_clusters

_SHRINK = 1.45  # a round leaves about this many times fewer clusters
_ROUND_COMPONENTS, _ROUND_ROWS = 8, 4096  # so many of either hide one more round's overhead
_FEW = 24  # so many clusters are all each other's neighbours
_NEIGHBOURS = 4  # each linked group then has five clusters or more, so up to 5 K can be joined into K


def centres_of(stats: ops.Stats, otherwise: Tensor) -> Tensor:
    """Each cluster's mean row, zeros included, or its row of `otherwise` if it is empty."""
    count = stats.count.unsqueeze(1)
    centres = (stats.positives / count).mul_(stats.mean)
    return torch.where(count > 0, centres, otherwise, out=centres)


def parameters_of(stats: ops.Stats, centres: Tensor, rectified: bool, prior: ops.Prior, min_std: float) -> ops.Maximum:
    """Always with the prior: within a sample's cluster, many units are constant by chance."""
    for_empty = ops.Packed(stats.count, centres, prior.variance.sqrt().expand_as(centres), rectified)
    return for_empty.maximize(stats, prior=prior, min_std=min_std)


def join_down(
    x: Tensor,
    weight: Tensor | None,
    seeds: Tensor,
    stats: ops.Stats,
    K: int,
    rectified: bool,
    prior: ops.Prior,
    min_std: float,
) -> Tensor:
    """Give the centres of the K that are left. Between rounds, a step of EM lets rows change sides."""
    rounds = min(math.ceil(math.log(len(seeds) / K, _SHRINK)), 1 + K // _ROUND_COMPONENTS + len(x) // _ROUND_ROWS)
    for size in np.rint(K * (len(seeds) / K) ** (np.arange(rounds)[::-1] / rounds)).astype(int).tolist():
        stats, left = join_clusters(
            stats, rectified, prior.variance, min_std**2, _neighbours(stats, seeds), len(seeds) - size
        )
        seeds = seeds[left]
        if size > K:
            log_weight, mean, std, _ = parameters_of(stats, seeds, rectified, prior, min_std)
            stats = ops.Packed(log_weight, mean, std, rectified).mixture_stats(x, weight)
    return centres_of(stats, seeds)


def _neighbours(stats: ops.Stats, seeds: Tensor) -> Tensor:
    """Each cluster's few closest others: by distance, and by Ward's measure, which favours the light ones."""
    if (n := len(seeds)) <= _FEW:
        return torch.from_numpy(np.arange(n * n).reshape(n, n) % n)
    lightness, found = 1 / (stats.count + 1e-9), []
    for band, squares in enumerate(squared_distances(centres_of(stats, seeds))):
        first = band * BAND
        squares.diagonal(first).fill_(math.inf)
        nearest = squares.topk(_NEIGHBOURS, largest=False).indices
        ward = squares.div_(lightness[first : first + BAND, None] + lightness)
        found.append(torch.cat([nearest, ward.topk(_NEIGHBOURS, largest=False).indices], 1))
    return torch.cat(found)
