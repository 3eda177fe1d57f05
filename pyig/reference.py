"""Each op in a few lines of float64 torch: its definition, for tests and `pyig check`. None of it is fast."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.special import erfcx, log_ndtr

from pyig.ops import Assignment, Maximum, Paths, Prior, Smoothed, Stats

LOWEST_GAMMA = -10.0  # kLowestGamma in csrc/common/update.h


def _log_silence(gamma: Tensor) -> Tensor:
    """log Φ(-γ). Far out its series takes over, since the gradient of torch's log_ndtr cancels there."""
    far = gamma.clamp_min(1e3)
    series = -0.5 * far**2 - (far * math.sqrt(2 * math.pi)).log() - far**-2
    return torch.where(gamma > 1e3, series, log_ndtr(-gamma.clamp_max(1e3)))


def log_prob(x: Tensor, mean: Tensor, std: Tensor, rectified: bool = True) -> Tensor:
    x, columns = x.double(), []
    for m, s in zip(mean.double(), std.double(), strict=True):
        density = -0.5 * ((x - m) / s) ** 2 - s.log() - 0.5 * math.log(2 * math.pi)
        columns.append((torch.where(x > 0, density, _log_silence(m / s)) if rectified else density).sum(1))
    return torch.stack(columns, 1)


def assign(x: Tensor, log_weight: Tensor, mean: Tensor, std: Tensor, rectified: bool = True) -> Assignment:
    joint = log_weight + log_prob(x, mean, std, rectified)
    return Assignment(joint.argmax(1), joint.logsumexp(1))


def weighted_stats(x: Tensor, weights: Tensor, rectified: bool = True) -> Stats:
    x, weights = x.double(), weights.double()
    on = (x > 0).double() if rectified else torch.ones_like(x)
    positives = weights.T @ on
    mean = (weights.T @ (x * on) / positives).nan_to_num()
    scatter = torch.stack([w @ (on * (x - m) ** 2) for w, m in zip(weights.T, mean, strict=True)])
    return Stats(weights.sum(0), torch.stack([weights.T @ (1 - on), positives, mean, scatter]), x.new_zeros(()))


def mixture_stats(
    x: Tensor, log_weight: Tensor, mean: Tensor, std: Tensor, rectified: bool = True, row_weight: Tensor | None = None
) -> Stats:
    joint = log_weight + log_prob(x, mean, std, rectified)
    weight = joint.new_ones(len(x)) if row_weight is None else row_weight.double()
    stats = weighted_stats(x, joint.softmax(1) * weight[:, None], rectified)
    return Stats(stats.count, stats.moments, weight @ joint.logsumexp(1))


def hazard(gamma: Tensor) -> Tensor:
    """φ(γ) / Φ(-γ)."""
    return math.sqrt(2 / math.pi) / erfcx(gamma / math.sqrt(2))


