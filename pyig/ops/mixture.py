"""Log-likelihoods, assignment, statistics and the M-step of a diagonal mixture.

x is (N, D), of any real dtype and strides; mean and std are (K, D); log_weight is (K,) and may hold -inf.
With `rectified`, each unit shows max(0, y) of a normal y, so x must not be negative.
"""

from typing import Any

import torch
from torch import Tensor

from pyig.ops import checks
from pyig.ops.backend import backend_for, matrix, result_dtype
from pyig.ops.library import register
from pyig.ops.packed import Assignment, Packed
from pyig.ops.stats import Maximum, Prior, Stats, describe, empty_maximum, empty_stats


def _unweighted(mean: Tensor, std: Tensor, rectified: bool) -> Packed:
    checks.check_shape("mean", mean, ("K", "D"))
    return Packed(mean.new_zeros(len(mean)), mean, std, rectified)


@register(lambda x, mean, std, _: x.new_empty(x.shape[0], mean.shape[0], dtype=result_dtype(x, mean, std)))
def _log_prob(x: Tensor, mean: Tensor, std: Tensor, rectified: bool) -> Tensor:
    return _unweighted(mean, std, rectified).log_prob(x, result_dtype(x, mean, std))


def _empty_gradients(
    grad: Tensor, x: Tensor, mean: Tensor, std: Tensor, rectified: bool, of_x: bool, of_parameters: bool
) -> tuple[Tensor, ...]:
    grads = (x.new_empty(mean.shape[0] * of_parameters, x.shape[1], dtype=torch.float64) for _ in range(2))
    return x.new_empty(x.shape[0] * of_x, x.shape[1], dtype=result_dtype(x)), *grads


@register(_empty_gradients)
def _log_prob_backward(
    grad: Tensor, x: Tensor, mean: Tensor, std: Tensor, rectified: bool, of_x: bool, of_parameters: bool
) -> tuple[Tensor, Tensor, Tensor]:
    grad_x, grad_mean, grad_std = _unweighted(mean, std, rectified).log_prob_backward(x, grad, of_x, of_parameters)
    return grad_x, grad_mean, grad_std


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.rectified = inputs[3]


@torch.autograd.function.once_differentiable
def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    inputs, wanted = ctx.saved_tensors, ctx.needs_input_grad[:3]
    grad = grad.to(result_dtype(inputs[0]))  # float64 parameters alone do not call for float64 sums
    grads = _log_prob_backward(grad, *inputs, ctx.rectified, wanted[0], wanted[1] or wanted[2])
    return *(g.to(t.dtype) if want else None for g, t, want in zip(grads, inputs, wanted, strict=True)), None


torch.library.register_autograd("pyig::log_prob", _differentiate, setup_context=_remember)


def log_prob(x: Tensor, mean: Tensor, std: Tensor, rectified: bool = True) -> Tensor:
    """Give log p(x | k) as (N, K), differentiable once in x, mean and std. A rectified zero has gradient 0."""
    return _log_prob(x, mean, std, rectified)


def _empty_assignment(x: Tensor, log_weight: Tensor, mean: Tensor, std: Tensor, _: bool) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape[0], dtype=torch.int64), x.new_empty(x.shape[0], dtype=result_dtype(x, mean, std))


@register(_empty_assignment)
def _assign(x: Tensor, log_weight: Tensor, mean: Tensor, std: Tensor, rectified: bool) -> tuple[Tensor, Tensor]:
    index, log_likelihood = Packed(log_weight, mean, std, rectified).assign(x)
    return index, log_likelihood.to(result_dtype(x, mean, std))


@torch.no_grad()
def assign(x: Tensor, log_weight: Tensor, mean: Tensor, std: Tensor, rectified: bool = True) -> Assignment:
    """Find each row's most probable component and its log-likelihood. Ties go to the lower index."""
    return Assignment(*_assign(x, log_weight, mean, std, rectified))


@register(lambda x, _, mean, *rest: (*empty_stats(x, *mean.shape), x.new_empty((), dtype=torch.float64)))
def _mixture_stats(
    x: Tensor, log_weight: Tensor, mean: Tensor, std: Tensor, rectified: bool, row_weight: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    stats = Packed(log_weight, mean, std, rectified).mixture_stats(x, row_weight)
    return stats.count, stats.moments, stats.log_likelihood


@torch.no_grad()
def mixture_stats(
    x: Tensor, log_weight: Tensor, mean: Tensor, std: Tensor, rectified: bool = True, row_weight: Tensor | None = None
) -> Stats:
    """The fused E-step: posteriors, and the statistics that they weigh, with no (N, K) matrix in between.

    A posterior under 1e-7 of its row's largest counts as zero. `row_weight` (N,) counts a row that many times.
    """
    return Stats(*_mixture_stats(x, log_weight, mean, std, rectified, row_weight))


@register(lambda x, weights, _: empty_stats(x, weights.shape[1], x.shape[1]))
def _weighted_stats(x: Tensor, weights: Tensor, rectified: bool) -> tuple[Tensor, Tensor]:
    checks.check_shape("x", x, ("N", "D"))
    checks.check_shape("weights", weights, (len(x), "K"), x.device)
    checks.check_size(weights.shape[1], x.shape[1])
    out = empty_stats(x, weights.shape[1], x.shape[1])
    kernels, context = backend_for(x.device)
    if not kernels.weighted_stats(context, matrix(x), matrix(weights), rectified, describe(*out)):
        checks.check_rows(x, rectified)
        checks.check_weights("weights", weights)
        raise checks.unexplained()
    return out


@torch.no_grad()
def weighted_stats(x: Tensor, weights: Tensor, rectified: bool = True) -> Stats:
    """Gather the statistics of x under given (N, K) weights.

    The time grows with the weights that are not zero, and tiny ones take float64. So zero the tail of a softmax.
    """
    count, moments = _weighted_stats(x, weights, rectified)
    return Stats(count, moments, count.new_zeros(()))


@register(lambda count, moments, *_: tuple(empty_maximum(count, *moments.shape[1:])))
def _maximize(
    count: Tensor,
    moments: Tensor,
    mean: Tensor,
    std: Tensor,
    rectified: bool,
    update: str,
    variance: Tensor | None,
    rate: Tensor | None,
    strength: float,
    min_std: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    prior = None if variance is rate is None else Prior(variance, rate, strength)  # type: ignore[arg-type]
    return _unweighted(mean, std, rectified).maximize(Stats(count, moments, count), update, prior, min_std)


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
    terms = prior or (None, None, 0.0)
    return Maximum(*_maximize(stats.count, stats.moments, mean, std, rectified, update, *terms, min_std))
