"""The rows that the first clusters form around. Distances are found where the rows are, and choices on the host."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from pyig import ops
from pyig.ops.checks import MOST_COMPONENTS
from pyig.ops.fitting import Ruler, far_apart

BAND = 1024
_ROWS_A_SEED = 8
_LEAST_STEP = 1e-50  # of the largest, since the rows of a softmax may differ by less than any deviation
_FEW_VALUES = 2**16
_LITTLE_WORK = 2**21  # values times seeds, below which a kernel's call costs more than it saves


def choose_seeds(x: Tensor, spread: float, weight: Tensor | None, K: int, rng: np.random.Generator) -> Tensor:
    """Up to 4 K rows, since K alone often leave two clusters under one seed.

    The first 2 K + 2 lie far apart, which finds rare clusters. Any others are drawn, and so fall where most rows are.
    """
    if K == 1:
        return x[:1].double()
    chances, most = np.ones(len(x)) if weight is None else weight.cpu().numpy(), max(2048, 8 * K)
    some, few = np.arange(len(x)), x
    if len(x) > most:
        some = rng.permutation(len(x))[:most]
        few = rows_of(x, some)
    apart = min(2 * K + 2, MOST_COMPONENTS)
    rows = some[far_apart(_ruler(few, spread, apart), chances[some], apart, rng)]
    more = min(4 * K, len(x) // _ROWS_A_SEED, MOST_COMPONENTS) - len(rows)
    return rows_of(x, np.concatenate([rows, _draw(chances, max(more, 0), rng)])).double()


def spheres(centres: Tensor, radius: float) -> ops.Packed:
    """Round Gaussians that score -(distance / radius)² / 2."""
    log_weight = centres.new_full(centres.shape[:1], centres.shape[1] * math.log(radius * math.sqrt(2 * math.pi)))
    return ops.Packed(log_weight, centres, torch.full_like(centres, radius), rectified=False)


def spread(x: Tensor) -> float:
    """The typical deviation of a unit, in a few rows if those vary. It is 1 if nothing does. Outliers do not count."""
    for some in (x[:: 1 + len(x) // (8 + _FEW_VALUES // x.shape[1])], x):
        steps = torch.linalg.vector_norm(some.double().diff(dim=0), dim=1).cpu().numpy()
        if len(steps := np.sort(steps[steps > 0])):
            return float(max(steps[(len(steps) - 1) // 2], _LEAST_STEP * steps[-1])) / math.sqrt(2 * x.shape[1])
    return 1.0


def _draw(odds: np.ndarray, n: int, rng: np.random.Generator) -> np.ndarray:
    edges = (odds.astype(np.float64) + 1e-300).cumsum()
    return edges[:-1].searchsorted(edges[-1] * rng.random(n))


def _ruler(x: Tensor, spread: float, K: int) -> Ruler | Tensor:
    """The fastest way to measure the rows' distances for K seeds."""
    radius = spread / 32  # scores are good to a thousandth of a nat, so a small radius tells near rows apart
    if x.numel() * min(K, 64) < _LITTLE_WORK:
        return x.double().cpu() / radius
    spares_waits = not x.is_cpu and len(x) <= 4096 and x.numel() <= 2**22
    if len(x) > min(4 * K, 2048) and not spares_waits:
        return lambda rows: spheres(rows_of(x, rows).double(), radius).log_prob(x, torch.float32).T
    return partial(rows_of, torch.cat([squares.div_(radius**2).float() for squares in squared_distances(x)]))


def squared_distances(x: Tensor) -> Iterator[Tensor]:
    """Between all rows, in float64, for `BAND` of them at a time. Those that are lost in rounding are 0."""
    centred = x.to(torch.float64, copy=True)
    by_size = torch.linalg.vector_norm(centred, dim=1).argsort(stable=True)  # deterministic mode refuses a GPU's median
    centred -= centred[by_size[(len(x) - 1) // 2, None]]  # not an outlier
    lengths = torch.linalg.vector_norm(centred, dim=1).square_()
    for some, own in zip(centred.split(BAND), lengths[:, None].split(BAND), strict=True):
        squares = torch.addmm(lengths, some, centred.T, alpha=-2).add_(own)
        yield squares.masked_fill_(squares < 1e-12 * own, 0)


def rows_of(x: Tensor, rows: np.ndarray) -> Tensor:
    return x.index_select(0, torch.from_numpy(rows).to(x.device))