def censored_moments(mean: Tensor, std: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and variance of a normal y, given y <= 0."""
    g = mean / std
    shift = torch.where(g > 200, -1 / g + 2 / g**3, g - hazard(g))
    return std * shift, std**2 * torch.where(g > 200, 1 / g**2 - 6 / g**4, 1 + hazard(g) * shift)


def maximize(
    stats: Stats,
    mean: Tensor,
    std: Tensor,
    rectified: bool = True,
    update: str = "exact",
    prior: Prior | None = None,
    min_std: float = 0.0,
) -> Maximum:
    mean, std = mean.double(), std.double()
    variance, rate, strength = prior or Prior(mean.new_zeros(()), mean.new_zeros(()), 0.0)
    spread, firings = strength * variance, strength * rate * rectified
    zeros, n, m, scatter = stats.moments
    if rectified and update == "exact":

        def best_tau(gamma: Tensor) -> Tensor:
            S1, S2 = n * m, scatter + spread + n * m**2
            tau = (gamma * S1 + (gamma**2 * S1**2 + 4 * (n + strength) * S2).sqrt()) / (2 * S2)
            return torch.where(n + strength > 0, tau, 1 / std).clamp_max(1 / min_std if min_std else math.inf)

        low, high = torch.full_like(m, LOWEST_GAMMA), torch.full_like(m, 1e9)
        for _ in range(100):  # the objective is concave, so bisect its slope in γ
            g = (low + high) / 2
            tau = best_tau(g)
            # At a free best τ these two are equal, and far from zero the second cancels.
            far = (tau * m > 8) & (tau * min_std < 1 - 1e-12)
            pull = torch.where(far, (n + strength - (scatter + spread) * tau**2) / (m * tau), n * (tau * m - g))
            rising = pull - zeros * hazard(g) + firings * hazard(-g) > 0
            low, high = torch.where(rising, g, low), torch.where(rising, high, g)
        new_mean, new_std = low / best_tau(low), 1 / best_tau(low)
    else:
        (below, V_below), (above, V_above) = censored_moments(mean, std), censored_moments(-mean, std)
        total = n + zeros + firings
        new_mean = (n * m + zeros * below - firings * above) / total
        squares = scatter + spread + n * (m - new_mean) ** 2 + zeros * ((below - new_mean) ** 2 + V_below)
        squares = squares + firings * ((above + new_mean) ** 2 + V_above)
        new_std = (squares / (total + strength)).sqrt().clamp_min(min_std)
    alive = stats.count[:, None] > 0
    mean, std = torch.where(alive, new_mean, mean), torch.where(alive, new_std, std)
    log_prior = -strength * std.log() - 0.5 * spread / std**2 + firings * log_ndtr(mean / std)
    return Maximum((stats.count / stats.count.sum()).log(), mean, std, log_prior.sum())


def forward_backward(
    log_emissions: Sequence[Tensor],
    log_initial: Tensor,
    log_transitions: Sequence[Tensor],
    row_weight: Tensor | None = None,
) -> Smoothed:
    emissions = [e.double() for e in log_emissions]
    alphas, betas = [log_initial + emissions[0]], [torch.zeros_like(emissions[-1])]
    for t, e in zip(log_transitions, emissions[1:], strict=True):
        alphas.append((alphas[-1][:, :, None] + t).logsumexp(1) + e)
    for t, e in zip(log_transitions[::-1], emissions[:0:-1], strict=True):
        betas.insert(0, (t + (e + betas[0])[:, None]).logsumexp(2))
    total = alphas[-1].logsumexp(1)
    shift = total.nan_to_num(neginf=0)[:, None]
    weight = torch.ones_like(total) if row_weight is None else row_weight.double()
    pairs = [
        torch.einsum("n,njk->jk", weight, ((a - shift)[:, :, None] + t + (e + b)[:, None]).exp())
        for a, t, e, b in zip(alphas, log_transitions, emissions[1:], betas[1:], strict=False)
    ]
    return Smoothed(total, [(a + b - shift).exp() for a, b in zip(alphas, betas, strict=True)], pairs)


def viterbi(log_emissions: Sequence[Tensor], log_initial: Tensor, log_transitions: Sequence[Tensor]) -> Paths:
    best, pointers = log_initial + log_emissions[0].double(), []
    for t, e in zip(log_transitions, log_emissions[1:], strict=True):
        best, pointer = (best[:, :, None] + t).max(1)
        best = best + e
        pointers.append(pointer)
    log_joint, state = best.max(1, keepdim=True)
    states = [state]
    for pointer in reversed(pointers):
        states.insert(0, pointer.gather(1, states[0]))
    return Paths(torch.cat(states, 1), log_joint[:, 0])


def cooccurrence(
    upper: Tensor,
    lower: Tensor,
    n_upper: int,
    n_lower: int,
    size: Sequence[int],
    stride: Sequence[int],
    offset: Sequence[int],
) -> Tensor:
    def sees(axis: int) -> Tensor:
        first = offset[axis] + stride[axis] * torch.arange(upper.shape[axis + 1], device=upper.device)[:, None]
        position = torch.arange(lower.shape[axis + 1], device=upper.device)
        return ((position >= first) & (position < first + size[axis])).double()

    s, t = (torch.nn.functional.one_hot(words.long(), n).double() for words, n in ((upper, n_upper), (lower, n_lower)))
    in_field = torch.einsum("hy,wx,byxt->bhwt", sees(0), sees(1), t)
    return torch.einsum("bhws,bhwt->st", s, in_field).round().long()
