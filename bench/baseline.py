"""The matrix-product baseline: the best that a skilled user writes in ten minutes.

Features [x > 0, x, x²] (without the first for Gaussians), one float32 product for the log-likelihoods, a softmax
clamped against denormals, and one product for the statistics, a chunk of rows at a time. Every function takes
NumPy arrays or torch tensors on any device; parameters are float64.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.special
import torch

Array = Any
FLOOR = -60.0  # the softmax's clamp: exp of anything lower would slow the second product with denormals


class Sums(NamedTuple):
    count: Array  # (K,)
    sums: Array  # (K, 3D) or (K, 2D), in the order of the features
    log_likelihood: Array


def _library(x: Array) -> tuple[Any, Any]:
    return (torch, torch.special) if isinstance(x, torch.Tensor) else (np, scipy.special)


def _single(x: Array) -> Array:
    return x.float() if isinstance(x, torch.Tensor) else x.astype(np.float32)


def coefficients(mean: Array, std: Array, rectified: bool) -> tuple[Array, Array]:
    """log p(x | k) = features(x) @ weights + bias."""
    xp, special = _library(mean)
    precision = std**-2
    at_zero = -0.5 * mean**2 * precision - xp.log(std) - 0.5 * math.log(2 * math.pi)
    silent = special.log_ndtr(-mean / std) if rectified else at_zero
    blocks = [at_zero - silent] * rectified + [mean * precision, -0.5 * precision]
    return _single(xp.concatenate(blocks, axis=1)).T, _single(silent.sum(1))


def features(x: Array, rectified: bool, out: Array) -> Array:
    xp, D = _library(x)[0], x.shape[1]
    out = out[: len(x)]
    if rectified:
        xp.greater(x, 0, out=out[:, :D])
    out[:, -2 * D : -D] = x
    xp.multiply(x, x, out=out[:, -D:])
    return out


def _room(x: Array, rectified: bool, chunk: int) -> Array:
    return _library(x)[0].empty((min(chunk, len(x)), (2 + rectified) * x.shape[1]), dtype=x.dtype, device=x.device)


def mixture_stats(x: Array, log_weight: Array, mean: Array, std: Array, rectified: bool, chunk: int) -> Sums:
    xp = _library(x)[0]
    weights, bias = coefficients(mean, std, rectified)
    bias, room = bias + _single(log_weight), _room(x, rectified, chunk)
    count = sums = log_likelihood = 0
    for begin in range(0, len(x), chunk):
        f = features(x[begin : begin + chunk], rectified, room)
        r = f @ weights
        r += bias
        top = xp.amax(r, axis=1, keepdims=True)
        r -= top
        xp.exp(xp.clip(r, FLOOR, None, out=r), out=r)
        total = r.sum(axis=1, keepdims=True)
        r /= total
        count += r.sum(0)
        sums += r.T @ f
        log_likelihood += (top + xp.log(total)).sum(dtype=xp.float64)
    return Sums(count, sums, log_likelihood)


def paper_update(count: Array, sums: Array, mean: Array, std: Array, rectified: bool) -> tuple[Array, Array, Array]:
    """The closed-form M-step. Gives (log_weight, mean, std)."""
    xp, special = _library(mean)
    D, n = mean.shape[1], count[:, None] + 1e-10
    S1, S2 = sums[:, -2 * D : -D], sums[:, -D:]
    if rectified:
        zeros = n - sums[:, :D]
        lift = std * math.sqrt(2 / math.pi) / special.erfcx(mean / std / math.sqrt(2))
        S1, S2 = S1 + zeros * (mean - lift), S2 + zeros * (mean**2 + std**2 - mean * lift)
    mean = S1 / n
    return xp.log(n[:, 0] / n.sum()), mean, xp.sqrt(xp.clip(S2 / n - mean**2, 1e-6, None))


def log_prob(x: torch.Tensor, mean: torch.Tensor, std: torch.Tensor, rectified: bool) -> torch.Tensor:
    """The same product, for autograd to differentiate."""
    weights, bias = coefficients(mean, std, rectified)
    return torch.addmm(bias, torch.cat([(x > 0).float()] * rectified + [x, x * x], 1), weights)


def forward_backward(
    log_emissions: Sequence[Array], log_initial: Array, log_transitions: Sequence[Array]
) -> tuple[Array, list[Array], list[Array]]:
    """Batched and scaled, in float32: one product per layer each way, and one for the pair counts."""
    xp = _library(log_initial)[0]
    transitions = [_single(xp.exp(t)) for t in log_transitions]
    alphas: list[Array] = []
    scaled, log_likelihood = [], 0
    for layer, scores in enumerate(log_emissions):
        top = xp.amax(scores, axis=1, keepdims=True)
        emission = xp.exp(xp.clip(scores - top, FLOOR / 2, None))
        alpha = emission * (alphas[-1] @ transitions[layer - 1] if layer else _single(xp.exp(log_initial)))
        total = alpha.sum(axis=1, keepdims=True)
        alphas.append(alpha / total)
        scaled.append(emission / total)
        log_likelihood = log_likelihood + (top + xp.log(total))[:, 0]
    beta, posteriors, pairs = 1, [alphas[-1]], []
    for layer in range(len(transitions), 0, -1):
        ahead = scaled[layer] * beta
        pairs.insert(0, alphas[layer - 1].T @ ahead * transitions[layer - 1])
        beta = ahead @ transitions[layer - 1].T
        posteriors.insert(0, alphas[layer - 1] * beta)
    return log_likelihood, posteriors, pairs


def viterbi(
    log_emissions: Sequence[torch.Tensor],
    log_initial: torch.Tensor,
    log_transitions: Sequence[torch.Tensor],
    chunk: int,
) -> torch.Tensor:
    """Batched in float32. The way back recomputes one column a layer, which is cheaper than keeping pointers."""
    steps, paths = [t.float() for t in log_transitions], []
    for part in zip(*(e.split(chunk) for e in log_emissions), strict=True):
        best = [part[0] + log_initial.float()]
        for step, emission in zip(steps, part[1:], strict=True):
            best.append((best[-1][:, :, None] + step).amax(1) + emission)
        states = [best[-1].argmax(1)]
        for step, before in zip(steps[::-1], best[-2::-1], strict=True):
            states.insert(0, (before + step.T[states[0]]).argmax(1))
        paths.append(torch.stack(states, 1))
    return torch.cat(paths)


def chain_stats(
    xs: Sequence[Array],
    log_initial: Array,
    log_transitions: Sequence[Array],
    means: Sequence[Array],
    stds: Sequence[Array],
    chunk: int,
) -> tuple[list[Sums], list[Array]]:
    """The E-step of a rectified layer HMM."""
    products = [coefficients(mean, std, True) for mean, std in zip(means, stds, strict=True)]
    rooms = [_room(x, True, chunk) for x in xs]
    layers, pairs = [Sums(0, 0, 0) for _ in xs], [0 for _ in log_transitions]
    for begin in range(0, len(xs[0]), chunk):
        fs = [features(x[begin : begin + chunk], True, room) for x, room in zip(xs, rooms, strict=True)]
        scores = [f @ weights + bias for f, (weights, bias) in zip(fs, products, strict=True)]
        each, posteriors, counts = forward_backward(scores, log_initial, log_transitions)
        total = each.sum(dtype=_library(each)[0].float64)
        for i, (f, r) in enumerate(zip(fs, posteriors, strict=True)):
            r = r * (r > 1e-20)
            layers[i] = Sums(layers[i].count + r.sum(0), layers[i].sums + r.T @ f, layers[i].log_likelihood + total)
        pairs = [a + b for a, b in zip(pairs, counts, strict=True)]
    return layers, pairs
