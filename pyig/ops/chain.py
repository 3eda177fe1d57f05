"""Inference in a Markov chain whose every layer has its own states.

log_emissions is a list of L tensors (N, K_l); log_initial is (K_1,); log_transitions is a list of L - 1
tensors (K_{l-1}, K_l). Any of them may hold -inf, and none needs to be normalised.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from pyig.ops import checks
from pyig.ops.backend import backend_for, defers_errors, doubles, matrix, pointer, result_dtype
from pyig.ops.library import register


class Smoothed(NamedTuple):
    """log_likelihood (N,), posteriors (a list of (N, K_l)), and pair_counts (a list of (K_{l-1}, K_l), in float64)."""

    log_likelihood: Tensor
    posteriors: list[Tensor]
    pair_counts: list[Tensor]


class Paths(NamedTuple):
    """Each row's most probable states (N, L), and the log-probability (N,) of those states with the row."""

    states: Tensor
    log_joint: Tensor


class _Chain:
    """Checked arguments, as the Chain of csrc/common/ops.h."""

    def __init__(self, log_emissions: list[Tensor], log_initial: Tensor, log_transitions: list[Tensor]) -> None:
        if len(log_transitions) != len(log_emissions) - 1:
            raise ValueError(
                "There must be L >= 1 log_emissions and L - 1 log_transitions, "
                f"not {len(log_emissions)} and {len(log_transitions)}."
            )
        self.device = log_initial.device
        for layer, emissions in enumerate(log_emissions):
            rows = len(log_emissions[0]) if layer else "N"
            checks.check_shape(f"log_emissions[{layer}]", emissions, (rows, "K"), self.device)
            checks.check_size(emissions.shape[1])
        K = [emissions.shape[1] for emissions in log_emissions]
        checks.check_shape("log_initial", log_initial, K[:1])
        for layer, transitions in enumerate(log_transitions):
            checks.check_shape(f"log_transitions[{layer}]", transitions, K[layer : layer + 2], self.device)
        self.emissions, self.initial = log_emissions, doubles(log_initial)
        self.transitions = [doubles(transitions) for transitions in log_transitions]

    def run(self, op: str, *arguments: object) -> None:
        kernels, context = backend_for(self.device)
        chain = list(map(matrix, self.emissions)), pointer(self.initial), list(map(pointer, self.transitions))
        if not getattr(kernels, op)(context, chain, *arguments):
            self._explain()

    def _explain(self) -> NoReturn:
        checks.check_logarithms("log_initial", self.initial)
        for name, tensors in (("log_transitions", self.transitions), ("log_emissions", self.emissions)):
            for layer, tensor in enumerate(tensors):
                checks.check_logarithms(f"{name}[{layer}]", tensor)
        raise checks.unexplained()


def _empty_smoothed(log_emissions: list[Tensor], _: Tensor, log_transitions: list[Tensor], *rest: Any) -> list[Tensor]:
    """One flat list, which is what autograd can follow: the log-likelihood, L posteriors and L - 1 pair counts."""
    first, dtype = log_emissions[0], result_dtype(*log_emissions)
    posteriors = [first.new_empty(emissions.shape, dtype=dtype) for emissions in log_emissions]
    pairs = [first.new_empty(transitions.shape, dtype=torch.float64) for transitions in log_transitions]
    return [first.new_empty(first.shape[0], dtype=torch.float64), *posteriors, *pairs]


@register(_empty_smoothed)
def _forward_backward(
    log_emissions: list[Tensor], log_initial: Tensor, log_transitions: list[Tensor], row_weight: Tensor | None
) -> list[Tensor]:
    chain, L = _Chain(log_emissions, log_initial, log_transitions), len(log_emissions)
    if row_weight is not None:
        checks.check_shape("row_weight", row_weight, (len(log_emissions[0]),), chain.device)
        row_weight = doubles(row_weight)
    out = _empty_smoothed(log_emissions, log_initial, log_transitions)
    posteriors, pairs = list(map(matrix, out[1 : L + 1])), list(map(pointer, out[L + 1 :]))
    chain.run("forward_backward", pointer(row_weight), pointer(out[0]), posteriors, pairs)
    return out


def _remember(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.L = len(inputs[0])
    ctx.save_for_backward(*inputs[0], inputs[1], *inputs[2])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    # The gradients are the posteriors and pair counts again, with the incoming gradient as each row's weight.
    L, saved, grad = ctx.L, list(ctx.saved_tensors), grads[0]
    out = _forward_backward(saved[:L], saved[L], saved[L + 1 :], grad)
    weighted = [grad[:, None] * posterior for posterior in out[1 : L + 1]]
    flat = [g.to(t.dtype) for g, t in zip([*weighted, weighted[0].sum(0), *out[L + 1 :]], saved, strict=True)]
    return flat[:L], flat[L], flat[L + 1 :], None


torch.library.register_autograd("pyig::forward_backward", _differentiate, setup_context=_remember)


def forward_backward(
    log_emissions: Sequence[Tensor],
    log_initial: Tensor,
    log_transitions: Sequence[Tensor],
    row_weight: Tensor | None = None,
) -> Smoothed:
    """Give each row's log-likelihood and posteriors, and the pair posteriors summed over the rows.

    The log-likelihood is differentiable once. `row_weight` (N,) weighs the pair counts alone. A row that no
    path can explain has log-likelihood -inf and posteriors of 0.
    """
    emissions = list(log_emissions)
    if isinstance(row_weight, Tensor) and not torch.compiler.is_compiling() and not defers_errors(row_weight.device):
        checks.check_finite("row_weight", row_weight.reshape(-1))
    out = _forward_backward(emissions, log_initial, list(log_transitions), row_weight)
    return Smoothed(out[0].to(out[1].dtype), out[1 : len(emissions) + 1], out[len(emissions) + 1 :])


def _empty_paths(log_emissions: list[Tensor], *_: object) -> tuple[Tensor, Tensor]:
    first = log_emissions[0]
    states = first.new_empty(first.shape[0], len(log_emissions), dtype=torch.int64)
    return states, first.new_empty(first.shape[0], dtype=torch.float64)


@register(_empty_paths)
def _viterbi(log_emissions: list[Tensor], log_initial: Tensor, log_transitions: list[Tensor]) -> tuple[Tensor, Tensor]:
    chain, out = _Chain(log_emissions, log_initial, log_transitions), _empty_paths(log_emissions)
    chain.run("viterbi", *map(pointer, out))
    return out


@torch.no_grad()
def viterbi(log_emissions: Sequence[Tensor], log_initial: Tensor, log_transitions: Sequence[Tensor]) -> Paths:
    """Find each row's most probable path. Ties go to the lower index, from the last layer back."""
    emissions = list(log_emissions)
    states, log_joint = _viterbi(emissions, log_initial, list(log_transitions))
    return Paths(states, log_joint.to(result_dtype(*emissions)))
