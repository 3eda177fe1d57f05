"""The one model that every estimator fits: a chain of layers, each a mixture. A mixture is a chain of one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from pyig import ops
from pyig.ops.backend import result_dtype
from pyig.ops.checks import LIVE_MARGIN

_FINE_MARGIN = 46.1  # forward_backward gives 0 for a float64 posterior under 1e-20


@dataclass(frozen=True)
class Evidence:
    """What an E-step gathers. The first layer's statistics carry the log-likelihood."""

    layers: list[ops.Stats]
    pairs: list[Tensor]

    @property
    def weight(self) -> Tensor:
        return self.layers[0].count.sum()

    @property
    def log_likelihood(self) -> Tensor:
        return self.layers[0].log_likelihood

    def __add__(self, other: "Evidence") -> "Evidence":
        layers = [a + b for a, b in zip(self.layers, other.layers, strict=True)]
        return Evidence(layers, [a + b for a, b in zip(self.pairs, other.pairs, strict=True)])

    def __mul__(self, factor: float | Tensor) -> "Evidence":
        return Evidence([stats * factor for stats in self.layers], [pairs * factor for pairs in self.pairs])

    def flatten(self) -> list[Tensor]:
        return [t for s in self.layers for t in (s.count, s.moments, s.log_likelihood)] + self.pairs

    @staticmethod
    def unflatten(tensors: Sequence[Tensor]) -> "Evidence":
        L = (len(tensors) + 1) // 4
        return Evidence([ops.Stats(*tensors[3 * i : 3 * i + 3]) for i in range(L)], list(tensors[3 * L :]))


@dataclass(frozen=True)
class Chain:
    """Parameters, as float64 tensors on one device."""

    weights: Tensor
    transitions: list[Tensor]
    means: list[Tensor]
    stds: list[Tensor]
    rectified: list[bool]

    def tensors(self) -> list[Tensor]:
        return [self.weights, *self.transitions, *self.means, *self.stds]

    @staticmethod
    def of(tensors: Sequence[Tensor], rectified: list[bool]) -> "Chain":
        """The inverse of `tensors`."""
        L = len(rectified)
        return Chain(tensors[0], list(tensors[1:L]), list(tensors[L : 2 * L]), list(tensors[2 * L :]), rectified)

    def batch_rows(self) -> int:
        """Rows per call: enough to hide its overhead, and few enough to bound memory and to answer Ctrl-C."""
        K, D = zip(*(mean.shape for mean in self.means), strict=True)
        rows = min(2**35 // sum(mean.numel() for mean in self.means), 2**26 // sum(D), 2**20)
        if self.transitions:  # then a batch's emissions and posteriors are held
            rows = min(rows, 2**22 // sum(K))
        return max(256, rows) * (1 if self.weights.is_cpu else 16)

    @cached_property
    def packed(self) -> list[ops.Packed]:
        # The first layer's scores include the initial weights.
        log_weights = [self.weights.log(), *(mean.new_zeros(len(mean)) for mean in self.means[1:])]
        return [ops.Packed(*layer) for layer in zip(log_weights, self.means, self.stds, self.rectified, strict=True)]

    @cached_property
    def _log_transitions(self) -> list[Tensor]:
        return [transitions.log() for transitions in self.transitions]

    @cached_property
    def _leeways(self) -> list[float]:
        """For each layer, the most nats that the transitions in and out can give one state over another."""
        leeways = [0.0] * len(self.means)
        for lower, log in enumerate(self._log_transitions):
            for layer, axis in ((lower, 0), (lower + 1, 1)):
                leeways[layer] += float((log.amax(axis) - log.amin(axis)).nan_to_num(0, math.inf).max())
        return leeways

    def _arguments(self, batch: Sequence[Tensor], fine: bool = False) -> tuple[list[Tensor], Tensor, list[Tensor]]:
        """Rules out the states whose posteriors are not live or, if `fine`, would be zero in float64."""
        dtype, margin = (torch.float64, _FINE_MARGIN) if fine else (result_dtype(*batch), LIVE_MARGIN)
        # A GPU scores every state anyway, and finding the leeways would wait for it.
        leeways = self._leeways if self.weights.is_cpu else [math.inf] * len(batch)
        emissions = [
            p.log_prob(x, dtype, margin + more) for p, x, more in zip(self.packed, batch, leeways, strict=True)
        ]
        return emissions, torch.zeros_like(self.weights), self._log_transitions

    def expect(self, batch: Sequence[Tensor], weight: Tensor | None) -> Evidence:
        """The E-step."""
        if not self.transitions:
            return Evidence([self.packed[0].mixture_stats(batch[0], weight)], [])
        log_likelihood, posteriors, pairs = ops.forward_backward(*self._arguments(batch), weight)
        if weight is not None:
            log_likelihood = log_likelihood * weight
            posteriors = [posterior * weight[:, None].to(posterior.dtype) for posterior in posteriors]
        first, *rest = map(ops.weighted_stats, batch, posteriors, self.rectified)
        return Evidence([ops.Stats(first.count, first.moments, log_likelihood.sum(dtype=torch.float64)), *rest], pairs)

    def assign(self, batch: Sequence[Tensor]) -> ops.Assignment:
        """For a chain of one layer."""
        return self.packed[0].assign(batch[0])

    def decode(self, batch: Sequence[Tensor]) -> ops.Paths:
        return ops.viterbi(*self._arguments(batch))

    def log_likelihood(self, batch: Sequence[Tensor]) -> Tensor:
        if not self.transitions:
            return self.assign(batch).log_likelihood
        return ops.forward_backward(*self._arguments(batch)).log_likelihood.double()

    def posteriors(self, batch: Sequence[Tensor]) -> list[Tensor]:
        """Far below the live ones too, since users take their logarithms."""
        if not self.transitions:
            return [self.packed[0].log_prob(batch[0]).softmax(1)]
        return ops.forward_backward(*self._arguments(batch, fine=True)).posteriors

    def marginals(self) -> list[Tensor]:
        """Each layer's share of rows in each state."""
        shares = [self.weights]
        for transitions in self.transitions:
            shares.append(shares[-1] @ transitions)
        return shares

    def expected_evidence(self) -> Evidence:
        """The evidence, per row, of endless data drawn from the chain itself."""
        shares, layers = self.marginals(), []
        for share, mean, std, rectified in zip(shares, self.means, self.stds, self.rectified, strict=True):
            gamma = (mean / std).clamp(-30, 30) if rectified else torch.full_like(mean, 30)
            on, off = (share[:, None] * torch.special.ndtr(sign * gamma) for sign in (1, -1))
            lift = math.sqrt(2 / math.pi) / torch.special.erfcx(-gamma / math.sqrt(2))
            scatter = on * std**2 * (1 - lift * (lift + gamma))
            moments = torch.stack([off * (gamma < 30), on, mean + std * lift, scatter])
            layers.append(ops.Stats(share, moments, share.new_zeros(())))
        return Evidence(layers, [share[:, None] * t for share, t in zip(shares, self.transitions, strict=False)])
