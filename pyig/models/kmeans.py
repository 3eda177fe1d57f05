"""The centres that EM starts from. Distances are found where the rows are, and the choices are made on the host."""

import math

import numpy as np
import torch
from torch import Tensor

from pyig import ops
from pyig.ops.checks import MOST_COMPONENTS
from pyig.ops.stats import join_clusters

_LLOYD_STEPS, _NEIGHBOURS = 2, 6


def find_centres(x: Tensor, weight: Tensor | None, K: int, min_std: float, rng: np.random.Generator) -> Tensor:
    """k-means from too many seeds, which are then joined: K seeds alone often leave two clusters under one centre."""
    if K == 1:
        return x[:1].double()
    some = rng.permutation(len(x))[: max(2048, 8 * K)]
    chances = np.ones(len(some)) if weight is None else weight.cpu().numpy()[some]
    centres, radius = _seed(_rows_of(x, some), chances, min(2 * K + 2, MOST_COMPONENTS), rng)
    for _ in range(_LLOYD_STEPS):
        # Half the radius makes the posteriors nearly hard, and keeps scores in the range where screening works.
        stats = spheres(centres, radius / 2).mixture_stats(x, weight)
        mean = stats.mean
        centres = torch.where(stats.count.bool().unsqueeze(1), mean, centres, out=mean)
    return join_clusters(stats, _neighbours(centres, stats.count), len(centres) - K, min_std**2)


def spheres(centres: Tensor, radius: float) -> ops.Packed:
    """Round Gaussians that score -(distance / radius)² / 2."""
    log_weight = centres.new_full(centres.shape[:1], centres.shape[1] * math.log(radius * math.sqrt(2 * math.pi)))
    return ops.Packed(log_weight, centres, torch.full_like(centres, radius), rectified=False)


def spread(x: Tensor) -> float:
    """The typical deviation of a unit, or 1 if nothing varies."""
    moved = x.double() - x[0].double()  # exactly 0 for a constant unit
    deviation = float(moved.dist(moved.mean(0))) / moved.numel() ** 0.5
    return deviation if deviation > 0 else 1.0


def _seed(x: Tensor, chances: np.ndarray, K: int, rng: np.random.Generator) -> tuple[Tensor, float]:
    """Greedy k-means++. Gives the centres, and a unit's typical distance from the nearest.

    Candidates are drawn and scored for several centres at once, which is many times faster than one pass over the
    rows for each. One that lies close to a better one is passed over, which keeps two centres out of one cluster.
    """
    # Scores are good to a thousandth of a nat, so a small radius tells near rows apart.
    radius, weight = spread(x) / 32, (chances / chances.sum()).astype(np.float32)

    def distances_to(rows: np.ndarray) -> np.ndarray:
        return np.abs(spheres(_rows_of(x, rows).double(), radius).log_prob(x, torch.float32).cpu().numpy())

    # Few rows are scored against each other at once.
    table = (
        distances_to(np.arange(len(x)))
        if len(x) <= min(2 * K, 2048) or len(x) ** 2 * (x.shape[1] + 32) < 2**21
        else None
    )

    def draw(odds: np.ndarray, n: int) -> tuple[np.ndarray, np.ndarray]:
        edges = (odds.astype(np.float64) + 1e-300).cumsum()
        rows = edges[:-1].searchsorted(edges[-1] * rng.random(n))
        return rows, distances_to(rows) if table is None else table[rows].T

    first, nearest = draw(weight, 1)
    chosen = first.tolist()
    while len(chosen) < K:
        n = min(K - len(chosen), 1 + len(chosen) // 2, 32)
        rows, distances = draw(nearest[:, 0] * weight, 2 * n + 2)
        close, barred, best = distances[rows] < nearest[rows] / 2, np.zeros(len(rows), bool), list[int]()
        np.minimum(distances, nearest, out=distances)
        for one in np.einsum("n,nc", weight, distances).argsort(stable=True):  # BLAS would start threads of its own
            if len(best) < n and not barred[one]:
                best.append(one)
                barred |= close[:, one]
        chosen += rows[best].tolist()
        nearest = distances.T[best].min(0)[:, None]
    typical = float(2 * (weight * nearest[:, 0]).sum() / x.shape[1]) ** 0.5
    return _rows_of(x, np.array(chosen)).double(), radius * max(typical, 1e-7)


def _rows_of(x: Tensor, rows: np.ndarray) -> Tensor:
    readable = x if x.dtype.is_signed or x.itemsize == 1 else x.double()
    return readable.index_select(0, torch.from_numpy(rows).to(x.device))


def _neighbours(mean: Tensor, count: Tensor) -> Tensor:
    """Each cluster's few closest others: by distance, and by Ward's measure, which favours the light ones."""
    centred, lightness, found = mean - mean[0], 1 / (count + 1e-9), []
    each = min(_NEIGHBOURS, len(mean) - 1)
    for first in range(0, len(mean), 1024):
        squares = torch.cdist(centred[first : first + 1024], centred).square_()
        squares.diagonal(first).fill_(math.inf)
        ward = squares / (lightness[first : first + 1024, None] + lightness)
        found.append(torch.stack([squares, ward], 1).topk(each, largest=False).indices.flatten(1))
    return torch.cat(found)
