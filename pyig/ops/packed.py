"""A mixture's parameters, checked and laid out once for many calls."""

import math
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from pyig.ops import checks
from pyig.ops.backend import backend_for, defers_errors, doubles, kernels_for, matrix, pointer, result_dtype
from pyig.ops.stats import Maximum, Prior, Stats, checked, checked_prior, describe, empty_maximum, empty_stats


class Assignment(NamedTuple):
    """Each row's most probable component, and its log-likelihood under the whole mixture. Both are (N,)."""

    index: Tensor  # type: ignore[assignment]
    log_likelihood: Tensor


class Packed:
    """A mixture that keeps its kernels' tables between calls, which matters for small batches.

    The methods are the ops of the same names, without autograd. Leave the parameters unchanged while it is in use.
    """

    def __init__(self, log_weight: Tensor, mean: Tensor, std: Tensor, rectified: bool = True) -> None:
        checks.check_shape("mean", mean, ("K", "D"))
        self.K, self.D = mean.shape
        checks.check_size(self.K, self.D)
        checks.check_shape("std", std, mean.shape, mean.device)
        checks.check_shape("log_weight", log_weight, (self.K,), mean.device)
        self.rectified, self.device = bool(rectified), mean.device
        self._parameters = [doubles(t).detach() for t in (log_weight, mean, std)]  # theirs may get other storage
        self._kernels = kernels_for(self.device)
        self._mixture = self._kernels.Mixture((*map(pointer, self._parameters), self.K, self.D, self.rectified))

    def log_prob(self, x: Tensor, dtype: torch.dtype = torch.float64, margin: float = math.inf) -> Tensor:
        """Give log_weight + log p(x | k), as (N, K). Entries over `margin` below their row's best may be -inf."""
        if dtype not in (torch.float32, torch.float64) or not margin >= 0:
            raise ValueError(f"dtype must be float32 or float64 and margin not negative, not {dtype} and {margin}.")
        out = self._empty(x, self.K, dtype=dtype)
        self._run("log_prob", x, margin, matrix(out))
        return out

    def log_prob_backward(self, x: Tensor, grad: Tensor, of_x: bool, of_parameters: bool) -> tuple[Tensor, ...]:
        """Give the gradients of (grad * log_prob).sum() for x, mean and std. Those not asked for have no rows."""
        checks.check_shape("x", x, ("N", self.D), self.device)
        checks.check_shape("grad", grad, (len(x), self.K), self.device)
        grad_x = x.new_empty(len(x) * of_x, self.D, dtype=result_dtype(x))
        grads = [x.new_empty(self.K * of_parameters, self.D, dtype=torch.float64) for _ in range(2)]
        self._run("log_prob_backward", x, matrix(grad), matrix(grad_x), *map(pointer, grads))
        return grad_x, *grads

    def assign(self, x: Tensor) -> Assignment:
        """See `pyig.ops.assign`. The log-likelihoods are float64."""
        out = Assignment(self._empty(x, dtype=torch.int64), self._empty(x, dtype=torch.float64))
        self._run("assign", x, *map(pointer, out))
        return out

    def mixture_stats(self, x: Tensor, row_weight: Tensor | None = None) -> Stats:
        """See `pyig.ops.mixture_stats`."""
        checks.check_shape("x", x, ("N", self.D), self.device)
        scale = None
        if row_weight is not None:
            checks.check_shape("row_weight", row_weight, (len(x),), self.device)
            row_weight, scale = _normalised(row_weight)
        stats = Stats(*empty_stats(x, self.K, self.D), x.new_empty((), dtype=torch.float64))
        outputs = describe(stats.count, stats.moments), pointer(stats.log_likelihood)
        self._run("mixture_stats", x, pointer(row_weight), *outputs)
        return stats if scale is None else stats * scale

    def maximize(
        self, stats: Stats, update: str = "exact", prior: Prior | None = None, min_std: float = 0.0
    ) -> Maximum:
        """See `pyig.ops.maximize`. This mixture stays as it is."""
        if update not in ("exact", "paper"):
            raise ValueError(f"update must be 'exact' or 'paper', not {update!r}.")
        _, mean, std = self._parameters
        prior = prior or Prior(nothing := mean.new_zeros(self.D), nothing, 0.0)
        (variance, rate), strength = checked_prior(prior, self.D, self.device), prior[2]
        if not (0 <= strength < math.inf and 0 <= min_std < math.inf):
            raise ValueError(
                f"prior.strength and min_std must be finite and not negative, not {strength} and {min_std}."
            )
        seen = checked(stats.count, stats.moments, self.K, self.D, self.device)
        out = empty_maximum(mean, self.K, self.D)
        rule = update == "exact", min_std, strength, pointer(variance), pointer(rate)
        context = backend_for(self.device).context
        if not self._kernels.maximize(context, self._mixture, describe(*seen), rule, tuple(map(pointer, out))):
            for name, weights in (("stats.count", seen[0]), ("prior.variance", variance), ("prior.rate", rate)):
                checks.check_weights(name, weights)
            checks.check_normals(mean, std)
            raise ValueError("stats.moments holds a value that is not finite, or a negative weight or scatter.")
        return out

    def _empty(self, x: Tensor, *shape: int, dtype: torch.dtype) -> Tensor:
        checks.check_shape("x", x, ("N", self.D), self.device)
        return x.new_empty(x.shape[0], *shape, dtype=dtype)

    def _run(self, op: str, x: Tensor, *arguments: object) -> None:
        if not getattr(self._kernels, op)(backend_for(self.device).context, self._mixture, matrix(x), *arguments):
            self._explain(x)

    def _explain(self, x: Tensor) -> NoReturn:
        log_weight, mean, std = self._parameters
        checks.check_normals(mean, std)
        checks.check_logarithms("log_weight", log_weight)
        if log_weight.max() == -math.inf:
            raise ValueError("log_weight is -inf everywhere. Give at least one component a weight.")
        checks.check_rows(x, self.rectified)
        raise checks.unexplained()


def _normalised(row_weight: Tensor) -> tuple[Tensor, Tensor | None]:
    """Scale weights to at most 1, so that float32 sums neither overflow nor vanish. Bad ones make the scale NaN."""
    row_weight = doubles(row_weight)
    if not len(row_weight):
        return row_weight, None
    least, most = row_weight.aminmax()
    scale = torch.where((least >= 0) & (most <= checks.LARGEST), most.clamp_min(1e-300), math.nan)
    if not defers_errors(scale.device) and scale.isnan():
        checks.check_weights("row_weight", row_weight)
    return row_weight / scale, scale
