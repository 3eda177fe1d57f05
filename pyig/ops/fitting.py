"""Kernels that only the estimators call. They trust the shapes that a fit itself has made."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from pyig.ops.backend import backend_for, doubles, host_backend, matrix, on_host, pointer
from pyig.ops.stats import Prior, Stats, checked_prior, describe

Ruler = Callable[[np.ndarray], Tensor]


def far_apart(measure: Ruler | Tensor, chances: np.ndarray, K: int, rng: np.random.Generator) -> np.ndarray:
    """Choose K of N rows by greedy k-means++, on the host.

    `measure` is the rows themselves, or gives the float32 squared distances from some of them to all, as (some, N).
    """
    held = list[Tensor]()

    def ruler(rows: list[int]) -> tuple[int, ...]:
        assert callable(measure)
        held[:] = [on_host(measure(np.array(rows)))]
        return matrix(held[0])

    units = torch.empty(0, len(chances), device="cpu") if callable(measure) else doubles(measure.T)
    weight, seeds = np.divide(chances, chances.sum(), dtype=np.float64), np.empty(K, np.int64)
    rows = matrix(units), ruler if callable(measure) else None
    host_backend().kernels.far_apart(*rows, weight.ctypes.data, rng.bit_generator.random_raw(), K, seeds.ctypes.data)
    return seeds


def suggest_prior(stats: Stats, dtype: torch.dtype) -> Prior:
    """Each unit's variance within these clusters of rows of `dtype`, and its firing rate, found on the host.

    The variance of all rows pooled would blur narrow clusters that lie far apart.
    """
    count, moments = stats.count.cpu(), on_host(stats.moments)
    variance, rate = (count.new_empty(moments.shape[2]) for _ in range(2))
    rounding = 1e-16 if dtype == torch.float32 or dtype.itemsize < 4 else 1e-30
    if not host_backend().kernels.suggest_prior(describe(count, moments), rounding, pointer(variance), pointer(rate)):
        raise ValueError("The statistics of X are not finite.")  # how a GPU reports a bad value
    return Prior(variance.to(stats.count.device), rate.to(stats.count.device))


def join_clusters(
    stats: Stats, rectified: bool, usual: Tensor, least_variance: float, neighbours: Tensor, joins: int
) -> tuple[Stats, Tensor]:
    """Join clusters that `neighbours` (K, n) links, on the host. Gives those that are left, and their old indices.

    This uses `stats` up.
    """
    device = stats.count.device
    count, moments = stats.count.cpu(), on_host(stats.moments)
    usual, neighbours, kept = usual.cpu(), neighbours.cpu(), torch.empty_like(count, dtype=torch.bool)
    kernels, context = host_backend()
    clusters = describe(count, moments), rectified, pointer(usual), least_variance
    kernels.join_clusters(context, *clusters, pointer(neighbours), neighbours.shape[1], joins, pointer(kept))
    left = kept.nonzero()[:, 0]
    moments = moments.flatten(0, 1)[: 4 * len(left)].unflatten(0, (4, -1))
    return Stats(count[left].to(device), moments.to(device), stats.log_likelihood), left.to(device)


def extrapolate(
    before: tuple[Tensor, Tensor],
    now: tuple[Tensor, Tensor],
    share: float,
    rectified: bool,
    prior: Prior,
    min_std: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Go on from one (mean, std) through the next, by a share of the way. Gives the mean, std and log prior there."""
    (K, D), (kernels, context) = now[0].shape, backend_for(now[0].device)
    held = [*map(doubles, (*before, *now)), *checked_prior(prior, D, now[0].device)]
    old_mean, old_std, mean, std, variance, rate = map(pointer, held)
    out = torch.empty_like(held[0]), torch.empty_like(held[0]), held[0].new_empty(K)
    rule = False, min_std, prior.strength, variance, rate
    kernels.extrapolate(context, (0, mean, std, K, D, rectified), (old_mean, old_std, share), rule, *map(pointer, out))
    return out[0], out[1], out[2].sum()
