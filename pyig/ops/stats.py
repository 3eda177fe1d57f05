"""The sufficient statistics of a mixture, and what an M-step takes and gives."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pyig.ops import checks
from pyig.ops.backend import backend_for, doubles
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


def checked_prior(prior: Prior, D: int, device: torch.device) -> tuple[Tensor, Tensor]:
    checks.check_shape("prior.variance", prior[0], (D,), device)
    checks.check_shape("prior.rate", prior[1], (D,), device)
    return doubles(prior[0]), doubles(prior[1])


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


def checked(count: Tensor, moments: Tensor, K: int, D: int, device: torch.device) -> tuple[Tensor, Tensor]:
    checks.check_shape("stats.moments", moments, (4, K, D), device)
    checks.check_shape("stats.count", count, (K,), device)
    return doubles(count), doubles(moments)


@register(lambda count, moments, *_: empty_stats(count, *moments.shape[1:]))
def _merge_stats(count: Tensor, moments: Tensor, other_count: Tensor, other_moments: Tensor) -> tuple[Tensor, Tensor]:
    checks.check_shape("stats.moments", moments, (4, "K", "D"))
    _, K, D = moments.shape
    a, b = checked(count, moments, K, D, moments.device), checked(other_count, other_moments, K, D, moments.device)
    out = empty_stats(count, K, D)
    kernels, context = backend_for(count.device)
    kernels.merge_stats(context, describe(*a), describe(*b), describe(*out))
    return out


def empty_maximum(like: Tensor, K: int, D: int) -> Maximum:
    mean = like.new_empty(K, D, dtype=torch.float64)
    return Maximum(mean.new_empty(K), mean, torch.empty_like(mean), mean.new_empty(()))
