"""The sufficient statistics of a mixture, and the M-step that turns them into parameters."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pyig.ops import checks
from pyig.ops.backend import backend_for, defers_errors, doubles
from pyig.ops.library import register


@dataclass(frozen=True, eq=False)
class Stats:
    """Weighted sums over rows, in float64. `a + b` merges two sets of rows, and `a * 0.5` halves every weight.

    For the Gaussian family every value counts as a positive.
    """

    count: Tensor
    """(K,): each component's total weight."""
    moments: Tensor
    """(4, K, D): `zeros`, `positives`, `mean` and `scatter`."""
    log_likelihood: Tensor
    """The weighted sum over the rows; 0 from `weighted_stats`."""

    @property
    def zeros(self) -> Tensor:
        """The weight of the rows where the unit is zero."""
        return self.moments[0]

    @property
    def positives(self) -> Tensor:
        """The weight of the rows where the unit is positive."""
        return self.moments[1]

    @property
    def mean(self) -> Tensor:
        """The mean of the positive values, or 0 if there are none."""
        return self.moments[2]

    @property
    def scatter(self) -> Tensor:
        """The weighted sum of the positive values' squared distances from `mean`."""
        return self.moments[3]

    def __add__(self, other: "Stats") -> "Stats":
        if not isinstance(other, Stats):
            return NotImplemented
        merged = _merge_stats(self.count, self.moments, other.count, other.moments)
        return Stats(merged[0], merged[1], self.log_likelihood + other.log_likelihood)

    def __radd__(self, other: int) -> "Stats":
        return self if other == 0 else NotImplemented  # sum() starts from 0

    def __mul__(self, factor: float | Tensor) -> "Stats":
        moments = self.moments * factor
        moments[2] = self.mean
        return Stats(self.count * factor, moments, self.log_likelihood * factor)

    __rmul__ = __mul__


class Prior(NamedTuple):
    """Adds strength · (log τ - variance · τ² / 2 + rate · log Φ(mean · τ)) to each unit's objective, for τ = 1 / std.

    `variance` and `rate` are (D,). The Gaussian family leaves out the last term.
    """

    variance: Tensor
    rate: Tensor
    strength: float = 1.0


class Maximum(NamedTuple):
    """New parameters, in float64, and the prior's term of the objective at them."""

    log_weight: Tensor
    mean: Tensor
    std: Tensor
    log_prior: Tensor


def empty_stats(like: Tensor, K: int, D: int) -> tuple[Tensor, Tensor]:
    return like.new_empty(K, dtype=torch.float64), like.new_empty(4, K, D, dtype=torch.float64)


def describe(count: Tensor, moments: Tensor) -> tuple[int, ...]:
    """Describe contiguous float64 tensors as the Stats of csrc/common/types.h."""
    return count.data_ptr(), moments.data_ptr(), *moments.shape[1:]


def _checked(count: Tensor, moments: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
    checks.check_shape("stats.moments", moments, (4, *like.shape[-2:]), like.device)
    checks.check_shape("stats.count", count, like.shape[-2:-1], like.device)
    return doubles(count), doubles(moments)


@register(lambda count, moments, *_: empty_stats(count, *moments.shape[1:]))
def _merge_stats(count: Tensor, moments: Tensor, other_count: Tensor, other_moments: Tensor) -> tuple[Tensor, Tensor]:
    checks.check_shape("stats.moments", moments, (4, "K", "D"))
    a, b = _checked(count, moments, moments), _checked(other_count, other_moments, moments)
    out = empty_stats(count, *moments.shape[1:])
    kernels, context = backend_for(count.device)
    kernels.merge_stats(context, describe(*a), describe(*b), describe(*out))
    return out


def _empty_maximum(count: Tensor, moments: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    shape = moments.shape[1:]
    mean, std, log_prior = (count.new_empty(size, dtype=torch.float64) for size in (shape, shape, shape[:1]))
    return mean, std, log_prior


@register(_empty_maximum)
def _maximize(
    count: Tensor,
    moments: Tensor,
    mean: Tensor,
    std: Tensor,
    variance: Tensor,
    rate: Tensor,
    strength: float,
    min_std: float,
    rectified: bool,
    exact: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    checks.check_shape("mean", mean, ("K", "D"))
    K, D = mean.shape
    checks.check_size(K, D)
    checks.check_shape("std", std, (K, D), mean.device)
    checks.check_shape("prior.variance", variance, (D,), mean.device)
    checks.check_shape("prior.rate", rate, (D,), mean.device)
    if not (0 <= strength < math.inf and 0 <= min_std < math.inf):
        raise ValueError(f"prior.strength and min_std must be finite and not negative, not {strength} and {min_std}.")
    stats = _checked(count, moments, mean)
    mean, std, variance, rate = map(doubles, (mean, std, variance, rate))
    out = _empty_maximum(count, moments)
    kernels, context = backend_for(mean.device)
    current = (0, mean.data_ptr(), std.data_ptr(), K, D, rectified)
    update = (exact, min_std, strength, variance.data_ptr(), rate.data_ptr())
    kernels.maximize(context, describe(*stats), current, update, *(t.data_ptr() for t in out))
    if not defers_errors(mean.device) and not math.isfinite(out[2].sum() + stats[0].sum()):
        for name, weights in (("stats.count", count), ("prior.variance", variance), ("prior.rate", rate)):
            checks.check_weights(name, weights)
        checks.check_normals(mean, std)
        raise ValueError("stats.moments holds a value that is not finite, or a negative weight or scatter.")
    return out


@torch.no_grad()
def maximize(
    stats: Stats,
    mean: Tensor,
    std: Tensor,
    rectified: bool = True,
    update: str = "exact",
    prior: Prior | None = None,
    min_std: float = 0.0,
) -> Maximum:
    """The M-step: the parameters that best explain `stats`, with no deviation under `min_std`.

    `update="exact"` solves for the maximum. `update="paper"` fills in the zeros with their expectations at
    the current `mean` and `std`, which takes more passes. A component with no rows keeps its mean and std.
    """
    if update not in ("exact", "paper"):
        raise ValueError(f"update must be 'exact' or 'paper', not {update!r}.")
    if prior is None:
        nothing = stats.count.new_zeros(stats.moments.shape[-1])
        prior = Prior(nothing, nothing, 0.0)
    mean, std, log_prior = _maximize(
        stats.count, stats.moments, mean, std, *prior, min_std, rectified, update == "exact"
    )
    count = torch.where(stats.count.sum() > 0, stats.count, 1.0)
    return Maximum((count / count.sum()).log(), mean, std, log_prior.sum())
